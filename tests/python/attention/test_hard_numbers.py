"""Scores, masks, sinks and caps at the edges of floating point."""

import math

import pytest
import torch

import bases
import tilewave
from accuracy import relative_errors
from calls import forward_and_backward, sdpa_call
from cases import MIXED, Case, thinned
from checks import (
    accuracy_checks,
    assert_counted,
    assert_served,
    check_all,
    check_masks,
    every_half_dtype,
    every_kernel,
)
from masks import random_mask, scattered, written_as

# Few queries take other kernels than many.
every_q_len = pytest.mark.parametrize("q_len", [3, 140])
FORMS = {
    "window": {"batch": 4, "q_len": 140, "kv_len": 200, "window": (50, 9)},
    "decoding": {"batch": 32, "q_len": 3, "kv_len": 300, "window": (150, 0)},
    "packed": {"q_len": MIXED, "kv_heads": 4, "causal": True},
}
every_form = pytest.mark.parametrize("form", FORMS)


def in_form(base, form, **changes):
    return base.but(align="bottom_right", **FORMS[form], **changes)


def make_case(dtype, head_dim, q_len, kv_len):
    batch = 2 if q_len > 16 else 16
    return Case(batch, q_len=q_len, kv_len=kv_len, head_dim=head_dim, dtype=dtype, gaps=True)


def variants(call):
    """Each takes the scores down another path."""
    masks = [random_mask(call.scores[2:], kind, call.q.dtype) for kind in ("bool", "bias")]
    return [call, call.but(is_causal=True), *(call.but(attn_mask=mask) for mask in masks)]


@every_kernel
@pytest.mark.parametrize("q_len", [1, 3, 140])
def test_every_score_far_below_zero(dtype, head_dim, q_len):
    call = make_case(dtype, head_dim, q_len, kv_len=70).call()
    check_all(variants(call), q=call.q / 2 + 4, k=call.k / 2 - 4)


@every_kernel
@every_q_len
def test_score_below_any_finite_stand_in_for_minus_infinity(dtype, head_dim, q_len):
    call = make_case(dtype, head_dim, q_len, kv_len=150).call()
    call.q.fill_(40)
    call.k[:, :, 77] = -40
    only_key = torch.arange(150, device="cuda") == 77
    alone = call.but(k=call.k[:, :, 77:78], v=call.v[:, :, 77:78])
    masked = [call.but(attn_mask=written_as(kind, only_key, dtype)) for kind in ("bool", "-inf")]
    for results in check_all([alone, *masked], scale=1.0):
        torch.testing.assert_close(results["out"], alone.v.expand_as(results["out"]))


@every_kernel
@every_q_len
def test_wide_range_of_scores_along_a_row(dtype, head_dim, q_len):
    call = make_case(dtype, head_dim, q_len, kv_len=700).call()
    ramp = torch.linspace(1, 50, 700, dtype=dtype, device="cuda")[:, None]
    with accuracy_checks() as check:
        check(call, "k times 50", k=call.k * 50)
        check(call, "k times 50", k=call.k * 50, attn_mask=random_mask(call.scores))
        check(call, "growing keys", k=call.k * ramp)
        check(call, "shrinking keys", k=call.k * ramp.flip(0))


def huge(dtype):
    return 1e4 if dtype == torch.float16 else 1e5


@every_kernel
@every_q_len
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_scores(dtype, head_dim, q_len, sign):
    # All columns of a row of grad_q have the same error, so it takes many rows to compare errors.
    q, k, v, grad_out = Case(batch=16, q_len=q_len, head_dim=head_dim, dtype=dtype).tensors()
    with accuracy_checks() as check:
        for size in (30, 1000, huge(dtype)):
            call = sdpa_call(q.fill_(size), k.fill_(sign * size), v, grad_out / 4)
            check(call, f"q of {size}")
        if q_len > 3:
            check(call, f"q of {size}", is_causal=True)
        check(call, f"q of {size}", attn_mask=random_mask(call.scores))


@bases.every_kernel
@every_form
def test_huge_equal_scores_with_options(base, form):
    """Their lse is too large to say how many keys a row has."""
    variants = [(sign, sinks) for sinks in (None, torch.float32) for sign in (1, -1)]
    with accuracy_checks(copies=None) as check:
        for sign, sinks in thinned(base, variants, 2):
            call = in_form(base, form, sinks=sinks).call()
            call.q.fill_(1024)
            call.k.fill_(sign * 1024)
            call.grad_out.div_(4)
            check(call, f"with q of 1024 and k of {sign * 1024}")


@bases.every_kernel
@pytest.mark.parametrize("form", [*FORMS, "sdpa"])
def test_huge_unequal_scores_send_each_gradient_to_one_key(base, form):
    """The backward pass must find the largest score among the very keys that the forward saw."""
    if form == "sdpa":
        call = make_case(base.dtype, base.head_dim, 140, 300).but(device=base.device).call()
        call = call.but(q=call.q * 2**12, k=call.k * 2**12, enable_gqa=False)
    else:
        call = in_form(base, form, magnitude=2**12).call()
        call.k.mul_(2**12)
        call = call.but(sinks=torch.full((call.q.size(1),), -1e12, device=base.device))
    # The weights of a row sum to 1, whichever key wins.
    ours = call.batched(call.run_on_nan()["grad_v"]).double().sum(dim=2)
    by_head = call.batched(call.grad_out).double().sum(dim=2)
    expected = by_head.unflatten(1, (ours.size(1), -1)).sum(dim=2)
    assert (ours - expected).norm() <= 4 * torch.finfo(base.dtype).eps * expected.norm()
    assert_counted(base.device, 1, 1, copies=0 if call.is_sdpa else None)


@every_half_dtype
@pytest.mark.parametrize("head_dim", [64, 128, 160, 256, 512])
@pytest.mark.parametrize("biased", [slice(0, 0), slice(0, 9), slice(200, 330)], ids=str)
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_huge_close_scores_have_weights_that_sum_to_one(dtype, head_dim, biased, scale):
    """Rounding a logit would change its weight, and only tiles with a bias round theirs."""
    call = make_case(dtype, head_dim, 400, 300).call()
    call.q[..., 0], call.k[..., 0] = 2048, 1024
    bias = torch.zeros(400, 300, dtype=dtype, device="cuda")
    bias[biased, 70:90] = 0.5
    call.grad_out.fill_(1)
    grad_v = call.but(attn_mask=bias, scale=scale).run_on_nan()["grad_v"].double()
    rows = 400 * call.q.size(1) // call.k.size(1)
    assert (grad_v.sum(dim=2) / rows - 1).abs().max() <= torch.finfo(dtype).eps / 4


@every_kernel
@pytest.mark.parametrize("scale", [3e38, -3e38, 1e-38])
def test_extreme_scale_on_scores_of_zero(dtype, head_dim, scale):
    q, k, v, grad_out = make_case(dtype, head_dim, 140, 200).tensors()
    tensors = (q.zero_(), k.zero_(), v, grad_out)
    attention = tilewave.scaled_dot_product_attention
    out, grad_q, grad_k, grad_v = forward_and_backward(attention, *tensors, scale=scale)
    expected = forward_and_backward(attention, *tensors, scale=1.0)
    torch.testing.assert_close((out, grad_v), (expected[0], expected[3]))
    assert grad_q.count_nonzero() == grad_k.count_nonzero() == 0
    assert_served(forward=2, backward=2)


@every_kernel
def test_huge_equal_inputs_give_the_value(dtype, head_dim):
    *inputs, grad_out = make_case(dtype, head_dim, 140, 200).tensors()
    tensors = [*(t.fill_(huge(dtype)) for t in inputs), grad_out / 1024]
    results = forward_and_backward(tilewave.scaled_dot_product_attention, *tensors)
    torch.testing.assert_close(results[0], torch.full_like(results[0], huge(dtype)))
    assert [bool(result.isfinite().all()) for result in results] == [True] * 4
    assert_served(forward=1, backward=1)


@every_kernel
@every_q_len
def test_first_or_last_tiles_of_a_row_are_all_masked(dtype, head_dim, q_len):
    q, k, v, grad_out = make_case(dtype, head_dim, q_len, kv_len=400).tensors()
    offset = math.sqrt(150 / math.sqrt(head_dim))  # The scores are near -150.
    call = sdpa_call(q / 4 + offset, k / 4 - offset, v, grad_out)
    first = torch.arange(400, device="cuda") < 144
    odd_rows = torch.arange(q_len, device="cuda")[:, None] % 2 == 1
    patterns = first, first.flip(0), torch.where(odd_rows, first, first.flip(0))
    check_masks(call, (written_as(kind, p, dtype) for p in patterns for kind in ("bool", "lowest")))


def without_some_rows(scores):
    """Hides single rows, whole tiles of rows, and a whole head."""
    visible = scattered(scores)
    visible[:, :, 1::7] = False
    visible[0, :, :128] = False
    visible[1, 2] = False
    return visible


@every_kernel
@every_q_len
def test_row_with_no_key_left_gives_zeros(dtype, head_dim, q_len):
    call = make_case(dtype, head_dim, q_len, kv_len=300).call()
    visible = without_some_rows(call.scores)
    empty = ~visible.any(dim=-1)
    masks = [written_as(kind, visible, dtype) for kind in ("bool", "-inf", "bias")]
    for index, results in enumerate(check_masks(call, masks)):
        out, grad_q, grad_k, grad_v = results.values()
        zeros = (out[empty], grad_q[empty], grad_k[1, 2], grad_v[1, 2])
        assert [t.count_nonzero().item() for t in zeros] == [0] * 4, index


@every_kernel
@every_q_len
def test_row_of_the_lowest_finite_number_is_not_empty(dtype, head_dim, q_len):
    call = make_case(dtype, head_dim, q_len, kv_len=300).call()
    visible = without_some_rows(call.scores)
    # The lowest float16 is too small to absorb a score, and has a test of its own.
    mask = written_as("float32 lowest" if dtype == torch.float16 else "lowest", visible, dtype)
    with_holes = mask.masked_fill(~scattered(call.scores), -math.inf).requires_grad_()
    results, _ = check_masks(call, [mask, with_holes])
    mean = call.v[1, 2].double().mean(dim=0).to(dtype).expand(q_len, -1)
    torch.testing.assert_close(results["out"][1, 2], mean)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@every_q_len
def test_row_of_the_lowest_float16_keeps_its_scores(head_dim, q_len):
    call = make_case(torch.float16, head_dim, q_len, kv_len=300).call()
    mask = written_as("lowest", without_some_rows(call.scores), torch.float16)
    call = call.but(attn_mask=mask, enable_gqa=False)
    errors = relative_errors(call.run(), call)
    # Plain float16 rounds these scores away, and so is no standard. Float32 steps by 2^-8 at 65504.
    assert all(error <= 2**-8 for error in errors), errors
    assert_served(forward=1, backward=1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_row_of_the_lowest_finite_number_up_to_the_causal_edge(dtype):
    mask = written_as("lowest", torch.arange(300, device="cuda") >= 150, dtype)
    check_all([make_case(dtype, 64, 300, 300)], attn_mask=mask, is_causal=True)


@every_kernel
def test_large_finite_mask_entries(dtype, head_dim):
    call = make_case(dtype, head_dim, 140, kv_len=400).call()
    visible = scattered(call.scores[2:])
    visible[:, 128:256] = False
    entries = [(0, -100), (0, -1e4), (0, -1e9), (-2000, -4e4), (100, 0)]
    check_masks(call, (torch.where(visible, *map(float, pair)) for pair in entries))


@every_kernel
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 2), (70, 200), (1, 200)])
def test_a_score_outweighs_any_entry_that_is_not_written_to_hide(dtype, head_dim, q_len, kv_len):
    q, k, v, grad_out = (t.zero_() for t in make_case(dtype, head_dim, q_len, kv_len).tensors())
    q[..., 0], k[:, :, kv_len // 2 :, 0], v[:, :, kv_len // 2 :], grad_out[:] = 256, 256, 1, 1
    entries = [(dtype, -32768), (dtype, -60000), (torch.float32, -65536), (torch.float32, -9e8)]
    for mask_dtype, entry in entries:
        mask = torch.zeros(q_len, kv_len, device="cuda", dtype=mask_dtype)
        mask[:, kv_len // 2 :] = entry
        # The later keys' scores are 65,536 times the scale.
        call = sdpa_call(q, k, v, grad_out, attn_mask=mask, scale=1 if entry > -65536 else 2**15)
        out, *_, grad_v = call.run().values()
        torch.testing.assert_close(out, torch.ones_like(out), msg=f"{mask_dtype} {entry}")
        assert not grad_v[:, :, : kv_len // 2].any()


@every_half_dtype
@pytest.mark.parametrize("length", [40, 333])
def test_float32_mask_with_16_bit_inputs(attention, dtype, length):
    call = make_case(dtype, 64, length, length).call()
    masks = [random_mask(call.scores[2:], f"float32 {x}") for x in ("-inf", "lowest", "bias")]
    # Rounded to 16 bits, these would lose what sets them apart.
    fine_steps = torch.randn(call.scores, device="cuda") + 200
    check_masks(call, [*masks, fine_steps], attention)


@every_kernel
@pytest.mark.parametrize("scale", [0.0, -0.5, 0.01, 1.0])
def test_any_finite_scale(dtype, head_dim, scale):
    many, few = (make_case(dtype, head_dim, q_len, kv_len=270) for q_len in (150, 3))
    check_all([*variants(many.call()), few], scale=scale)


@every_kernel
@every_q_len
def test_nan_reaches_the_results_of_its_own_head_only(dtype, head_dim, q_len):
    """A loss scaler relies on this to skip a step."""
    q, k, v, grad_out = make_case(dtype, head_dim, q_len, kv_len=200).tensors()
    q[0, 0, 1, 5] = k[0, 1, 130, 5] = grad_out[0, 2, 1, 5] = math.nan
    for mask in (None, torch.arange(200, device="cuda") < 170):
        results = sdpa_call(q, k, v, grad_out, attn_mask=mask, enable_gqa=False).run().values()
        heads = [result.isnan().flatten(2).any(dim=2).nonzero().tolist() for result in results]
        assert heads == [[[0, 0], [0, 1]], *[[[0, 0], [0, 1], [0, 2]]] * 3]
    assert_served(forward=2, backward=2)


@bases.every_kernel
@every_form
def test_logits_far_beyond_the_cap(base, form):
    case, pairs = in_form(base, form, sinks=torch.float32), ((50.0, 100), (5.0, 30))
    check_all(case.but(softcap=cap, magnitude=size) for cap, size in thinned(base, pairs, 1))


@bases.every_family
@every_form
def test_sinks_far_from_the_logits(base, form):
    case = in_form(base, form, sinks=torch.float32, lse="used")
    with accuracy_checks(copies=None) as check:
        for values in thinned(base, ([96, -96, 2, 3], [2**15, -(2**15), 2, -math.inf]), 1):
            sinks = torch.tensor(values * (case.heads // 4), device=base.device).float()
            check(case, f"sinks of {values}", sinks=sinks.requires_grad_())


@bases.every_family
@every_form
def test_huge_logits_outside_the_window_do_not_count(base, form):
    case = in_form(base, form).but(causal=True)
    call = case.call()
    # Only the last query of a sequence sees its last key.
    lasts = case.starts(MIXED)[1:].long() - 1 if case.is_packed else [-1]
    q, k = call.batched(call.q), call.batched(call.k)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, lasts, 0], q[:, :, lasts, 0] = 4096, 0
    results = call.run_on_nan()
    k[..., 0] = 0
    expected = call.run_on_nan()
    for name in ("out", "lse", "grad_v"):
        torch.testing.assert_close(results[name], expected[name], msg=lambda m, n=name: f"{n}: {m}")
    assert results["grad_q"].isfinite().all()
    assert_counted(base.device, 2, 2)
