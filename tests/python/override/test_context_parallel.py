"""PyTorch's context parallelism reaches the kernels under enable()."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewave
from accuracy import assert_accurate
from calls import forward_and_backward, sdpa_call
from checks import assert_served
from ranks import NCCL_2, device, on


def attend_in_a_ring(backend, dtype):
    mesh = init_device_mesh(device(), (dist.get_world_size(),))
    tensors = [torch.randn(2, 4, 512, 64, dtype=dtype, device=device()) for _ in range(4)]
    shards = [t.clone() for t in tensors]
    sharding = {"buffers": shards, "buffer_seq_dims": [2] * 4, "no_restore_buffers": set(shards)}
    tilewave.stats(reset=True)
    with (
        tilewave.enable(),
        sdpa_kernel(getattr(SDPBackend, backend)),
        context_parallel(mesh, **sharding),
        torch.enable_grad(),
    ):
        # The function must be looked up in here, where PyTorch has replaced it.
        results = forward_and_backward(F.scaled_dot_product_attention, *shards, is_causal=True)
    results = context_parallel_unshard(mesh, list(results), [2] * 4)
    assert_served(forward=mesh.size(), backward=mesh.size(), copies=None)
    assert_accurate(results, sdpa_call(*tensors, is_causal=True))


@on(NCCL_2)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("FLASH_ATTENTION", torch.bfloat16),
        ("CUDNN_ATTENTION", torch.bfloat16),
        ("EFFICIENT_ATTENTION", torch.bfloat16),
        ("EFFICIENT_ATTENTION", torch.float32),
    ],
    ids=str,
)
def test_ring_of_two_ranks_matches_whole_attention(pool, backend, dtype):
    pool.run(attend_in_a_ring, backend, dtype)
