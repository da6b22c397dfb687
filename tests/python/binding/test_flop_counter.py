"""PyTorch's FlopCounterMode counts tilewave's operators as it counts its own."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import tilewave
from checks import either_device
from ranks import GLOO_2, on


def counted(function, *inputs, **options):
    """In the forward pass, and in the backward pass."""
    with FlopCounterMode(display=False) as forward:
        out = function(*inputs, **options)
    with FlopCounterMode(display=False) as backward:
        out.backward(torch.ones_like(out))
    return forward.get_total_flops(), backward.get_total_flops()


def leaves(device, *shapes):
    return [torch.randn(s, device=device, dtype=torch.bfloat16).requires_grad_() for s in shapes]


@pytest.mark.gpu
def test_direct_function_counts_what_pytorchs_does():
    inputs = leaves("cuda", (2, 4, 100, 64), (2, 4, 70, 64), (2, 4, 70, 64))
    expected = counted(torch.nn.functional.scaled_dot_product_attention, *inputs)
    assert counted(tilewave.scaled_dot_product_attention, *inputs) == expected


@either_device
def test_grouped_heads_with_narrow_values(device):
    inputs = leaves(device, (2, 4, 10, 16), (2, 2, 7, 16), (2, 2, 7, 8))
    pairs = 2 * 4 * 10 * 7
    expected = 2 * pairs * (16 + 8), 2 * pairs * (3 * 16 + 2 * 8)
    assert counted(tilewave.attention, *inputs, softcap=5.0) == expected


@either_device
def test_packed_sequences_count_their_own_pairs(device):
    inputs, starts = leaves(device, *[(30, 2, 8)] * 3), torch.tensor([0, 10, 30], device=device)
    flops = 2 * 2 * (10 * 10 + 20 * 20) * 8
    options = {"cu_seqlens_q": starts, "softcap": 5.0}
    assert counted(tilewave.attention, *inputs, **options) == (2 * flops, 5 * flops)


@either_device
def test_gemm(device):
    inputs = leaves(device, (3, 5, 16), (16, 8))
    assert counted(tilewave.gemm, *inputs) == counted(torch.matmul, *inputs)


def count_gather():
    inputs = leaves("cpu", (4, 16), (16, 8))
    return counted(tilewave.distributed.all_gather_matmul, *inputs, dist.group.WORLD)


@on(GLOO_2)
def test_product_with_a_collective(pool):
    flops = 2 * (2 * 4) * 16 * 8
    assert pool.run(count_gather) == [(flops, 2 * flops)] * 2


def test_counter_may_be_imported_later():
    script = """
import sys, torch, tilewave
assert "torch.utils.flop_counter" not in sys.modules
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    tilewave.gemm(torch.ones(2, 3), torch.ones(3, 4))
assert counter.get_total_flops() == 48
"""
    subprocess.run([sys.executable, "-c", script], check=True)
