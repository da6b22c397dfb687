"""Attention over blocks of the keys, merged through lse, is attention over them all."""

import itertools
import math

import pytest
import torch

import bases
import tilewave
from accuracy import assert_accurate, assert_accurate_with_offset
from calls import sdpa_call
from cases import Case
from checks import assert_counted, assert_served
from fused_ops import backward, forward
from inputs import DTYPES

BLOCKS = (0, 130, 194, 333)


def merged(blocks):
    outs, lses = (torch.stack(parts) for parts in zip(*blocks, strict=True))
    weights = lses.softmax(dim=0)[..., None]
    return (weights * outs).sum(dim=0).to(outs.dtype), lses.logsumexp(dim=0)


def in_blocks(q, k, v, causal=False, sinks=None, **options):
    """Only the first block has the sinks. Queries before a block see none of its keys."""
    blocks = []
    for first, end in itertools.pairwise(BLOCKS):
        keys, values = k[:, :, first:end], v[:, :, first:end]
        if causal:  # The diagonal of the last query is this many keys past the block's end.
            options |= {"window": (None, k.size(2) - end), "align": "bottom_right"}
        blocks.append(tilewave.attention(q, keys, values, sinks=sinks, **options))
        sinks = None
    return merged(blocks)


@bases.every_kernel
@pytest.mark.parametrize("causal", [False, True], ids=["whole", "causal"])
def test_merged_blocks_match_in_values_and_gradients(base, causal):
    call = base.but(q_len=BLOCKS[-1], causal=causal, lse="used").call()
    assert_accurate(call.run_on_nan(in_blocks), call)
    assert_counted(base.device, 3, 3)


@bases.every_family
def test_merged_blocks_with_a_cap_and_sinks(base):
    call = base.but(q_len=BLOCKS[-1], causal=True, softcap=5.0, sinks=torch.float32).call()
    assert_accurate(call.run_on_nan(in_blocks), call)
    assert_counted(base.device, 3, 3)


FUSED = [
    *itertools.product(("cudnn", "flash", "efficient"), DTYPES, (128,)),
    ("flash", torch.bfloat16, 64),
    ("flash", torch.bfloat16, 256),
    ("efficient", torch.float32, 64),
    ("efficient", torch.float32, 128),
]
every_fused_op = pytest.mark.parametrize(("backend", "dtype", "head_dim"), FUSED, ids=str)


def gradients_by_blocks(backend, q, k, v, grad_out):
    """As context parallelism does it: each backward gets the out and the lse of all the keys."""
    with tilewave.enable():
        saved = forward(backend, q, k, v, is_causal=False)
        blocks = [
            backward(backend, grad_out, q, k[:, :, a:b], v[:, :, a:b], saved, is_causal=False)
            for a, b in itertools.pairwise(BLOCKS)
        ]
    assert_served(forward=1, backward=3, copies=None)
    grad_q, grad_k, grad_v = zip(*blocks, strict=True)
    grad_q = sum(grad.double() for grad in grad_q).to(q.dtype)
    return saved[0], grad_q, torch.cat(grad_k, dim=2), torch.cat(grad_v, dim=2)


@pytest.mark.gpu
@every_fused_op
def test_fused_backward_honours_the_lse_of_more_keys(backend, dtype, head_dim):
    tensors = Case(kv_len=BLOCKS[-1], head_dim=head_dim, dtype=dtype).tensors()
    assert_accurate(gradients_by_blocks(backend, *tensors), sdpa_call(*tensors))


@pytest.mark.gpu
@every_fused_op
@pytest.mark.parametrize("offset", [1000, -1000, 6000])
def test_fused_backward_honours_a_huge_lse_of_more_keys(backend, dtype, head_dim, offset):
    """A block that took its own keys for all would make each grad_v about three times too large."""
    q, k, v, grad_out = Case(kv_len=BLOCKS[-1], head_dim=head_dim, dtype=dtype).tensors()
    q[..., 0], k[..., 0] = 64, offset * math.sqrt(head_dim) / 64
    results = gradients_by_blocks(backend, q, k, v, grad_out)
    assert_accurate_with_offset(results, sdpa_call(q, k, v, grad_out), offset)
