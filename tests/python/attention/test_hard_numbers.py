"""Scores and masks at the edges of floating point."""

import math

import pytest
import torch

import tilewave
from checks import accuracy_checks, every_kernel
from inputs import Case
from masks import random_mask, scattered, written_as
from reference import assert_served, exact_results, forward_and_backward

pytestmark = pytest.mark.gpu

# Few queries take other kernels than many.
every_q_len = pytest.mark.parametrize("q_len", [3, 140])


def make_case(dtype, head_dim, q_len, kv_len):
    batch = 2 if q_len > 16 else 16
    return Case(batch, q_len=q_len, kv_len=kv_len, head_dim=head_dim, dtype=dtype, gaps=True)


def variants(case):
    """Options that each take the scores down another path."""
    yield {}
    yield {"is_causal": True}
    for kind in ("bool", "bias"):
        yield {"attn_mask": random_mask(case.scores[2:], kind, case.dtype)}


@every_kernel
@pytest.mark.parametrize("q_len", [1, 3, 140])
def test_every_score_far_below_zero(dtype, head_dim, q_len):
    case = make_case(dtype, head_dim, q_len, kv_len=70)
    q, k, v, grad_out = case.tensors()
    with accuracy_checks() as check:
        for options in variants(case):
            check(case, q / 2 + 4, k / 2 - 4, v, grad_out, **options)


@every_kernel
@every_q_len
def test_score_below_any_finite_stand_in_for_minus_infinity(dtype, head_dim, q_len):
    q, k, v, grad_out = make_case(dtype, head_dim, q_len, kv_len=150).tensors()
    q.fill_(40)
    k[:, :, 77] = -40
    only_key = torch.arange(150, device="cuda") == 77
    key, value = k[:, :, 77:78], v[:, :, 77:78]
    with accuracy_checks() as check:
        outs = [check("one key", q, key, value, grad_out, scale=1.0)[0]]
        for kind in ("bool", "-inf"):
            mask = written_as(kind, only_key, dtype)
            outs.append(check("one visible key", q, k, v, grad_out, scale=1.0, attn_mask=mask)[0])
    for out in outs:
        torch.testing.assert_close(out, value.expand_as(out))


@every_kernel
@every_q_len
def test_wide_range_of_scores_along_a_row(dtype, head_dim, q_len):
    case = make_case(dtype, head_dim, q_len, kv_len=700)
    q, k, v, grad_out = case.tensors()
    ramp = torch.linspace(1, 50, 700, dtype=dtype, device="cuda")[:, None]
    with accuracy_checks() as check:
        check("k times 50", q, k * 50, v, grad_out)
        check("k times 50", q, k * 50, v, grad_out, attn_mask=random_mask(case.scores))
        check("growing keys", q, k * ramp, v, grad_out)
        check("shrinking keys", q, k * ramp.flip(0), v, grad_out)


def huge(dtype):
    return 1e4 if dtype == torch.float16 else 1e5


@every_kernel
@every_q_len
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_scores(dtype, head_dim, q_len, sign):
    # All columns of a row of grad_q have the same error, so it takes many rows to compare errors.
    case = Case(batch=16, q_len=q_len, kv_len=200, head_dim=head_dim, dtype=dtype)
    q, k, v, grad_out = case.tensors()
    with accuracy_checks() as check:
        for size in (30, 1000, huge(dtype)):
            tensors = (q.fill_(size), k.fill_(sign * size), v, grad_out / 4)
            check(f"q of {size}", *tensors)
        if q_len > 3:
            check(f"q of {size}", *tensors, is_causal=True)
        check(f"q of {size}", *tensors, attn_mask=random_mask(case.scores))


@every_kernel
def test_huge_unequal_scores_send_each_gradient_to_one_key(dtype, head_dim):
    """The backward pass must find the very same largest score each time that it computes it."""
    q, k, v, grad_out = make_case(dtype, head_dim, 140, 300).tensors()
    tensors = (q * 2**12, k * 2**12, v, grad_out)
    grad_v = forward_and_backward(tilewave.scaled_dot_product_attention, *tensors)[3]
    # The weights of a row sum to 1, whichever key wins.
    totals = [t.double().sum(dim=2) for t in (grad_v, grad_out)]
    assert (totals[0] - totals[1]).norm() <= 4 * torch.finfo(dtype).eps * totals[1].norm()
    assert_served(forward=1, backward=1)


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
    tensors = (q / 4 + offset, k / 4 - offset, v, grad_out)
    first = torch.arange(400, device="cuda") < 144
    odd_rows = torch.arange(q_len, device="cuda")[:, None] % 2 == 1
    patterns = {
        "last tiles": first,
        "first tiles": first.flip(0),
        "either, by row": torch.where(odd_rows, first, first.flip(0)),
    }
    with accuracy_checks() as check:
        for name, visible in patterns.items():
            for kind in ("bool", "lowest"):
                check(name, *tensors, attn_mask=written_as(kind, visible, dtype))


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
    case = make_case(dtype, head_dim, q_len, kv_len=300)
    tensors = case.tensors()
    visible = without_some_rows(case.scores)
    empty = ~visible.any(dim=-1)
    with accuracy_checks() as check:
        all_results = {
            kind: check(kind, *tensors, attn_mask=written_as(kind, visible, dtype))
            for kind in ("bool", "-inf", "bias")
        }
    for kind, (out, grad_q, grad_k, grad_v) in all_results.items():
        zeros = (out[empty], grad_q[empty], grad_k[1, 2], grad_v[1, 2])
        assert [t.count_nonzero().item() for t in zeros] == [0] * 4, kind


@every_kernel
@every_q_len
def test_row_of_the_lowest_finite_number_is_not_empty(dtype, head_dim, q_len):
    case = make_case(dtype, head_dim, q_len, kv_len=300)
    tensors = case.tensors()
    visible = without_some_rows(case.scores)
    # The lowest float16 is too small to absorb a score, and has a test of its own.
    mask = written_as("float32 lowest" if dtype == torch.float16 else "lowest", visible, dtype)
    with_holes = mask.masked_fill(~scattered(case.scores), -math.inf)
    with accuracy_checks() as check:
        out = check("lowest", *tensors, attn_mask=mask)[0]
        check("lowest and -inf", *tensors, attn_mask=with_holes.requires_grad_())
    mean = tensors[2][1, 2].double().mean(dim=0).to(dtype).expand(q_len, -1)
    torch.testing.assert_close(out[1, 2], mean)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@every_q_len
def test_row_of_the_lowest_float16_keeps_its_scores(head_dim, q_len):
    case = make_case(torch.float16, head_dim, q_len, kv_len=300)
    tensors = case.tensors()
    mask = written_as("lowest", without_some_rows(case.scores), torch.float16)
    results = forward_and_backward(tilewave.scaled_dot_product_attention, *tensors, attn_mask=mask)
    errors = [
        ((result - exact).norm() / exact.norm()).item()
        for result, exact in zip(results, exact_results(*tensors, attn_mask=mask), strict=True)
    ]
    # Plain float16 rounds these scores away, and so is no standard. Float32 steps by 2^-8 at 65504.
    assert all(error <= 2**-8 for error in errors), errors
    assert_served(forward=1, backward=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_row_of_the_lowest_finite_number_up_to_the_causal_edge(dtype):
    case = make_case(dtype, 64, 300, 300)
    mask = written_as("lowest", torch.arange(300, device="cuda") >= 150, dtype)
    with accuracy_checks() as check:
        check(case, *case.tensors(), attn_mask=mask, is_causal=True)


@every_kernel
def test_large_finite_mask_entries(dtype, head_dim):
    case = make_case(dtype, head_dim, 140, kv_len=400)
    tensors = case.tensors()
    visible = scattered(case.scores[2:])
    visible[:, 128:256] = False
    with accuracy_checks() as check:
        for kept, hidden in [(0, -100), (0, -1e4), (0, -1e9), (-2000, -4e4), (100, 0)]:
            mask = torch.where(visible, float(kept), float(hidden))
            check(f"{kept} and {hidden}", *tensors, attn_mask=mask)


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
        options = {"attn_mask": mask, "scale": 1 if entry > -65536 else 2**15, "enable_gqa": True}
        out, *_, grad_v = forward_and_backward(
            tilewave.scaled_dot_product_attention, q, k, v, grad_out, **options
        )
        torch.testing.assert_close(out, torch.ones_like(out), msg=f"{mask_dtype} {entry}")
        assert not grad_v[:, :, : kv_len // 2].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [40, 333])
def test_float32_mask_with_16_bit_inputs(attention, dtype, length):
    case = make_case(dtype, 64, length, length)
    tensors = case.tensors()
    with accuracy_checks(attention) as check:
        for kind in ("float32 -inf", "float32 lowest", "float32 bias"):
            check(kind, *tensors, attn_mask=random_mask((length, length), kind))
        # Rounded to 16 bits, these would lose what sets them apart.
        check("fine steps", *tensors, attn_mask=torch.randn(case.scores, device="cuda") + 200)


@every_kernel
@pytest.mark.parametrize("scale", [0.0, -0.5, 0.01, 1.0])
def test_any_finite_scale(dtype, head_dim, scale):
    with accuracy_checks() as check:
        case = make_case(dtype, head_dim, 150, kv_len=270)
        tensors = case.tensors()
        for options in variants(case):
            check(case, *tensors, scale=scale, **options)
        case = make_case(dtype, head_dim, 3, kv_len=270)
        check(case, *case.tensors(), scale=scale)


@every_kernel
@every_q_len
def test_nan_reaches_the_results_of_its_own_head_only(dtype, head_dim, q_len):
    """A loss scaler relies on this to skip a step."""
    case = make_case(dtype, head_dim, q_len, kv_len=200)
    q, k, v, grad_out = case.tensors()
    q[0, 0, 1, 5] = k[0, 1, 130, 5] = grad_out[0, 2, 1, 5] = math.nan
    for mask in (None, torch.arange(200, device="cuda") < 170):
        results = forward_and_backward(
            tilewave.scaled_dot_product_attention, q, k, v, grad_out, attn_mask=mask
        )
        heads = [result.isnan().flatten(2).any(dim=2).nonzero().tolist() for result in results]
        assert heads == [[[0, 0], [0, 1]], *[[[0, 0], [0, 1], [0, 2]]] * 3]
    assert_served(forward=2, backward=2)
