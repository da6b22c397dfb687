"""Every size: head dims, ranks, broadcasting, and very many or no elements."""

import math
import random

import pytest
import torch

from calls import sdpa_call
from cases import Case
from checks import accuracy_checks, assert_served, check_all, every_dtype, every_kernel
from inputs import poison_free_memory
from masks import random_mask
from random_cases import random_case

pytestmark = pytest.mark.gpu


def largest_head_dim(dtype):
    return 128 if dtype == torch.float32 else 512


def check_dims(check, rng, dtype, head_dim, value_dim):
    """One long call, one with few queries, and one with a mask."""
    for q_len, is_masked in [(rng.randint(129, 280), False), (2, False), (150, True)]:
        case = random_case(rng, q_len, rng.randint(129, 280), head_dim, dtype, value_dim)
        # Narrow rows have few elements to compare errors over.
        call = case.but(batch=case.batch * math.ceil(16 / min(head_dim, value_dim))).call()
        if is_masked:
            kind = rng.choice(["bool", "bias"])
            check(call, attn_mask=random_mask(case.scores[2:], kind, dtype))
        else:
            check(call, is_causal=q_len > 2 and rng.random() < 0.5)


@every_dtype
def test_every_head_dim_that_is_a_multiple_of_8_needs_no_copy(dtype):
    rng = random.Random(f"multiples {dtype}")
    with accuracy_checks() as check:
        for head_dim in range(8, largest_head_dim(dtype) + 1, 8):
            check_dims(check, rng, dtype, head_dim, head_dim)


@every_dtype
def test_other_head_dims(dtype):
    rng = random.Random(f"others {dtype}")
    with accuracy_checks(copies=None) as check:
        for head_dim in (1, 7, 20, 36, 63, 65, 100, 127, 129, 255, 257, 511):
            if head_dim <= largest_head_dim(dtype):
                check_dims(check, rng, dtype, head_dim, head_dim)


@every_dtype
def test_value_dim_unlike_the_head_dim(dtype):
    rng = random.Random(f"values {dtype}")
    pairs = [
        (512, 64),
        (320, 264),
        (192, 128),
        (256, 64),
        (256, 8),
        (136, 120),
        (128, 64),
        (96, 32),
        (64, 8),
        (72, 56),
    ]
    with accuracy_checks() as check:
        for dims in pairs:
            if max(dims) <= largest_head_dim(dtype):
                check_dims(check, rng, dtype, *dims)
                check_dims(check, rng, dtype, *reversed(dims))


@every_kernel
def test_causal_with_unequal_lengths_is_aligned_to_the_top_left(dtype, head_dim):
    pairs = [(30, 300), (300, 30), (5, 700), (257, 129)]
    check_all(Case(4, 4, 1, *pair, head_dim, dtype=dtype, causal=True) for pair in pairs)


@every_dtype
@pytest.mark.parametrize(("batch", "heads"), [(70000, 1), (1, 70000)])
def test_more_than_65535_batches_or_heads(dtype, batch, heads):
    call = Case(batch, heads, q_len=2, kv_len=2, dtype=dtype).call()
    bias = random_mask(call.scores, "bias", dtype).requires_grad_()
    masked = call.but(attn_mask=random_mask(call.scores))
    check_all([call, masked, call.but(attn_mask=bias, dropout_p=0.5)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_very_many_tiny_sequences(dtype):
    check_all([Case(batch=10000, kv_heads=16, q_len=1, kv_len=3, head_dim=128, dtype=dtype)])


@every_dtype
@pytest.mark.parametrize("size", ["batch", "kv_heads", "q_len", "kv_len"])
def test_empty_tensors_give_zeros(attention, dtype, size):
    case = Case(dtype=dtype, **{size: 0})
    *inputs, grad_out = case.tensors()
    inputs = [t.requires_grad_() for t in inputs]
    visible = torch.ones(case.scores, dtype=torch.bool, device="cuda")
    bias = torch.ones(case.scores[2:], dtype=dtype, device="cuda", requires_grad=True)
    calls = [
        (inputs, {}),
        (inputs, {"is_causal": True}),
        (inputs, {"attn_mask": visible, "dropout_p": 0.1}),
        ([*inputs, bias], {"attn_mask": bias}),
    ]
    for leaves, options in calls:
        poison_free_memory()
        out = attention(*inputs, **options)
        grads = torch.autograd.grad(out, leaves, grad_out)
        for result, like in zip((out, *grads), (grad_out, *leaves), strict=True):
            assert torch.equal(result, torch.zeros_like(like)), list(options)
    assert_served(forward=len(calls), backward=len(calls))


# The sizes before length and head dim: of q, k, v, and of the mask.
RANKS = {
    "2-D": ((), (), (), ()),
    "3-D": ((5,), (5,), (5,), (5,)),
    "5-D": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 3, 2)),
    "5-D, one mask for each of the first": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 1, 1)),
    "5-D, one mask for each of the second": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (3, 1)),
    "5-D, keys shared by the last": ((2, 3, 2), (2, 3, 1), (2, 3, 1), (2, 1, 2)),
    "5-D, keys shared by the second": ((2, 3, 2), (2, 1, 2), (2, 1, 2), (2,)),
    "keys of batch 1": ((3, 2), (1, 2), (1, 2), (3, 1)),
    "keys of lower rank": ((3, 2), (2,), (), (2,)),
    "query of batch 1": ((1, 2), (3, 2), (3, 2), (3, 2)),
    "query of one head": ((3, 1), (3, 2), (3, 2), (1, 2)),
    "query of lower rank": ((2,), (3, 2), (3, 2), ()),
    "key and value broadcast differently": ((3, 2), (1, 2), (3, 1), (3, 1)),
}
GROUPED_RANKS = {
    "3-D": ((6,), (2,), (2,), (6,)),
    "5-D": ((2, 2, 4), (2, 2, 2), (2, 2, 2), (2, 1, 4)),
    "keys of batch 1": ((3, 4), (1, 2), (1, 2), (3, 1)),
    "fewer value heads than key heads": ((2, 8), (4,), (2, 2), (8,)),
    "key and value heads with no common factor": ((2, 6), (2, 2), (2, 3), (2, 6)),
}


@every_dtype
@pytest.mark.parametrize("enable_gqa", [False, True])
def test_other_ranks_and_broadcasting(attention, dtype, enable_gqa):
    with accuracy_checks(attention, copies=None) as check:
        for name, (*leading, of_mask) in (GROUPED_RANKS if enable_gqa else RANKS).items():
            of_out = leading[0] if enable_gqa else torch.broadcast_shapes(*leading)
            tensors = [
                torch.randn(*sizes, length, 64, dtype=dtype, device="cuda")
                for sizes, length in zip((*leading, of_out), (150, 90, 90, 150), strict=True)
            ]
            bias = random_mask((*of_mask, 150, 90), "bias", dtype).requires_grad_()
            check(sdpa_call(*tensors), name, is_causal=True, enable_gqa=enable_gqa)
            check(sdpa_call(*tensors), name, attn_mask=bias, enable_gqa=enable_gqa)


@pytest.mark.parametrize("shape", [(150, 64), (5, 150, 64), (2, 3, 2, 150, 64)], ids=str)
def test_dense_inputs_of_other_ranks_need_no_copy(shape):
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
    call = sdpa_call(*tensors, enable_gqa=False)
    check_all([call, call.but(attn_mask=random_mask((150, 150)), dropout_p=0.1)])
