"""Tensor subclasses, among them PyTorch's CausalBias."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave
from accuracy import assert_accurate
from calls import forward_and_backward, sdpa_call
from cases import Case
from checks import assert_served

# On the CPU, this reason shows that a call reached tilewave's operator.
REACHED = "device cpu"


class Tagged(torch.Tensor):
    pass


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


class Inheriting(Intercepting):
    pass


def cpu_inputs(q_len):
    return [torch.randn(2, 2, length, 8) for length in (q_len, 7, 7)]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Tagged, REACHED), (Intercepting, "tensor subclass"), (Inheriting, "tensor subclass")],
)
def test_subclass_goes_to_pytorch_only_if_it_overrides_operators(kind, reason):
    inputs = [t.as_subclass(kind) for t in cpu_inputs(4)]
    out = tilewave.scaled_dot_product_attention(*inputs)
    assert type(out) is kind
    assert torch.equal(out, pytorch_attention(*inputs))
    assert tilewave.stats()["reasons"] == {reason: 1}


@pytest.mark.parametrize(
    ("make_bias", "q_len", "reason"),
    [
        (causal_upper_left, 1, REACHED),
        (causal_upper_left, 4, REACHED),
        (causal_lower_right, 1, REACHED),
        (causal_lower_right, 7, REACHED),
        (causal_lower_right, 4, "bottom-right causal mask"),
    ],
)
def test_causal_bias(make_bias, q_len, reason):
    inputs, bias = cpu_inputs(q_len), make_bias(q_len, 7)
    out = tilewave.scaled_dot_product_attention(*inputs, bias)
    torch.testing.assert_close(out, pytorch_attention(*inputs, bias._materialize()))
    assert tilewave.stats()["reasons"] == {reason: 1}


def test_causal_bias_with_is_causal_is_refused(attention):
    with pytest.raises(ValueError, match="CausalBias"):
        attention(*cpu_inputs(4), causal_upper_left(4, 7), is_causal=True)


@pytest.mark.gpu
def test_subclass_that_overrides_nothing_is_served(attention):
    tensors = Case().tensors()
    out = attention(*(t.as_subclass(Tagged) for t in tensors[:3]))
    assert type(out) is Tagged
    assert_accurate([out.as_subclass(torch.Tensor)], sdpa_call(*tensors))
    assert_served(forward=1, backward=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make_bias", "q_len"),
    [(causal_upper_left, 50), *((causal_lower_right, q_len) for q_len in (200, 1, 4, 130))],
)
def test_causal_bias_is_served(attention, make_bias, q_len):
    tensors, bias = Case(batch=32, q_len=q_len).tensors(), make_bias(q_len, 200)
    results = forward_and_backward(lambda *qkv: attention(*qkv, bias), *tensors)
    assert_accurate(results, sdpa_call(*tensors, attn_mask=bias._materialize("cuda")))
    assert_served(forward=1, backward=1, copies=None)


@pytest.mark.gpu
def test_lower_right_bias_in_float32_is_served_only_by_the_direct_function(monkeypatch):
    tensors, bias = Case(q_len=130, dtype=torch.float32).tensors(), causal_lower_right(130, 200)
    direct = tilewave.scaled_dot_product_attention
    results = forward_and_backward(lambda *qkv: direct(*qkv, bias), *tensors)
    assert_accurate(results, sdpa_call(*tensors, attn_mask=bias._materialize("cuda")))
    assert_served(forward=1, backward=1)

    monkeypatch.setenv("TILEWAVE_STRICT", "0")
    expected = pytorch_attention(*tensors[:3], bias)
    with tilewave.enable():
        assert torch.equal(pytorch_attention(*tensors[:3], bias), expected)
    assert tilewave.stats()["reasons"] == {"bottom-right causal mask": 1}


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [(torch.bfloat16, 576), (torch.float32, 192), (torch.float64, 64)],
    ids=str,
)
def test_lower_right_bias_that_the_kernels_cannot_take_is_pytorchs(dtype, head_dim):
    inputs = [torch.randn(2, 2, n, head_dim, dtype=dtype, device="cuda") for n in (32, 64, 64)]
    bias = causal_lower_right(32, 64)
    out = tilewave.scaled_dot_product_attention(*inputs, bias)
    assert tilewave.stats()["reasons"] == {"bottom-right causal mask": 1}
    assert torch.equal(out, pytorch_attention(*inputs, bias))


@pytest.mark.gpu
def test_lower_right_bias_is_served_in_the_dtype_of_autocast():
    inputs = [torch.randn(2, 2, n, 192, device="cuda") for n in (32, 64, 64)]
    with torch.autocast("cuda", torch.bfloat16):
        out = tilewave.scaled_dot_product_attention(*inputs, causal_lower_right(32, 64))
    assert_served(forward=1, backward=0, copies=None)
    cast = [t.bfloat16() for t in inputs]
    assert torch.equal(out, tilewave.attention(*cast, causal=True, align="bottom_right"))


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dim", [8, 520])
def test_the_operator_takes_a_lower_right_mask_in_one_graph_and_under_vmap(device, dim):
    def attend(q, k):
        operator = torch.ops.tilewave.scaled_dot_product_attention
        return operator(q, k, k, None, 0.0, True, None, False, lower_right=True)

    q, k = (torch.randn(2, 2, length, dim, device=device) for length in (4, 7))
    expected = pytorch_attention(q, k, k, causal_lower_right(4, 7)._materialize(device))
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for out in (compiled(q, k), torch.func.vmap(attend)(q[None], k[None])[0]):
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
