"""Calls that the kernels do not take: PyTorch's result, a counted reason, and strict mode."""

import math
import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.flop_counter import FlopCounterMode

import tilewave
from accuracy import assert_accurate
from calls import forward_and_backward, sdpa_call
from cases import MIXED, Case, OptionCase
from checks import NO_PRODUCTS, assert_served
from reference import exact_results, plain_sdpa

SHAPE = (2, 4, 48, 64)

# For each reason: what sets the call apart from one that is served.
UNSERVED = {
    "dtype float64": {"dtype": torch.float64},
    "head_dim 513": {"shapes": [(2, 4, 48, 513)] * 3},
    "head_dim 576": {"shapes": [SHAPE, SHAPE, (2, 4, 48, 576)]},
    "head_dim 136 in float32": {"shapes": [(2, 4, 48, 136)] * 3, "dtype": torch.float32},
}


def make_call(device, shapes=(SHAPE,) * 3, dtype=torch.bfloat16, **options):
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes], options


def assert_same_as_pytorch(attention, inputs, options):
    torch.manual_seed(1)
    out = attention(*inputs, **options)
    torch.manual_seed(1)
    with tilewave.disable():
        assert torch.equal(out, pytorch_attention(*inputs, **options))


@pytest.mark.parametrize("reason", UNSERVED)
def test_cpu_tensors_are_handed_back_even_in_strict_mode(attention, reason):
    assert_same_as_pytorch(attention, *make_call("cpu", **UNSERVED[reason]))
    assert tilewave.stats()["reasons"] == {"device cpu": 1}


@pytest.mark.parametrize(
    ("reason", "call"), [*UNSERVED.items(), ("scale not finite", {"scale": math.inf})]
)
@pytest.mark.kernels
def test_strict_mode_names_the_reason_while_tracing(reason, call):
    with FakeTensorMode():
        inputs, options = make_call("cuda", **call)
        with pytest.raises(RuntimeError, match=f"TILEWAVE_STRICT.*Reason: {re.escape(reason)}"):
            tilewave.scaled_dot_product_attention(*inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_jagged_tensor_on_the_efficient_op_raises_if_strict_and_is_counted_once_if_not(
    attention, dtype, monkeypatch
):
    sequences = [torch.randn(length, 2, 64, dtype=dtype, device="cuda") for length in (30, 50)]
    q = torch.nested.nested_tensor(sequences, layout=torch.jagged).transpose(1, 2)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        with pytest.raises(RuntimeError, match="Reason: nested tensor"):
            attention(q, q, q)
        monkeypatch.setenv("TILEWAVE_STRICT", "0")
        out = attention(q, q, q)
        with tilewave.disable():
            torch.testing.assert_close(out.unbind(), pytorch_attention(q, q, q).unbind())
    assert tilewave.stats()["reasons"] == {"nested tensor": 1}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensor_is_counted_once(layout):
    sequences = [torch.randn(length, 2, 8) for length in (3, 5)]
    q = torch.nested.nested_tensor(sequences, layout=layout).transpose(1, 2)
    if layout == torch.strided:
        q = q.contiguous()
    out = tilewave.scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(out.unbind(), pytorch_attention(q, q, q).unbind())
    reason = "nested tensor" if layout == torch.jagged else "device cpu"
    assert tilewave.stats()["reasons"] == {reason: 1}


def test_autocast_on_the_cpu_is_pytorchs(attention):
    (q, k, v), _ = make_call("cpu", dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_as_pytorch(attention, (q, k, v.bfloat16()), {})


def test_torch_func_transforms_still_work(attention):
    def per_sample_gradients(function):
        return torch.vmap(torch.func.grad(lambda q: function(q, q, q).sum()))(queries)

    queries = torch.randn(3, 2, 5, 8)
    ours = per_sample_gradients(attention)
    with tilewave.disable():
        torch.testing.assert_close(ours, per_sample_gradients(pytorch_attention))


@pytest.mark.gpu
@pytest.mark.parametrize("reason", UNSERVED)
def test_cuda_call_raises_if_strict_and_is_counted_once_if_not(attention, reason, monkeypatch):
    inputs, options = make_call("cuda", **UNSERVED[reason])
    with pytest.raises(RuntimeError, match=f"TILEWAVE_STRICT.*Reason: {re.escape(reason)}"):
        attention(*inputs, **options)
    monkeypatch.setenv("TILEWAVE_STRICT", "0")
    assert_same_as_pytorch(attention, inputs, options)
    assert tilewave.stats() == {
        "served": {"forward": 0, "backward": 0},
        "handed_back": {"forward": 1, "backward": 0},
        "reasons": {reason: 1},
        "copies": 0,
        **NO_PRODUCTS,
    }


UNSERVED_CASES = {
    "dtype float64": {"dtype": torch.float64},
    "head_dim 520": {"head_dim": 520},
    "head_dim 136 in float32": {"head_dim": 136, "dtype": torch.float32},
}


@pytest.mark.gpu
@pytest.mark.parametrize("reason", UNSERVED_CASES)
@pytest.mark.parametrize("q_len", [200, MIXED], ids=["dense", "packed"])
def test_call_with_options_raises_if_strict_and_is_counted_once_if_not(reason, q_len, monkeypatch):
    options = {"window": (30, 4), "softcap": 5.0, "sinks": torch.float32, "lse": "used"}
    call = OptionCase(q_len=q_len, **options, **UNSERVED_CASES[reason]).call()
    with pytest.raises(RuntimeError, match=f"TILEWAVE_STRICT.*Reason: {re.escape(reason)}"):
        call.run()
    monkeypatch.setenv("TILEWAVE_STRICT", "0")
    results = call.run()
    assert tilewave.stats()["reasons"] == {reason: 1}
    assert tilewave.stats()["served"] == {"forward": 0, "backward": 0}
    if call.q.dtype == torch.float64:
        exact = exact_results(call)
        for name in ("out", "lse", "grad_q", "grad_k", "grad_v"):
            torch.testing.assert_close(call.batched(results[name]), exact[name])
    else:
        assert_accurate(results, call)


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
def test_fused_backward_of_a_handed_back_call_is_counted_too():
    inputs, _ = make_call("cuda", **UNSERVED["head_dim 136 in float32"])
    expected = forward_and_backward(pytorch_attention, *inputs, inputs[0])
    with tilewave.enable():
        results = forward_and_backward(pytorch_attention, *inputs, inputs[0])
    torch.testing.assert_close(results, expected)
    assert tilewave.stats()["handed_back"] == {"forward": 1, "backward": 1}


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("dropout in a trace", {"dropout_p": 0.25}),
        ("unfused in a trace", {"shapes": [SHAPE[1:]] * 3}),
        ("dtype float64", {"dtype": torch.float64}),
    ],
)
def test_what_enable_leaves_to_pytorch_under_a_dispatch_mode(reason, call):
    with tilewave.enable(), FlopCounterMode(display=False):
        assert_same_as_pytorch(pytorch_attention, *make_call("cuda", **call))
    assert tilewave.stats()["reasons"] == {reason: 1}


@pytest.mark.gpu
def test_empty_call_under_a_dispatch_mode_is_no_hand_back():
    inputs, _ = make_call("cuda", shapes=[(0, 48, 64)] * 3)
    with tilewave.enable(), FlopCounterMode(display=False):
        assert pytorch_attention(*inputs).shape == (0, 48, 64)
    assert tilewave.stats()["reasons"] == {}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION])
def test_pin_that_leaves_no_kernel_is_lifted_for_a_traced_call_alone(backend):
    inputs, _ = make_call("cuda", dtype=torch.float32)
    with tilewave.enable(), sdpa_kernel(backend), FlopCounterMode(display=False):
        pytorch_attention(*inputs)
        assert not torch.backends.cuda.mem_efficient_sdp_enabled()
        assert not torch.backends.cuda.math_sdp_enabled()
    assert_served(forward=1, backward=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "served"), [(SDPBackend.MATH, 0), (SDPBackend.FLASH_ATTENTION, 1)], ids=str
)
def test_only_a_pin_to_math_keeps_a_call_from_us(backend, served):
    with tilewave.enable(), sdpa_kernel(backend):
        pytorch_attention(*Case().tensors()[:3])
    assert_served(forward=served, backward=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
def test_create_graph_gives_second_derivatives(attention):
    def penalty_gradient(function, q, k, v, grad_out):
        q = q.detach().requires_grad_()
        (grad_q,) = torch.autograd.grad(function(q, k, v), q, grad_out, create_graph=True)
        return torch.autograd.grad(grad_q.square().sum(), q)[0]

    tensors = Case().tensors()
    exact = penalty_gradient(plain_sdpa, *(t.double() for t in tensors))
    assert (penalty_gradient(attention, *tensors) - exact).norm() < 0.02 * exact.norm()
    assert tilewave.stats()["reasons"] == {"second derivative": 1}


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
def test_forward_mode_gradient_is_never_dropped():
    q, k, v, tangent = Case().tensors()
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        dual = forward_ad.make_dual(q, tangent)
        out = forward_ad.unpack_dual(tilewave.scaled_dot_product_attention(dual, k, v))
    assert out.tangent is not None
    assert_accurate([out.primal], sdpa_call(q, k, v, tangent))
    assert tilewave.stats()["reasons"] == {"forward-mode gradient": 1}
