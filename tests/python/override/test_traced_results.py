"""A traced call gives what an eager one gives, also where PyTorch's own does not."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tilewave
from checks import assert_served, either_device

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def dropping_block(attend):
    def block(x, w_in, w_out):
        q, k, v = (x @ w_in).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        heads = attend(q, k, v, dropout_p=0.3).transpose(1, 2).flatten(2)
        return heads @ w_out

    return block


def assert_backward_drops_what_the_forward_dropped(block, device):
    """With the identity as `w_out`, the result shows what its gradient must be made of."""
    __tracebackhide__ = True
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, grad = torch.randn(2, 2, 96, 128, device=device, dtype=dtype)
    w_in = (torch.randn(128, 384, device=device, dtype=dtype) / 11).requires_grad_()
    w_out = torch.eye(128, device=device, dtype=dtype, requires_grad=True)
    out = block(x, w_in, w_out)
    out.backward(grad)
    expected = out.detach().flatten(0, 1).float().T @ grad.flatten(0, 1).float()
    assert (w_out.grad - expected).norm() < 0.01 * expected.norm()
    # The result is linear in the values' weights, so they and their gradient give it back.
    through_values = (w_in.grad * w_in.detach().float())[:, 256:].sum()
    terms = out.detach().float() * grad
    assert (through_values - terms.sum()).abs() < 0.02 * terms.norm()


@either_device
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("budget", [0.0, 0.2, 0.7])
def test_memory_budget_does_not_draw_dropout_again(attention, device, budget):
    backend = "inductor" if device == "cuda" else "aot_eager_decomp_partition"
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(dropping_block(attention), backend=backend, fullgraph=True)
        assert_backward_drops_what_the_forward_dropped(compiled, device)


@either_device
@pytest.mark.parametrize("budget", [0.0, 0.5])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_memory_budget_with_a_soft_cap(device, budget, is_checkpointed):
    block = dropping_block(partial(tilewave.attention, softcap=20.0))
    if is_checkpointed:
        block = partial(checkpoint, block, use_reentrant=False)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(block, backend="aot_eager_decomp_partition", fullgraph=True)
        assert_backward_drops_what_the_forward_dropped(compiled, device)


@pytest.mark.parametrize(("dropout_p", "graphs"), [(0.0, 1), (0.1, 2)])
def test_only_a_graph_that_the_switch_changes_is_compiled_for_each_setting(dropout_p, graphs):
    counter, x = CompileCounterWithBackend("eager"), torch.randn(1, 1, 4, 8)
    compiled = torch.compile(lambda: pytorch_attention(x, x, x, None, dropout_p), backend=counter)
    for setting in (tilewave.disable, tilewave.enable) * 2:
        with setting():
            compiled()
    assert counter.frame_count == graphs
    assert torch.compiler.config.cache_key_tag == ""


def test_the_caches_on_disk_keep_the_settings_apart():
    x = torch.randn(1, 1, 4, 8)
    counters.clear()
    with fresh_cache():
        for setting, hits in ((tilewave.disable, 0), (tilewave.enable, 0), (tilewave.enable, 1)):
            torch.compiler.reset()
            with setting():
                torch.compile(lambda: pytorch_attention(x, x, x, None, 0.5))()
            assert counters["aot_autograd"]["autograd_cache_hit"] == hits


def row_with_no_key(dtype, head_dim=64):
    q, k = torch.zeros(2, 1, 1, 2, head_dim, device="cuda", dtype=dtype)
    v = torch.tensor([[2], [4]], device="cuda", dtype=dtype).expand_as(q).clone().requires_grad_()
    return q, k, v, torch.tensor([[False, False], [False, True]], device="cuda")


def masked(q, k, v, mask):
    return pytorch_attention(q, k, v, mask)


def under_flop_counter(*inputs):
    with FlopCounterMode(display=False):
        return masked(*inputs)


def exported(*inputs):
    module = type("Model", (torch.nn.Module,), {"forward": lambda _, *inputs: masked(*inputs)})()
    return torch.export.export(module, inputs).run_decompositions({}).module()(*inputs)


TRACES = {
    "inductor": lambda *inputs: torch.compile(masked, fullgraph=True)(*inputs),
    "aot_eager": lambda *inputs: torch.compile(masked, backend="aot_eager")(*inputs),
    "export": exported,
    "dispatch mode": under_flop_counter,
    "selective checkpoint": partial(
        checkpoint,
        masked,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, []),
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("trace", TRACES)
def test_row_with_no_key_is_zero(trace, dtype):
    inputs = row_with_no_key(dtype)
    with tilewave.enable():
        out = TRACES[trace](*inputs)
        out.sum().backward()
    assert out[0, 0, :, 0].tolist() == [0, 4]
    assert inputs[2].grad[0, 0, :, 0].tolist() == [0, 1]
    assert tilewave.stats()["served"]["backward"] == 1


@pytest.mark.gpu
def test_no_graph_from_before_enable_is_reused():
    inputs = [t.detach() for t in row_with_no_key(torch.bfloat16)]
    compiled = torch.compile(masked, fullgraph=True)
    counters.clear()
    with fresh_cache():
        compiled(*inputs)
        for forget in (nullcontext, torch.compiler.reset):  # In memory, and then on disk.
            forget()
            with tilewave.enable():
                assert compiled(*inputs)[0, 0, :, 0].tolist() == [0, 4]
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert_served(forward=2, backward=0, copies=None)
