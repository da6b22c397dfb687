"""One or a few queries against a long cache."""

import random

import pytest
import torch

import tilewave
from checks import accuracy_checks, every_kernel
from inputs import HEADS_FIRST, ORDERS, Case
from masks import causal, padding, tiles, written_as
from reference import assert_accurate, assert_served

pytestmark = pytest.mark.gpu


@every_kernel
def test_every_number_of_queries_up_to_16(dtype, head_dim):
    rng = random.Random(f"decoding {dtype} {head_dim}")
    with accuracy_checks() as check:
        for q_len in range(1, 17):
            case = Case(
                batch=rng.randint(1, 3) * (4 if q_len < 4 else 1),
                kv_heads=rng.randint(2, 4),
                group=rng.choice((1, 2, 4, 5, 7, 8, 16)),
                q_len=q_len,
                kv_len=rng.randint(500, 3000),
                head_dim=head_dim,
                dtype=dtype,
                orders=tuple(rng.choices(ORDERS, k=4)),
                gaps=True,
                seed=q_len,
            )
            check(case, *case.tensors())


@every_kernel
def test_groups_that_fill_or_overflow_a_tile(dtype, head_dim):
    with accuracy_checks() as check:
        for group, q_len in [(64, 1), (71, 1), (128, 1), (130, 1), (32, 2), (13, 5), (8, 16)]:
            case = Case(2, 1, group, q_len, kv_len=1100, head_dim=head_dim, dtype=dtype)
            check(case, *case.tensors())


@every_kernel
@pytest.mark.parametrize(("batch", "kv_len"), [(2, 6001), (70, 520)], ids=["few", "many"])
def test_masks_over_few_or_many_sequences(dtype, head_dim, batch, kv_len):
    with accuracy_checks() as check:
        for q_len in (1, 5):
            case = Case(batch, 2, 4, q_len, kv_len, head_dim, dtype=dtype)
            tensors = case.tensors()
            by_head = tiles((*case.scores[:2], 1, kv_len), 64)
            by_head[1, :5] = False  # A whole group and one head more see no key.
            masks = {
                "none": None,
                "unused cache": padding(case.scores),
                "left padding": padding(case.scores).flip(-1) & causal(case.scores),
                "last keys only": torch.arange(kv_len, device="cuda") >= kv_len - 20,
                "lowest": written_as("lowest", padding(case.scores), dtype),
                "by head": by_head,
                "learned": written_as("bias", by_head, dtype).requires_grad_(),
            }
            for name, mask in masks.items():
                check(f"{name}, {q_len} queries", *tensors, attn_mask=mask)


@every_kernel
def test_is_causal_leaves_few_queries_only_the_first_keys(dtype, head_dim):
    with accuracy_checks() as check:
        for q_len in (1, 2, 16):
            case = Case(4, 2, 4, q_len, kv_len=2000, head_dim=head_dim, dtype=dtype)
            check(case, *case.tensors(), is_causal=True)


@every_kernel
def test_one_query_and_very_many_keys(dtype, head_dim):
    case = Case(batch=1, kv_heads=8, q_len=1, kv_len=100003, head_dim=head_dim, dtype=dtype)
    with accuracy_checks() as check:
        check(case, *case.tensors())


@every_kernel
def test_parts_of_the_cache_with_very_unequal_weight(dtype, head_dim):
    case = Case(2, 2, 8, q_len=2, kv_len=5000, head_dim=head_dim, dtype=dtype)
    tensors = case.tensors()
    slope = torch.linspace(-300, 0, 5000, device="cuda")
    lowest_row = written_as("float32 lowest", padding(case.scores))
    lowest_row[1] = torch.finfo(torch.float32).min
    with accuracy_checks() as check:
        check("the last part", *tensors, attn_mask=slope)
        check("the first part", *tensors, attn_mask=slope.flip(0))
        check("a row of the lowest number", *tensors, attn_mask=lowest_row)


def test_cache_that_grows_in_place(attention):
    case = Case(4, 4, 4, q_len=1, kv_len=1030, head_dim=128, orders=(HEADS_FIRST,) * 4)
    q, k, v, grad_out = case.tensors()
    caches = [torch.full_like(t, torch.nan) for t in (k, v)]
    lengths = range(1021, 1028)
    for length in lengths:
        keys, values = (
            cache[:, :, :length].copy_(t[:, :, :length])
            for cache, t in zip(caches, (k, v), strict=True)
        )
        with torch.inference_mode():
            out = attention(q, keys, values, enable_gqa=True)
        assert_accurate([out], q, keys, values, grad_out)
    assert_served(forward=len(lengths), backward=0)


def test_split_over_keys_gives_the_same_output_every_time():
    inputs = Case(1, 2, 4, q_len=1, kv_len=30000, head_dim=128).tensors()[:3]
    outs = [tilewave.scaled_dot_product_attention(*inputs, enable_gqa=True) for _ in range(10)]
    torch.testing.assert_close(outs[1:], outs[:1] * 9, rtol=0, atol=0)
    assert_served(forward=10, backward=0)
