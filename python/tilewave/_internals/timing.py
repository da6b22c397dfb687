"""What the benchmarks and the planner's measurements need. Each is looked up at its call."""

from functools import partial

from tilewave._internals import Part

PART = Part("tilewave's timing")

# Keeps the current stream busy for so many clock cycles.
gpu_sleep = PART.declare("torch.cuda:_sleep")
# PyTorch's async tensor parallelism.
async_all_gather_matmul = PART.declare(
    "torch.distributed._symmetric_memory:_fused_all_gather_matmul"
)
async_matmul_reduce_scatter = PART.declare(
    "torch.distributed._symmetric_memory:_fused_matmul_reduce_scatter"
)
lookup_backend = PART.declare("torch._dynamo:lookup_backend")
_configured = PART.declare("torch._functorch.config:patch")
without_donated_buffers = partial(_configured, donated_buffer=False)
without_autograd_cache = partial(_configured, enable_autograd_cache=False)
PART.declare("torch._functorch.config:donated_buffer")
PART.declare("torch._functorch.config:enable_autograd_cache")
_REPLAY = "skip_fwd_side_effects_in_bwd_under_checkpoint"
allowing_side_effects_in_checkpoints = partial(
    PART.declare("torch._dynamo.config:patch"), _REPLAY, True
)
PART.declare(f"torch._dynamo.config:{_REPLAY}")
