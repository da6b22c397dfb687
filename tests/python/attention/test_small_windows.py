"""Many heads of at most 64 queries and keys with a bias, as in Swin, have kernels of their own."""

import random

import pytest
import torch

import tilewave
from calls import sdpa_call
from cases import Case
from checks import accuracy_checks, check_masks, every_half_dtype
from masks import broadcast_shapes, laid_out, random_mask

pytestmark = pytest.mark.gpu


def windows(dtype, **changes):
    case = Case(batch=200, kv_heads=3, q_len=49, kv_len=49, head_dim=32, dtype=dtype, gaps=True)
    return case.but(**changes).call()


def learned(shape, dtype):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def test_both_passes_take_those_kernels():
    call = windows(torch.bfloat16).but(attn_mask=learned((3, 49, 49), torch.bfloat16))
    with torch.profiler.profile(acc_events=True) as profile:
        call.run(tilewave.scaled_dot_product_attention)
    assert sum("attention_small_" in event.key for event in profile.key_averages()) == 2


@every_half_dtype
def test_any_sizes(dtype):
    rng = random.Random(f"small {dtype}")
    with accuracy_checks() as check:
        for batch, heads in [(700, 1), (45, 3), (90, 24), (2, 300), (1, 600)] * 2:
            lengths = {name: rng.choice([9, 16, 17, 49, 64]) for name in ("q_len", "kv_len")}
            dims = {name: rng.choice([8, 32, 40, 64]) for name in ("head_dim", "value_dim")}
            call = windows(dtype, batch=batch, kv_heads=heads, **lengths, **dims)
            bias = learned(call.scores[1:], rng.choice([dtype, torch.float32]))
            check(call, attn_mask=bias, is_causal=rng.random() < 0.3)


@every_half_dtype
def test_every_broadcast_shape(dtype):
    call = windows(dtype)
    check_masks(call, (learned(shape, dtype) for shape in broadcast_shapes(call.scores)))


@every_half_dtype
def test_any_layout(dtype):
    call = windows(dtype)
    bias = random_mask((1, *call.scores[1:]), "bias", dtype)
    masks = laid_out(bias, order=(0, 2, 3, 1)), laid_out(bias, margin=1), bias.expand(call.scores)
    check_masks(call, (mask.requires_grad_() for mask in masks))


@every_half_dtype
@pytest.mark.parametrize("kind", ["-inf", "lowest"])
def test_hidden_keys_and_whole_rows(dtype, kind):
    call = windows(dtype)
    mask = random_mask(call.scores, kind, dtype)
    mask[:, :, 5] = mask.min()
    check_masks(call, [mask])


def test_a_gradient_of_scores_that_overflows_float16():
    q, k, v = torch.zeros(3, 200, 1, 2, 64, device="cuda", dtype=torch.float16)
    q[..., 0], k[..., 0, 1], v[..., 0, :], v[..., 1, :] = 1, 1, 8, -8
    call = sdpa_call(q, k, v, torch.full_like(q, 256)).but(attn_mask=q.new_zeros(2, 2))
    results = call.run()  # Each score's gradient is 65,536 in magnitude.
    assert (results["grad_q"][..., 1] == 8192).all()
    assert (results["grad_k"][..., 0] == q.new_tensor([16384, -16384])).all()
