"""The calls of `tilewave.attention` that the kernels don't take: right, fused, in little memory."""

import math
import random
import re
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.profiler import ProfilerActivity, profile

import tilewave
from accuracy import assert_accurate
from cases import OptionCase
from checks import differing
from memory import peak_bytes
from random_cases import random_dense_case, random_packed_case
from waits import no_waits

pytestmark = pytest.mark.usefixtures("lenient", "fresh_compiler")

either_device = pytest.mark.parametrize(
    "base",
    [
        pytest.param(OptionCase(device="cpu", head_dim=16, lse=None), id="cpu"),
        pytest.param(OptionCase(head_dim=528, lse=None), id="cuda", marks=pytest.mark.gpu),
    ],
)

FUSED = {
    "plain": {},
    "causal": {"causal": True},
    "a window": {"window": (40, 3)},
    "bottom right": {"causal": True, "align": "bottom_right", "kv_len": 300},
    "a boolean mask": {"mask": "bool", "mask_dims": "bqk"},
    "a mask and causal": {"mask": "bool", "causal": True},
    "a bias": {"mask": "bias", "mask_dims": "hqk"},
    "a bias and causal": {"mask": "bias", "causal": True},
    "a float32 bias": {"mask": "float32 bias"},
    "narrow values": {"value_dim": 9},
    "a negative scale": {"scale": -0.1, "causal": True},
    "a scale of 0": {"scale": 0.0, "causal": True},
    "packed": {"q_len": (70, 0, 129), "causal": True, "outside": (3, 4)},
}


def compiled(**options):
    return torch.compile(tilewave.attention, backend="aot_eager", fullgraph=True, **options)


def operators_of(run):
    """Those that had work to do. Padding and empty sequences have no keys."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        results = run()
    return results, {e.name for e in profiler.events() if e.input_shapes and all(e.input_shapes[0])}


@either_device
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_fused_kernel_computes_it(base, name, is_compiled):
    call = base.but(**FUSED[name]).call()
    function = compiled() if is_compiled else tilewave.attention
    call.run(function)
    results, operators = operators_of(partial(call.run, function))
    assert_accurate(results, call)
    assert any(re.fullmatch("aten::.*_attention_.*backward", name) for name in operators)
    assert "aten::_safe_softmax" not in operators


@either_device
@pytest.mark.parametrize("make_case", [random_dense_case, random_packed_case])
def test_random_options(base, make_case):
    rng = random.Random(1)
    for _ in range(8 if base.device == "cpu" else 40):
        case = make_case(rng, base).but(head_dim=base.head_dim, dropout_p=0.0)
        if rng.random() < 0.6:
            case = case.but(softcap=None, sinks=None, lse=None, magnitude=1.0)
        call = case.call()
        assert_accurate(call.run(), call)


@either_device
@pytest.mark.parametrize(
    "options",
    [
        {"window": (300, 20), "mask": "bool", "mask_dims": "k"},
        {
            "causal": True,
            "align": "bottom_right",
            "kv_len": 900,
            "mask": "learned",
            "mask_dims": "qk",
        },
        {"causal": True, "softcap": 5.0, "sinks": torch.float32, "lse": "used"},
    ],
    ids=["fused", "learned", "unfused"],
)
def test_several_blocks_of_queries(base, options):
    length = 1300 if base.device == "cpu" else 3500
    call = base.but(batch=1, kv_heads=1, q_len=length, **options).call()
    assert_accurate(call.run(), call)


@either_device
@pytest.mark.parametrize("hidden", [-1e30, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("lse", [None, "used"])
def test_a_row_of_the_lowest_number_has_the_mean_of_the_values(base, hidden, lse):
    call = base.but(mask="-inf", mask_dims="bqk", lse=lse).call()
    call.options["mask"][:, :, :60] = hidden
    results = call.run()
    results.pop("lse", None)
    assert_accurate(results, call)


@either_device
@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_gradient_through_the_lse_of_a_huge_row(base, hidden):
    q, k = torch.zeros(2, 1, 1, 2, base.head_dim, device=base.device)
    mask = torch.full((1, 2), hidden, device=base.device, requires_grad=True)
    tilewave.attention(q[:, :, :1], k, k, mask=mask, return_lse=True)[1].backward()
    assert mask.grad.sum().item() == pytest.approx(1)


def through_func_grad(q, k, v, **options):
    loss = torch.func.grad(lambda q: tilewave.attention(q, k, v, **options).float().sum())
    return loss(q.detach()).detach() + q + k.sum() + v.sum()


@either_device
@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({"causal": True}, "eager"),
        ({"causal": True, "softcap": 5.0, "dropout_p": 0.1}, "eager"),
        ({"window": (10**6, 5)}, "compiled"),
        ({"causal": True, "packs": True}, "compiled"),
        ({"softcap": 5.0, "packs": True}, "compiled"),
        ({"softcap": 5.0, "causal": True}, "torch.func"),
    ],
    ids=str,
)
def test_memory_grows_linearly(base, options, how):
    options = dict(options)
    packs = options.pop("packs", False)
    function = {
        "eager": tilewave.attention,
        "compiled": compiled(),
        "torch.func": through_func_grad,
    }

    def peak(length):
        case = base.but(batch=1, kv_heads=1, group=1, q_len=(length - 9, 9) if packs else length)
        run = partial(case.but(**options).call().run, function[how])
        run()
        return peak_bytes(run, base.device)

    length = 1500 if base.device == "cpu" else 6000
    assert peak(2 * length) < 2.5 * peak(length)


@pytest.mark.gpu
def test_memory_is_pytorchs():
    """For such a head dim, `transformers` repeats the keys and values."""

    def stock(q, k, v, causal):
        return pytorch_attention(q, *(t.repeat_interleave(4, 1) for t in (k, v)), is_causal=causal)

    case = OptionCase(head_dim=576, batch=1, group=4, q_len=4096, causal=True, lse=None, gaps=False)
    run = case.call().run
    assert peak_bytes(run) <= peak_bytes(partial(run, stock))


@either_device
@pytest.mark.parametrize("spoilt", ["q", "k", "v", "grad_out"])
@pytest.mark.parametrize("options", [{}, {"sinks": torch.float32, "lse": "used"}], ids=str)
def test_nan_stays_in_its_sequence_in_a_trace(base, spoilt, options):
    call = base.but(q_len=(50, 30, 40), outside=(2, 5), deterministic=not options, **options).call()
    function = compiled()
    clean = call.run(function)
    assert_accurate(clean, call)
    getattr(call, spoilt)[60] = math.nan
    results = call.run(function)
    others = [*range(52), *range(82, 127)]
    names = ("out", "grad_q", "grad_k", "grad_v")
    assert (
        differing(*({name: each[name][others] for name in names} for each in (clean, results)))
        == []
    )
    assert results["grad_q"][60].isnan().all()


def with_unread_lengths(q, starts, **options):
    """With forward-mode gradients under vmap, not even lengths on the CPU can be read."""

    def attend(starts):
        call = partial(tilewave.attention, k=q, v=q, cu_seqlens_q=starts, **options)
        return torch.func.jvp(call, (q,), (q,))[0]

    return torch.vmap(attend)(starts)


@pytest.mark.parametrize("options", [{}, {"window": (3, 1), "sinks": torch.ones(2)}], ids=str)
def test_lengths_that_cannot_be_read(options):
    q, starts = torch.randn(30, 2, 8), torch.tensor([[2, 9, 9, 25], [0, 12, 5, 30]])
    q[0] = q[4] = math.nan
    good, malformed = with_unread_lengths(q, starts, **options)
    expected = tilewave.attention(q, q, q, cu_seqlens_q=starts[0], **options)
    torch.testing.assert_close((good[:2], good[9:]), (expected[:2], expected[9:]))
    assert good[4].isnan().all()
    assert malformed.isnan().all()


@either_device
def test_malformed_lengths_are_noticed_in_a_trace(base):
    call = base.but(q_len=(50, 30, 40)).call()
    call.options["cu_seqlens_q"][1] = 90
    if base.device == "cpu":
        with pytest.raises(ValueError, match=r"cu_seqlens_q\[2\] is 80"):
            call.run(compiled())
    else:
        assert call.run(compiled())["out"].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 5.0, "dropout_p": 0.1}], ids=str)
def test_compiled_call_does_not_wait_for_packed_lengths(options):
    run = partial(
        OptionCase(head_dim=528, q_len=(50, 30), lse=None, **options).call().run, compiled()
    )
    run()
    with no_waits("cuda"):
        out = run()["out"]
    assert out.isfinite().all()


@either_device
@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION])
def test_a_pinned_backend_stops_no_call(base, backend):
    call = base.but(causal=True).call()
    with sdpa_kernel(backend):
        results = call.run()
    assert_accurate(results, call)


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (2, 1)}, {"softcap": 2.0}], ids=str
)
def test_derivatives_of_every_order(options):
    def attend(q, k, v):
        return tilewave.attention(q, k[:, :1], v[:, :1], **options)

    inputs = [torch.randn(1, 2, 5, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(attend, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)

    def loss(q):
        return attend(q, *inputs[1:]).sin().sum()

    expected = torch.autograd.functional.hessian(loss, inputs[0])
    torch.testing.assert_close(torch.func.hessian(loss)(inputs[0]), expected)
    torch.testing.assert_close(torch.func.jacrev(torch.func.grad(loss))(inputs[0]), expected)
    (outer,) = torch.autograd.grad(torch.func.grad(loss)(inputs[0]).sum(), inputs[0])
    torch.testing.assert_close(outer, expected.sum((0, 1, 2, 3)))


@pytest.mark.gpu
def test_second_derivative_of_a_fused_call():
    def penalty_gradient(q):
        out = tilewave.attention(q.requires_grad_(), q, q, causal=True)
        (grad,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), q)[0]

    q = torch.randn(1, 2, 70, 192, device="cuda") / 4
    exact = penalty_gradient(q.double())
    assert (penalty_gradient(q) - exact).norm() < 1e-4 * exact.norm()


def test_dropout_keeps_its_share_and_no_two_rows_alike():
    q = torch.zeros(2, 2, 256, 256)
    kept = tilewave.attention(q, q, torch.eye(256).expand_as(q), dropout_p=0.25) != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.004)
    for rows in (kept.flatten(0, 2), kept.transpose(2, 3).flatten(0, 2)):
        assert (torch.corrcoef(rows.float()) - torch.eye(1024)).abs().max() < 0.4
