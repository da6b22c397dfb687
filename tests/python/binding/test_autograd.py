"""The derivatives of tilewave::attention, with the definition registered as its CPU kernel."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import tilewave

SCALE = -0.3


def weights_of(q, k, mask, causal, scale):
    scores = scale * q @ k.mT
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
    return scores.softmax(dim=-1)


def dropout_factors(weights, dropout_p, state):
    if state is None:
        return 1
    draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(state[0])))
    return (draws >= dropout_p).to(weights.dtype) / (1 - dropout_p)


def forward(q, k, v, mask, dropout_p, causal, scale):
    state = torch.randint(1000, (2,)) if dropout_p else None
    weights = weights_of(q, k, mask, causal, scale)
    out = (weights * dropout_factors(weights, dropout_p, state)) @ v
    return out, q.new_zeros(q.shape[:3]), state


def backward(grad_out, _grad_lse, out, _lse, state, mask_needs_grad, *inputs):
    q, k, v, mask, dropout_p, causal, scale = inputs
    weights = weights_of(q, k, mask, causal, scale)
    factors = dropout_factors(weights, dropout_p, state)
    grad_scores = weights * (factors * (grad_out @ v.mT) - (grad_out * out).sum(-1, keepdim=True))
    return (
        scale * grad_scores @ k,
        scale * grad_scores.mT @ q,
        (weights * factors).mT @ grad_out,
        grad_scores.sum_to_size(mask.shape) if mask_needs_grad else q.new_empty(0),
        q.new_empty(0),
    )


@pytest.fixture(autouse=True)
def _cpu_kernels():
    with torch.library._scoped_library("tilewave", "IMPL") as library:
        library.impl("attention", forward, "CPU")
        library.impl("attention_backward", backward, "CPU")
        yield


def attend(q, k, v, mask=None, dropout_p=0.0):
    torch.manual_seed(1)
    return torch.ops.tilewave.attention(q, k, v, mask, dropout_p, True, SCALE)[0]


def make_inputs(needs_grad="qkv"):
    return [
        torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=name in needs_grad)
        for name in "qkv"
    ]


def make_mask(kind):
    if kind == "bool":
        return torch.tensor([True, False, True]).view(1, 1, 1, 3)
    return kind and torch.randn(1, 1, 3, 3, dtype=torch.float64, requires_grad=kind == "learned")


@pytest.mark.parametrize("dropout_p", [0.0, 0.4])
@pytest.mark.parametrize(
    ("needs_grad", "mask"),
    [("qkv", None), ("qv", "bool"), ("qkv", "additive"), ("qkv", "learned"), ("", "learned")],
)
def test_first_and_second_derivatives(needs_grad, mask, dropout_p):
    inputs = (*make_inputs(needs_grad), make_mask(mask), dropout_p)
    assert torch.autograd.gradcheck(attend, inputs)
    assert tilewave.stats()["reasons"] == {}
    assert torch.autograd.gradgradcheck(attend, inputs)
    assert set(tilewave.stats()["reasons"]) == {"second derivative"}


@pytest.mark.parametrize("mask", [None, "learned"])
def test_batched_gradients(mask):
    inputs = (*make_inputs(), make_mask(mask))
    assert torch.autograd.gradcheck(attend, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(attend, inputs, check_batched_grad=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("batching", ["vmap", "is_grads_batched"])
def test_batched_gradients_can_be_differentiated(batching):
    q, k, v = make_inputs()
    out, grad_outs = attend(q, k, v), torch.randn(5, *q.shape, dtype=q.dtype)

    def grad_q(grad_out, **options):
        return torch.autograd.grad(out, q, grad_out, create_graph=True, **options)[0]

    def with_penalty_gradients(grads):
        return grads, *torch.autograd.grad(grads.square().sum(), (q, k, v), retain_graph=True)

    if batching == "vmap":
        batched = torch.vmap(grad_q)(grad_outs)
    else:
        batched = grad_q(grad_outs, is_grads_batched=True)
    looped = torch.stack([grad_q(grad_out) for grad_out in grad_outs])
    torch.testing.assert_close(with_penalty_gradients(batched), with_penalty_gradients(looped))


@pytest.mark.parametrize(("mask", "dropout_p"), [(None, 0.0), ("learned", 0.4)])
def test_compiled_autograd_makes_one_graph(mask, dropout_p):
    inputs = [t for t in (*make_inputs(), make_mask(mask)) if t is not None]
    expected = torch.autograd.grad(attend(*inputs, dropout_p=dropout_p).sum(), inputs)
    loss = attend(*inputs, dropout_p=dropout_p).sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close([t.grad for t in inputs], expected)


def test_create_graph_alone_hands_nothing_back():
    x, grad_out, _ = make_inputs()
    expected = torch.autograd.grad(attend(x, x, x), x, grad_out)
    actual = torch.autograd.grad(attend(x, x, x), x, grad_out, create_graph=True)
    torch.testing.assert_close(actual, expected)
    assert tilewave.stats()["reasons"] == {}


def test_second_derivative_when_one_tensor_is_passed_three_times():
    assert torch.autograd.gradgradcheck(lambda x: attend(x, x, x), make_inputs()[:1])


@pytest.mark.parametrize("dropout_p", [0.0, 0.4])
def test_only_out_has_a_gradient_and_only_dropout_a_state(dropout_p):
    out, lse, state = torch.ops.tilewave.attention(*make_inputs(), None, dropout_p, False, SCALE)
    assert (out.requires_grad, lse.requires_grad) == (True, False)
    assert (state is not None) == (dropout_p > 0)


@pytest.mark.parametrize("changed", ["out", "mask"])
def test_change_in_place_is_noticed(changed):
    mask = make_mask("additive")
    out = attend(*make_inputs(), mask)
    (out if changed == "out" else mask).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_forward_mode_through_the_backward_is_refused():
    inputs = make_inputs()
    out = attend(*inputs)
    with forward_ad.dual_level():
        grad_out = forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.autograd.grad(out, inputs, grad_out)


@pytest.mark.parametrize("index", [0, 3])
def test_forward_mode_is_refused(index):
    inputs = [*make_inputs(needs_grad=""), make_mask("additive")]
    with forward_ad.dual_level():
        inputs[index] = forward_ad.make_dual(inputs[index], torch.ones_like(inputs[index]))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            attend(*inputs)
