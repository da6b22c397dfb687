"""Float32, held to the accuracy of PyTorch's own float32 attention."""

import itertools
import random

import pytest
import torch

import tilewave
from accuracy import inaccuracies
from calls import forward_and_backward, sdpa_call
from cases import Case
from checks import accuracy_checks, assert_served, check_all
from masks import documents
from random_cases import random_case

pytestmark = pytest.mark.gpu

every_head_dim = pytest.mark.parametrize("head_dim", [64, 128])


@every_head_dim
@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths_around_tile_edges(head_dim, is_causal):
    rng = random.Random(f"float32 edges {head_dim} {is_causal}")
    lengths = [1, 2, 9, *(n + step for n in (32, 64, 80, 128, 160, 256) for step in (-1, 0, 1))]
    pairs = zip(lengths, rng.sample(lengths, len(lengths)), strict=True)
    check_all([random_case(rng, *p, head_dim, torch.float32) for p in pairs], is_causal=is_causal)


@every_head_dim
def test_grouped_heads_with_many_more_tiles_than_multiprocessors(attention, head_dim):
    call = Case(6, 2, 4, q_len=700, kv_len=700, head_dim=head_dim, dtype=torch.float32).call()
    with accuracy_checks(attention) as check:
        check(call, is_causal=True)
        check(call, attn_mask=documents(call.scores), dropout_p=0.1)


@every_head_dim
@pytest.mark.parametrize(("q_len", "kv_len"), [(128, 16384), (16384, 128)])
def test_long_sums_do_not_drift(head_dim, q_len, kv_len):
    """Tensor cores round their sums toward zero, which shows most where all terms have one sign."""
    call = Case(1, 2, q_len=q_len, kv_len=kv_len, head_dim=head_dim, dtype=torch.float32).call()
    check_all([call, call.but(v=call.v.abs(), grad_out=call.grad_out.abs())])


# Factors on q, k, v and the gradient of the output. The scores stay as they were, or vanish.
MAGNITUDES = [
    (1, 1, 1e30, 1),
    (1, 1, 1e-25, 1),
    (1, 1, 1, 1e30),
    (1, 1, 1, 1e-25),
    (1, 1, 1e25, 1e-25),
    (1e20, 1e-20, 1, 1),
    (1e-20, 1e20, 1, 1),
    (1e-10, 1e-10, 1, 1),
    (1e6, 1e-6, 1e12, 1e12),
]


@every_head_dim
@pytest.mark.parametrize("q_len", [4, 200])
def test_very_large_and_very_small_inputs(head_dim, q_len):
    tensors = Case(4, 2, group=4, q_len=q_len, head_dim=head_dim, dtype=torch.float32).tensors()
    with accuracy_checks() as check:
        for factors in MAGNITUDES:
            check(sdpa_call(*map(torch.mul, tensors, factors)), factors)


@every_head_dim
def test_each_head_is_accurate_at_its_own_magnitude(head_dim):
    tensors = Case(3, 3, q_len=400, kv_len=300, head_dim=head_dim, dtype=torch.float32).tensors()
    factors = torch.tensor(MAGNITUDES, device="cuda").T.reshape(4, 3, 3, 1, 1)
    tensors = [t * factor for t, factor in zip(tensors, factors, strict=True)]
    results = forward_and_backward(tilewave.scaled_dot_product_attention, *tensors)
    lines = []
    for head, magnitudes in zip(itertools.product(range(3), repeat=2), MAGNITUDES, strict=True):
        found = inaccuracies([t[head] for t in results], sdpa_call(*(t[head] for t in tensors)))
        lines += [f"{magnitudes}: {line}" for line in found]
    assert not lines, "\n".join(lines)
    assert_served(forward=1, backward=1)


@every_head_dim
def test_mixed_magnitudes_within_a_head(head_dim):
    case = Case(kv_heads=2, group=4, head_dim=head_dim, dtype=torch.float32)
    q, k, v, grad_out = case.tensors()
    by_column = torch.logspace(-2, 2, head_dim, device="cuda")
    by_token = torch.logspace(-6, 0, 200, device="cuda")[:, None]
    by_head = torch.logspace(-12, 12, 8, device="cuda")[:, None, None]
    outliers = torch.where(torch.arange(200, device="cuda") % 50 == 7, 1e4, 1.0)[:, None]
    with accuracy_checks() as check:
        check(sdpa_call(q * by_column, k / by_column, v, grad_out), "columns of q and k")
        check(sdpa_call(q, k, v * by_column, grad_out / by_column), "columns of v and grad_out")
        check(sdpa_call(q, k, v * by_token, grad_out * by_token), "tokens")
        check(sdpa_call(q, k, v, grad_out * by_head), "heads of a group")
        check(sdpa_call(q, k, v, grad_out / by_head), "heads of a group, reversed")
        visible = outliers[:, 0] == 1
        check(sdpa_call(q, k * outliers, v * outliers, grad_out, attn_mask=visible), "outliers")


@pytest.mark.parametrize("index", range(4), ids=["q", "k", "v", "grad_out"])
def test_input_that_is_all_zeros(index):
    tensors = Case(dtype=torch.float32).tensors()
    tensors[index].zero_()
    check_all([sdpa_call(*tensors)])
