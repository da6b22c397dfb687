"""One or a few queries against a long cache."""

import random

import pytest
import torch

import bases
import tilewave
from accuracy import assert_accurate
from calls import sdpa_call
from cases import Case, thinned
from checks import accuracy_checks, assert_served, check_all, check_masks, every_kernel
from inputs import HEADS_FIRST, ORDERS
from masks import causal, padding, tiles, written_as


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
            check(case)


@every_kernel
def test_groups_that_fill_or_overflow_a_tile(dtype, head_dim):
    sizes = [(64, 1), (71, 1), (128, 1), (130, 1), (32, 2), (13, 5), (8, 16)]
    check_all(Case(2, 1, group, q_len, 1100, head_dim, dtype=dtype) for group, q_len in sizes)


@every_kernel
@pytest.mark.parametrize(("batch", "kv_len"), [(2, 6001), (70, 520)], ids=["few", "many"])
def test_masks_over_few_or_many_sequences(dtype, head_dim, batch, kv_len):
    with accuracy_checks() as check:
        for q_len in (1, 5):
            call = Case(batch, 2, 4, q_len, kv_len, head_dim, dtype=dtype).call()
            by_head = tiles((*call.scores[:2], 1, kv_len), 64)
            by_head[1, :5] = False  # A whole group and one head more see no key.
            masks = {
                "none": None,
                "unused cache": padding(call.scores),
                "left padding": padding(call.scores).flip(-1) & causal(call.scores),
                "last keys only": torch.arange(kv_len, device="cuda") >= kv_len - 20,
                "lowest": written_as("lowest", padding(call.scores), dtype),
                "by head": by_head,
                "learned": written_as("bias", by_head, dtype).requires_grad_(),
            }
            for name, mask in masks.items():
                check(call, f"{name}, {q_len} queries", attn_mask=mask)


@every_kernel
def test_is_causal_leaves_few_queries_only_the_first_keys(dtype, head_dim):
    check_all(Case(4, 2, 4, n, 2000, head_dim, dtype=dtype, causal=True) for n in (1, 2, 16))


@every_kernel
def test_one_query_and_very_many_keys(dtype, head_dim):
    check_all([Case(batch=1, kv_heads=8, q_len=1, kv_len=100003, head_dim=head_dim, dtype=dtype)])


@every_kernel
def test_parts_of_the_cache_with_very_unequal_weight(dtype, head_dim):
    call = Case(2, 2, 8, q_len=2, kv_len=5000, head_dim=head_dim, dtype=dtype).call()
    slope = torch.linspace(-300, 0, 5000, device="cuda")
    lowest_row = written_as("float32 lowest", padding(call.scores))
    lowest_row[1] = torch.finfo(torch.float32).min
    check_masks(call, [slope, slope.flip(0), lowest_row])


@pytest.mark.gpu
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
        assert_accurate([out], sdpa_call(q, keys, values, grad_out))
    assert_served(forward=len(lengths), backward=0)


@pytest.mark.gpu
def test_split_over_keys_gives_the_same_output_every_time():
    inputs = Case(1, 2, 4, q_len=1, kv_len=30000, head_dim=128).tensors()[:3]
    outs = [tilewave.scaled_dot_product_attention(*inputs, enable_gqa=True) for _ in range(10)]
    torch.testing.assert_close(outs[1:], outs[:1] * 9, rtol=0, atol=0)
    assert_served(forward=10, backward=0)


OPTIONS = {
    "causal": {"causal": True},
    "window": {"causal": True, "window": (1023, 0)},
    "narrow window": {"window": (100, 5), "sinks": torch.float32},
    "softcap": {"softcap": 3.0, "lse": "used"},
    "sinks": {"causal": True, "sinks": torch.float32},
    "top left": {"window": (2, 700), "align": "top_left"},
    "masked": {"window": (2000, 0), "mask": "bool", "mask_dims": "bk", "softcap": 3.0},
}


@bases.every_kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_options(base, name):
    rng = random.Random(f"{base} {name}")
    cases = [
        base.but(
            q_len=q_len,
            kv_len=rng.choice((2049, 2560, 3003)) if base.device == "cuda" else 1100,
            kv_heads=1,
            group=group,
            **{"align": "bottom_right"} | OPTIONS[name],
        ).with_enough_rows()
        for q_len, group in ((rng.choice((16, 17)), 4), (1, 8), (rng.choice((2, 5)), 8), (64, 1))
    ]
    check_all(thinned(base, cases, 1))
