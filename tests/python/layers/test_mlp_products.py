"""The products of a large MLP, which do the activation's work and a sum in their epilogues."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tilewave
from differentiating import check, leaves_of
from fusing import relative_error
from layer_forms import MLPS, Columns, Layer, rows
from tilewave._library import ops

pytestmark = [pytest.mark.kernels, pytest.mark.gpu]

CURVES = [F.silu, F.gelu, partial(F.gelu, approximate="tanh"), lambda x: x * (1.702 * x).sigmoid()]
# m, n and k: less than a tile, ragged, an idle half of a pair, split along k, and several waves.
SIZES = [(1, 8, 8), (77, 136, 72), (300, 264, 520), (512, 512, 8192), (4200, 2312, 1096)]
FORMS = ["plain", "gated", "gate first", "up first"]


def matrix(height, width, dtype, *, by_columns=False, scale=1.0):
    shape = (width, height) if by_columns else (height, width)
    values = (torch.randn(shape, device="cuda") * scale).to(dtype)
    return values.T if by_columns else values


def gate_half_of(form):
    return {"gate first": 0, "up first": 1}.get(form)


def activate(form, kind, gate, up):
    if (half := gate_half_of(form)) is not None:
        gate, up = gate.chunk(2, -1)[half], gate.chunk(2, -1)[1 - half]
    return CURVES[kind](gate) * (1 if up is None else up)


def assert_rounded(actual, exact, roundings=1):
    """Each element, which a norm would not show for one wrong chunk."""
    __tracebackhide__ = True
    tolerance = roundings * torch.finfo(actual.dtype).eps
    floor = tolerance * exact.square().mean().sqrt().item() / 4
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=floor)


def variants():
    for index in range(8):
        yield index % 4, (torch.bfloat16, torch.float16)[index // 4], index % 3 == 0, index % 2 == 0


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_the_activated_product(form, m, n, k):
    width = n if gate_half_of(form) is None else 2 * n
    for kind, dtype, has_bias, by_columns in variants():
        x, count = matrix(m, k, dtype), 2 if form == "gated" else 1
        weights = [
            matrix(k, width, dtype, by_columns=by_columns, scale=k**-0.5) for _ in range(count)
        ]
        biases = [matrix(1, width, dtype)[0] if has_bias else None for _ in range(count)]
        arguments = x, *[*weights, None][:2], *[*biases, None][:2], gate_half_of(form), kind
        gate, up, hidden = ops._activated_gemm(*arguments)
        for inner, weight, bias in zip((gate, up), weights, biases, strict=False):
            assert_rounded(inner, x.double() @ weight.double() + (0 if bias is None else bias))
        assert_rounded(hidden, activate(form, kind, gate.double(), up), roundings=2)
        assert torch.equal(hidden, ops._activated_gemm(*arguments)[2])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_the_activated_gradient(form, m, n, k):
    width = n if gate_half_of(form) is None else 2 * n
    for kind, dtype, wants_hidden, by_columns in variants():
        grad, weight = (
            matrix(m, k, dtype),
            matrix(k, n, dtype, by_columns=by_columns, scale=k**-0.5),
        )
        inner = [matrix(m, width, dtype), matrix(m, n, dtype) if form == "gated" else None]
        *grads, hidden = ops._activated_gemm_backward(
            grad, weight, *inner, gate_half_of(form), kind, wants_hidden
        )
        leaves = [each.double().requires_grad_() for each in inner if each is not None]
        exact = activate(form, kind, *[*leaves, None][:2])
        exact_grads = torch.autograd.grad(exact, leaves, grad.double() @ weight.double())
        for ours, theirs in zip(grads, exact_grads, strict=False):
            assert_rounded(ours, theirs, roundings=2)
        assert (hidden is not None) == wants_hidden
        if wants_hidden:
            assert_rounded(hidden, exact.detach(), roundings=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [*SIZES, (8192, 1120, 64), (8192, 768, 200)])
def test_the_sum_of_products(dtype, m, n, k):
    terms = [(matrix(m, own, dtype), matrix(own, n, dtype, scale=own**-0.5)) for own in (k, k + 24)]
    exact = sum(a.double() @ b.double() for a, b in terms)
    assert_rounded(ops._sum_of_gemms(*terms[0], *terms[1], dtype), exact)
    assert relative_error(ops._sum_of_gemms(*terms[0], *terms[1], torch.float32), exact) < 1e-4


def test_a_value_that_is_not_finite_stays_in_its_row():
    x, gate, up = matrix(300, 64, torch.bfloat16), *(matrix(64, 264, torch.bfloat16) for _ in "gu")
    x[130, 5] = torch.nan
    for each in ops._activated_gemm(x, gate, up, None, None, None, 0):
        assert torch.equal(each.isnan(), x.isnan().any(1, keepdim=True).expand_as(each))


def test_matrices_that_do_not_fit_are_refused():
    x, weight = matrix(16, 16, torch.bfloat16), matrix(16, 16, torch.bfloat16)
    with pytest.raises(ValueError, match="both be stored by rows or both by columns"):
        ops._activated_gemm(x, weight, weight.T, None, None, None, 0)
    with pytest.raises(ValueError, match="but must be stored by rows"):
        ops._activated_gemm_backward(x.T, weight, x, None, None, 0, False)
    with pytest.raises(ValueError, match="must have one dtype"):
        ops._sum_of_gemms(x, weight, x.half(), weight.half(), torch.float32)


WIDTH = 512


def large_mlp(form, projection, dtype):
    layer = Layer(MLPS[form], WIDTH, projections=True)
    for name in "a", "b", "c", "half_c":
        stock = getattr(layer, name)
        setattr(layer, name, projection(stock.in_features, stock.out_features))
    layer, x = layer.to("cuda", dtype), rows("cuda", 2, 4100, WIDTH, dtype=dtype)
    layer(x).sum().backward()
    for each in layer.parameters():
        each.requires_grad_(each.grad is not None).grad = None
    return layer, x


def products_of(layer, x, scope):
    with tilewave.FlopMeter() as meter:
        with scope():
            out = layer(x)
        out.square().sum().backward()
    return {name: each["useful"] for name, each in meter.to_dict()["region"]["by_op"].items()}


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("projection", [torch.nn.Linear, Columns])
@pytest.mark.parametrize("form", ["llama", "gemma", "joined", "plain"])
def test_a_large_mlp_uses_them_and_the_meter_counts_them(form, projection, is_autocast):
    layer, x = large_mlp(form, projection, torch.float32 if is_autocast else torch.bfloat16)
    scope = partial(torch.autocast, "cuda", torch.bfloat16) if is_autocast else nullcontext
    assert check(layer, x, scope) == 1
    stock = products_of(layer, x, scope)
    with tilewave.fuse(layer):
        fused = products_of(layer, x, scope)
    assert sum(fused.values()) == sum(stock.values())
    assert {"tilewave::_activated_gemm", "tilewave::_activated_gemm_backward"} <= set(fused)
    is_summed = form in ("llama", "gemma") and projection is torch.nn.Linear
    assert ("tilewave::_sum_of_gemms" in fused) == is_summed


def test_any_operand_of_a_large_mlp_may_be_frozen():
    layer, x = large_mlp("llama", torch.nn.Linear, torch.bfloat16)
    leaves = leaves_of(layer, x)
    for wanted in leaves:
        for each in leaves:
            each.requires_grad_(each is wanted)
        assert check(layer, x, nullcontext) == 1


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_large_mlp_under_a_checkpoint(is_frozen):
    layer, x = large_mlp("llama", torch.nn.Linear, torch.bfloat16)
    if is_frozen:
        layer.requires_grad_(False)
    assert check(layer, x, nullcontext, call=partial(checkpoint, use_reentrant=False)) == 1


def test_a_gradient_that_is_one_value_expanded_is_right():
    layer, x = large_mlp("llama", torch.nn.Linear, torch.bfloat16)
    assert check(layer, x, nullcontext, lambda out, leaves: torch.autograd.grad(out.sum(), leaves))


def test_a_large_mlp_replays_in_a_cuda_graph():
    layer, x = large_mlp("llama", torch.nn.Linear, torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def both_passes():
        out = layer(x)
        return out.detach(), *torch.autograd.grad(out, leaves_of(layer, x), out.detach())

    with tilewave.fuse(layer):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            both_passes()
        with torch.cuda.graph(graph, stream=stream):
            replayed = both_passes()
        x.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, both_passes()))
