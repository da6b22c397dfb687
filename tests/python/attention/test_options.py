"""Each option of `tilewave.attention` on dense tensors, against float64."""

import dataclasses
import itertools
import math

import pytest
import torch

import tilewave
from inputs import HEADS_FIRST, ORDERS, TOKENS_FIRST, packed_qkv
from option_cases import (
    ALIGNMENTS,
    MIXED,
    OptionCase,
    either_device,
    every_dtype,
    every_family,
    every_kernel,
    thinned,
)
from option_checks import assert_counted, check_all, differing, option_checks
from option_reference import Definition, band, differences, largest

LENGTHS = ((200, 200), (130, 333), (333, 130))


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"causal": True}, ["1000", "1100"]),
        ({"causal": True, "align": "bottom_right"}, ["1110", "1111"]),
        ({"causal": True, "align": "bottom_right"}, ["00", "10", "11"]),
        ({"window": (1, 1)}, ["1100", "1110", "0111"]),
        ({"window": (0, None), "align": "bottom_right"}, ["0011", "0001"]),
        ({"window": (1, 2), "causal": True}, ["100", "110", "011", "001", "000"]),
    ],
    ids=str,
)
def test_visible_keys_written_out(options, rows):
    visible = torch.tensor([[digit == "1" for digit in row] for row in rows])
    assert torch.equal(band(*visible.shape, **options), visible)
    v = torch.eye(visible.size(1))[None, None]
    out = tilewave.attention(torch.zeros(1, 1, *visible.shape), v, v, **options)
    assert torch.equal(out[0, 0] != 0, visible)


def test_cap_mask_and_sink_written_out():
    q, k, v = (torch.tensor(x).double().view(1, 1, -1, 1) for x in ([2], [3, -1], [10, 20]))
    mask, sinks = torch.tensor([0.5, 0.25]).double(), torch.tensor([7.0])
    out, lse = tilewave.attention(
        q, k, v, scale=1.5, softcap=4.0, mask=mask, sinks=sinks, return_lse=True
    )
    terms = [math.exp(x) for x in (4 * math.tanh(9 / 4) + 0.5, 4 * math.tanh(-3 / 4) + 0.25, 7)]
    assert out.item() == pytest.approx((10 * terms[0] + 20 * terms[1]) / sum(terms), rel=1e-12)
    assert lse.item() == pytest.approx(math.log(sum(terms)), rel=1e-12)


@every_kernel
def test_no_option(base):
    check_all(base, [base.but(lse=None), base.but(q_len=130, kv_len=333)])


@every_kernel
@pytest.mark.parametrize("align", ALIGNMENTS)
def test_causal(base, align):
    cases = [base.but(q_len=q, kv_len=k, causal=True, align=align) for q, k in LENGTHS]
    check_all(base, cases)


@every_kernel
@pytest.mark.parametrize("align", ALIGNMENTS)
def test_window(base, align):
    windows = ((40, 0), (70, 25), (None, 9), (100, None), (0, 0))
    cases = [
        base.but(q_len=q, kv_len=k, window=window, align=align)
        for window, (q, k) in itertools.product(windows, LENGTHS)
    ]
    check_all(base, thinned(base, cases))


@every_family
def test_causal_overrules_the_right_of_a_window(base):
    check_all(base, [base.but(causal=True, window=window) for window in ((50, 50), (None, 3))])


@every_family
def test_window_wider_than_any_index(base):
    cases = [
        base.but(q_len=q, kv_len=k, window=(side, side), align="bottom_right")
        for side, (q, k) in zip((2**31 - 1, 2**31, 2**32 + 5), LENGTHS, strict=True)
    ]
    check_all(base, cases)


@every_kernel
def test_softcap(base):
    cases = [
        base.but(softcap=50.0),
        base.but(softcap=30.0, magnitude=10, causal=True),
        base.but(softcap=1.0, q_len=130, kv_len=333),
        base.but(softcap=5.0, scale=-0.2),
    ]
    check_all(base, cases)


@either_device
def test_options_that_are_off_change_no_bit(base):
    base = base.but(deterministic=True)
    expected = base.call().run()
    for case in (base.but(softcap=0), base.but(window=(None, None)), base.but(align=ALIGNMENTS[1])):
        assert differing(case.call().run(), expected) == [], case


@every_kernel
def test_sinks(base):
    cases = [
        base.but(sinks=torch.float32),
        base.but(sinks=base.dtype, causal=True, lse="used"),
        base.but(sinks=torch.float32, learns_sinks=False, lse=None),
    ]
    check_all(base, cases)


@every_dtype
def test_sinks_of_any_dtype_and_stride(base):
    with option_checks(base) as check:
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            check(base.but(sinks=dtype))
        case = base.but(sinks=torch.float32)
        call = case.call()
        sinks = call.options["sinks"].detach()
        for view in (sinks.repeat_interleave(3)[1::3], sinks[:1].expand(base.heads)):
            call.options["sinks"] = view.requires_grad_()
            check(case, call, f"with a stride of {view.stride(0)}")


@every_dtype
def test_only_the_sinks_need_a_gradient(base):
    call = base.but(sinks=torch.float32, deterministic=True).call()
    out, _ = tilewave.attention(call.q, call.k, call.v, **call.options)
    (grad,) = torch.autograd.grad(out, call.options["sinks"], call.grad_out)
    assert torch.equal(grad, call.run()["grad_sinks"])
    assert_counted(base.device, 2, 2)


@every_dtype
@pytest.mark.parametrize(
    "changes", [{"sinks": torch.float32}, {"lse": "used"}], ids=["sinks", "lse"]
)
def test_learned_bias_of_whole_rows_has_a_gradient(base, changes):
    """It moves a row's scores together, which only a sink or `lse` can tell."""
    case = base.but(**changes)
    call = case.call()
    bias = torch.randn(case.batch, case.heads, case.q_len, 1).to(case.device, case.dtype)
    call.options["mask"] = bias.requires_grad_()
    with option_checks(base) as check:
        gradient = check(case, call)["grad_mask"]
    assert gradient.abs().max() > 0.01


@every_kernel
def test_gradient_through_lse(base):
    base = base.but(lse="used")
    with option_checks(base) as check:
        check(base)
        check(base.but(q_len=130, kv_len=333, causal=True))
        check(base.but(mask="learned"))
        if base.dtype != torch.float32:  # PyTorch's fused kernel has no such gradient to compare.
            check(base, dataclasses.replace(base.call(), grad_out=None), "with out unused")
        call = base.call()
        ones = call.grad_lse.new_ones(()).expand_as(call.grad_lse)
        check(base, dataclasses.replace(call, grad_lse=ones), "from a sum")


@every_kernel
def test_lse_has_the_precision_of_float32(base):
    call = base.but(window=(90, 5), sinks=torch.float32).call()
    call.options["sinks"] = call.options["sinks"].detach() + 0.003  # Lost in 16 bits.
    exact = Definition(call).results(torch.float64)["lse"]
    # A thirtieth of the step that float16 has at these values.
    assert largest(differences(call.run()["lse"], exact)) <= 2**-13
    assert_counted(base.device, 1, 1)


@every_kernel
@pytest.mark.parametrize("sinks", [None, torch.float32], ids=["alone", "sinks"])
def test_rows_that_see_no_key(base, sinks):
    base = base.but(q_len=333, kv_len=130, sinks=sinks, lse="used")
    cases = [base.but(causal=True, align="bottom_right"), base.but(window=(20, 20), mask="bool")]
    with option_checks(base) as check:
        for case in cases:
            call = case.call()
            if sinks is None:  # As when blocks of nothing but such rows are merged.
                call.grad_lse.masked_fill_(~Definition(call).sees[..., 0], math.nan)
            check(case, call)


@every_kernel
def test_masks(base):
    base = base.but(q_len=150, kv_len=270, window=(100, 30), align="bottom_right")
    cases = [
        base.but(mask="bool", mask_dims="bk"),
        base.but(mask="bias", softcap=3.0),
        base.but(mask="float32 bias", mask_dims="qk", sinks=torch.float32),
        base.but(mask="learned", mask_dims="hqk", sinks=torch.float32),
    ]
    check_all(base, cases)


@every_kernel
def test_dropout(base):
    base = base.but(dropout_p=0.2, lse="used")
    cases = [base.but(window=(70, 25)), base.but(softcap=3.0, sinks=torch.float32, causal=True)]
    check_all(base, cases)


@every_dtype
def test_odd_and_unequal_head_dims(base):
    dims = [(8, 8), (36, 36), (80, 80), (96, 64), (17, 100), (192, 128), (250, 250)]
    base = base.but(window=(70, 0), softcap=5.0, sinks=torch.float32, lse="used")
    cases = [
        base.but(head_dim=head_dim, value_dim=value_dim)
        for head_dim, value_dim in dims
        if head_dim <= 128 or base.dtype != torch.float32
    ]
    check_all(base, thinned(base, cases))


@either_device
def test_views_are_not_copied_and_out_follows_q(base):
    def order_of(tensor):
        return sorted(range(4), key=tensor.stride, reverse=True)

    base = base.but(window=(70, 0), softcap=5.0, sinks=torch.float32)
    with option_checks(base, copies=0) as check:
        for order in ORDERS if base.device == "cuda" else (HEADS_FIRST, TOKENS_FIRST):
            case = base.but(orders=(order,) * 4)
            assert order_of(check(case)["out"]) == [*order, 3]
        case = base.but(group=1)
        q, k, v = packed_qkv(2, 2, 200, base.head_dim, base.device)
        check(case, dataclasses.replace(case.call(), q=q, k=k, v=v), "from one projection")


def test_float64_on_the_cpu_is_the_definition():
    base = OptionCase("cpu", torch.float64, 8, window=(30, 4), sinks=torch.float64, lse="used")
    for case in (base.but(q_len=50, kv_len=70), base.but(q_len=MIXED, softcap=2.0)):
        call = case.call()
        results, exact = call.run(), Definition(call).results(torch.float64)
        torch.testing.assert_close(results.pop("grad_sinks"), exact["grad_sinks"].sum((0, 2, 3)))
        for name, result in results.items():
            torch.testing.assert_close(call.batched(result), exact[name], rtol=1e-10, atol=1e-10)
