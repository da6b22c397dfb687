"""In float16 the gradient of a score may pass 65,504 before the scale makes it small again."""

import random

import pytest
import torch

import tilewave
from accuracy import relative_errors
from calls import forward_and_backward, sdpa_call
from cases import MIXED, Case, OptionCase
from checks import accuracy_checks, check_all
from inputs import HEAD_DIMS
from overflow import overflowing
from random_cases import random_dense_case, random_packed_case

pytestmark = pytest.mark.gpu


def test_two_keys_with_opposite_values(attention):
    q, k, v = torch.zeros(3, 1, 1, 2, 128, device="cuda", dtype=torch.float16)
    q[..., 0], k[..., 0, 1], v[..., 0, :], v[..., 1, :] = 1, 1, 4, -4
    _, grad_q, grad_k, _ = forward_and_backward(attention, q, k, v, torch.full_like(q, 256))
    assert grad_q[0, 0, :, 1].tolist() == [5792, 5792]
    assert grad_k[0, 0, :, 0].tolist() == [11584, -11584]
    assert (grad_q.count_nonzero(), grad_k.count_nonzero()) == (2, 2)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("make_case", [random_dense_case, random_packed_case])
def test_with_every_option(head_dim, make_case):
    base, rng = OptionCase(dtype=torch.float16, head_dim=head_dim), random.Random(head_dim)
    with accuracy_checks(overflowing, copies=None) as check:
        for _ in range(12):
            case = make_case(rng, base)
            mask = "bias" if case.mask == "learned" else case.mask
            check(case.but(mask=mask, lse=case.lse or "returned"))


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize(("batch", "length"), [(40, 200), (20, 700), (1, 2500)])
def test_each_way_of_summing_the_query_gradient(head_dim, batch, length):
    base = OptionCase(dtype=torch.float16, head_dim=head_dim, batch=batch, q_len=length)
    check_all([base.but(causal=True, magnitude=2.0)], overflowing)


def test_with_alibi():
    base = OptionCase(dtype=torch.float16, alibi="by sequence", align="bottom_right")
    check_all([base.but(kv_len=333), base.but(q_len=MIXED, kv_len=MIXED[::-1])], overflowing)


def test_with_huge_logits():
    q, k, v, grad_out = Case(q_len=70, kv_len=9, dtype=torch.float16).tensors()
    bias = torch.full((70, 9), 2000.0, device="cuda")
    tensors = q / 64, k / 64, v * 512, grad_out * 512
    results = forward_and_backward(tilewave.scaled_dot_product_attention, *tensors, attn_mask=bias)
    errors = relative_errors(results, sdpa_call(*tensors, attn_mask=bias))
    assert all(error < 2e-3 for error in errors), errors


def test_tiny_gradients_keep_their_bits_beside_an_overflow():
    q, k, v, grad_out = Case(kv_len=100, dtype=torch.float16).tensors()
    q, k, grad_out = q / 16, k / 16, grad_out / 1024
    alone = forward_and_backward(tilewave.attention, q, k, v, grad_out)
    v[0, 0] *= 1024
    grad_out[0, 0] = grad_out[0, 0].float() * 2**19
    beside = forward_and_backward(tilewave.attention, q, k, v, grad_out)
    for result, expected in zip(beside, alone, strict=True):
        assert result.isfinite().all()
        assert torch.equal(result.flatten(0, 1)[1:], expected.flatten(0, 1)[1:])


@pytest.mark.parametrize("spoilt", range(4))
def test_an_infinite_input_still_reaches_the_gradients(spoilt):
    """A loss scaler relies on that."""
    tensors = Case(dtype=torch.float16).tensors()
    tensors[spoilt][0, 0, 3, 3] = torch.inf
    _, grad_q, grad_k, _ = forward_and_backward(tilewave.attention, *tensors)
    assert not grad_q[0, 0].isfinite().all()
    assert not grad_k[0, 0].isfinite().all()
    assert grad_q[1].isfinite().all()
