"""The overrides of PyTorch's cuDNN, flash and efficient operators, which traced graphs call."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewave
from accuracy import assert_accurate
from calls import sdpa_call
from cases import Case
from checks import assert_served
from fused_ops import backward, forward
from inputs import HEADS_FIRST, TOKENS_FIRST, packed_qkv
from masks import causal, random_mask

pytestmark = pytest.mark.gpu

every_backend = pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient"])


def describe(results):
    return [(r.shape, r.stride(), r.dtype) if torch.is_tensor(r) else r for r in results]


def assert_matches_the_meta_functions(backend, *tensors):
    __tracebackhide__ = True
    fakes = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors
    ]

    def run(q, k, v, grad_out, bias=None):
        saved = forward(backend, q, k, v, bias)
        return *saved, *backward(backend, grad_out, q, k, v, saved, bias)

    with tilewave.enable():
        assert describe(run(*tensors)) == describe(run(*fakes))
    assert tilewave.stats()["served"] == {"forward": 1, "backward": 1}


@every_backend
@pytest.mark.parametrize("layout", [HEADS_FIRST, TOKENS_FIRST, "packed"], ids=str)
def test_results_match_the_meta_functions(backend, layout):
    if layout == "packed":
        tensors = [*packed_qkv(2, 4, 200, 64), Case().tensors()[3]]
    else:
        tensors = Case(orders=(layout,) * 4).tensors()
    assert_matches_the_meta_functions(backend, *tensors)


@pytest.mark.parametrize("backend", ["cudnn", "efficient"])
@pytest.mark.parametrize("layout", [HEADS_FIRST, TOKENS_FIRST], ids=str)
def test_results_with_a_bias_and_a_value_dim_match_the_meta_functions(backend, layout):
    case = Case(head_dim=192, value_dim=128, orders=(layout,) * 4)
    bias = random_mask((2, 1, 200, 200), "bias").expand(case.scores)
    assert_matches_the_meta_functions(backend, *case.tensors(), bias)


either_half = pytest.mark.parametrize("ours", [(1, 1), (1, 0), (0, 1)], ids=str)


def in_halves(backend, ours, call, bias=None):
    """`ours` says whether each of the two passes runs under enable()."""
    with tilewave.enable() if ours[0] else tilewave.disable():
        saved = forward(backend, call.q, call.k, call.v, bias)
    with tilewave.enable() if ours[1] else tilewave.disable():
        return saved[0], *backward(backend, call.grad_out, call.q, call.k, call.v, saved, bias)


@every_backend
@either_half
def test_either_half_may_be_pytorchs(backend, ours):
    call = Case(causal=True).call()
    assert_accurate(in_halves(backend, ours, call), call)
    lse_copies = sum(ours) if backend == "efficient" else 0
    assert_served(*ours, copies=lse_copies)


@pytest.mark.parametrize("backend", ["cudnn", "efficient"])
@either_half
def test_either_half_may_be_pytorchs_with_a_bias(backend, ours):
    call = Case(q_len=256, kv_len=256).call()
    bias = random_mask(call.scores, "bias")
    if backend == "efficient":
        bias[:, :, 100] = -torch.inf  # cuDNN has no defined result for a row with no key.
    results = in_halves(backend, ours, call, bias)
    assert_accurate(results, call.but(attn_mask=bias.requires_grad_()))
    assert_served(*ours)


@either_half
def test_causal_mask_of_the_flash_operator_ends_at_the_bottom_right(ours):
    call = Case(q_len=130, kv_len=300).call()
    assert_accurate(in_halves("flash", ours, call), call.but(attn_mask=causal(call.scores)))
    assert_served(*ours)


@every_backend
def test_backward_after_the_block_is_ours(backend):
    *inputs, grad_out = Case(q_len=192, kv_len=192).tensors()
    with tilewave.enable():
        out = forward(backend, *(t.requires_grad_() for t in inputs))[0]
    grads = torch.autograd.grad(out, inputs, grad_out)
    assert_accurate((out, *grads), sdpa_call(*inputs, grad_out, is_causal=True))
    assert_served(forward=1, backward=1)


@every_backend
def test_backward_of_a_recomputed_forward_is_ours_after_the_block(backend):
    *inputs, grad_out = Case(q_len=192, kv_len=192).tensors()
    inputs = [t.requires_grad_() for t in inputs]
    with tilewave.enable():
        out = checkpoint(lambda *qkv: forward(backend, *qkv)[0], *inputs, use_reentrant=True)
    out.backward(grad_out)
    assert_accurate((out, *(t.grad for t in inputs)), sdpa_call(*inputs, grad_out, is_causal=True))
    assert_served(forward=2, backward=1)
