"""Each option of `tilewave.attention` on dense tensors, against float64."""

import itertools
import math

import pytest
import torch

import bases
import tilewave
from accuracy import largest
from cases import ALIGNMENTS, MIXED, OptionCase, thinned
from checks import accuracy_checks, assert_counted, check_all, differing
from inputs import HEADS_FIRST, ORDERS, TOKENS_FIRST, packed_qkv
from reference import differences, exact_results, visibility, window_mask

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
    assert torch.equal(window_mask(*visible.shape, **options), visible)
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


WINDOWED = {"q_len": 150, "kv_len": 270, "window": (100, 30), "align": "bottom_right"}
CHANGES = {
    "none": [{"lse": None}, {"q_len": 130, "kv_len": 333}],
    "softcap": [
        {"softcap": 50.0},
        {"softcap": 30.0, "magnitude": 10, "causal": True},
        {"softcap": 1.0, "q_len": 130, "kv_len": 333},
        {"softcap": 5.0, "scale": -0.2},
    ],
    "masks": [
        WINDOWED | {"mask": "bool", "mask_dims": "bk"},
        WINDOWED | {"mask": "bias", "softcap": 3.0},
        WINDOWED | {"mask": "float32 bias", "mask_dims": "qk", "sinks": torch.float32},
        WINDOWED | {"mask": "learned", "mask_dims": "hqk", "sinks": torch.float32},
    ],
    "dropout": [
        {"dropout_p": 0.2, "lse": "used", "window": (70, 25)},
        {"dropout_p": 0.2, "lse": "used", "softcap": 3.0, "sinks": torch.float32, "causal": True},
    ],
}


@bases.every_kernel
@pytest.mark.parametrize("name", CHANGES)
def test_option(base, name):
    check_all(base.but(**changes) for changes in CHANGES[name])


@bases.every_kernel
@pytest.mark.parametrize("align", ALIGNMENTS)
def test_causal(base, align):
    check_all(base.but(q_len=q, kv_len=k, causal=True, align=align) for q, k in LENGTHS)


@bases.every_kernel
@pytest.mark.parametrize("align", ALIGNMENTS)
def test_window(base, align):
    windows = ((40, 0), (70, 25), (None, 9), (100, None), (0, 0))
    cases = [
        base.but(q_len=q, kv_len=k, window=window, align=align)
        for window, (q, k) in itertools.product(windows, LENGTHS)
    ]
    check_all(thinned(base, cases))


@bases.every_family
def test_causal_overrules_the_right_of_a_window(base):
    check_all([base.but(causal=True, window=window) for window in ((50, 50), (None, 3))])


@bases.every_family
def test_window_wider_than_any_index(base):
    base = base.but(align="bottom_right")
    sizes = zip((2**31 - 1, 2**31, 2**32 + 5), LENGTHS, strict=True)
    check_all(base.but(q_len=q, kv_len=k, window=(side, side)) for side, (q, k) in sizes)


@bases.either_device
def test_options_that_are_off_change_no_bit(base):
    base = base.but(deterministic=True)
    expected = base.call().run()
    for case in (base.but(softcap=0), base.but(window=(None, None)), base.but(align=ALIGNMENTS[1])):
        assert differing(case.call().run(), expected) == [], case


@bases.every_kernel
def test_sinks(base):
    cases = [
        base.but(sinks=torch.float32),
        base.but(sinks=base.dtype, causal=True, lse="used"),
        base.but(sinks=torch.float32, learns_sinks=False, lse=None),
    ]
    check_all(cases)


@bases.every_dtype
def test_sinks_of_any_dtype_and_stride(base):
    with accuracy_checks(copies=None) as check:
        for dtype in (torch.float16, torch.bfloat16, torch.float64):
            check(base.but(sinks=dtype))
        call = base.but(sinks=torch.float32).call()
        sinks = call.options["sinks"].detach()
        for view in (sinks.repeat_interleave(3)[1::3], sinks[:1].expand(base.heads)):
            check(call, sinks=view.requires_grad_())


@bases.every_dtype
def test_only_the_sinks_need_a_gradient(base):
    call = base.but(sinks=torch.float32, deterministic=True).call()
    out, _ = tilewave.attention(call.q, call.k, call.v, **call.options)
    (grad,) = torch.autograd.grad(out, call.options["sinks"], call.grad_out)
    assert torch.equal(grad, call.run()["grad_sinks"])
    assert_counted(base.device, 2, 2)


@bases.every_dtype
@pytest.mark.parametrize(
    "changes", [{"sinks": torch.float32}, {"lse": "used"}], ids=["sinks", "lse"]
)
def test_learned_bias_of_whole_rows_has_a_gradient(base, changes):
    """It moves a row's scores together, which only a sink or `lse` can tell."""
    call = base.but(**changes).call()
    bias = torch.randn(*call.scores[:3], 1).to(base.device, base.dtype)
    (results,) = check_all([call], mask=bias.requires_grad_())
    assert results["grad_mask"].abs().max() > 0.01


@bases.every_kernel
def test_gradient_through_lse(base):
    base = base.but(lse="used")
    with accuracy_checks(copies=None) as check:
        check(base)
        check(base.but(q_len=130, kv_len=333, causal=True))
        check(base.but(mask="learned"))
        if base.dtype != torch.float32:  # PyTorch's fused kernel has no such gradient to compare.
            check(base, "out unused", grad_out=None)
        call = base.call()
        check(call, "from a sum", grad_lse=call.grad_lse.new_ones(()).expand_as(call.grad_lse))


@bases.every_kernel
def test_lse_has_the_precision_of_float32(base):
    call = base.but(window=(90, 5), sinks=torch.float32).call()
    call.options["sinks"] = call.options["sinks"].detach() + 0.003  # Lost in 16 bits.
    exact = exact_results(call)["lse"]
    # A thirtieth of the step that float16 has at these values.
    assert largest(differences(call.run()["lse"], exact)) <= 2**-13
    assert_counted(base.device, 1, 1)


@bases.every_kernel
@pytest.mark.parametrize("sinks", [None, torch.float32], ids=["alone", "sinks"])
def test_rows_that_see_no_key(base, sinks):
    base = base.but(q_len=333, kv_len=130, sinks=sinks, lse="used")
    cases = [base.but(causal=True, align="bottom_right"), base.but(window=(20, 20), mask="bool")]
    with accuracy_checks(copies=None) as check:
        for case in cases:
            call = case.call()
            if sinks is None:  # As when blocks of nothing but such rows are merged.
                call.grad_lse.masked_fill_(~visibility(call)[0].any(dim=-1), math.nan)
            check(call)


@bases.every_dtype
def test_odd_and_unequal_head_dims(base):
    dims = [(8, 8), (36, 36), (80, 80), (96, 64), (17, 100)]
    dims += [] if base.dtype == torch.float32 else [(192, 128), (250, 250)]
    base = base.but(window=(70, 0), softcap=5.0, sinks=torch.float32, lse="used")
    check_all(base.but(head_dim=dim, value_dim=value) for dim, value in thinned(base, dims))


@bases.either_device
def test_views_are_not_copied_and_out_follows_q(base):
    def order_of(tensor):
        return sorted(range(4), key=tensor.stride, reverse=True)

    base = base.but(window=(70, 0), softcap=5.0, sinks=torch.float32)
    with accuracy_checks() as check:
        for order in ORDERS if base.device == "cuda" else (HEADS_FIRST, TOKENS_FIRST):
            case = base.but(orders=(order,) * 4)
            assert order_of(check(case)["out"]) == [*order, 3]
        q, k, v = packed_qkv(2, 2, 200, base.head_dim, base.device)
        check(base.but(group=1), "from one projection", q=q, k=k, v=v)


def test_float64_on_the_cpu_is_the_definition():
    base = OptionCase(device="cpu", dtype=torch.float64, head_dim=8)
    base = base.but(window=(30, 4), sinks=torch.float64, lse="used")
    for case in (base.but(q_len=50, kv_len=70), base.but(q_len=MIXED, softcap=2.0)):
        call = case.call()
        results, exact = call.run(), exact_results(call)
        torch.testing.assert_close(results.pop("grad_sinks"), exact["grad_sinks"].sum((0, 2, 3)))
        for name, result in results.items():
            torch.testing.assert_close(call.batched(result), exact[name], rtol=1e-10, atol=1e-10)
