"""Dropout: the values given the weights that were kept, and the randomness of that choice."""

import itertools
import math

import pytest
import torch

import tilewave
from calls import forward_and_backward, kept_weights
from cases import Case
from checks import accuracy_checks, assert_served, check_all, check_masks, every_dtype, every_kernel
from masks import left_padding, tiles, written_as

pytestmark = pytest.mark.gpu


@every_kernel
@pytest.mark.parametrize("dropout_p", [0.1, 0.7])
def test_forward_and_backward_drop_the_same_weights(dtype, head_dim, dropout_p):
    sizes = [(2, 2, 1, 333, 270), (2, 2, 3, 129, 65), (8, 2, 4, 3, 600)]
    cases = [Case(*size, head_dim, dtype=dtype, gaps=True) for size in sizes]
    cases.append(Case(q_len=400, kv_len=400, head_dim=head_dim, dtype=dtype, causal=True))
    check_all(cases, dropout_p=dropout_p)


@every_kernel
def test_dropout_with_masks(dtype, head_dim):
    call = Case(kv_heads=2, group=2, q_len=300, kv_len=390, head_dim=head_dim, dtype=dtype).call()
    masks = left_padding(call.scores), tiles(call.scores, 128)
    learned = written_as("bias", tiles(call.scores, 64)[0], dtype).requires_grad_()
    check_masks(call, [*masks, learned], dropout_p=0.2)


def test_dropout_at_other_head_dims(attention):
    with accuracy_checks(attention, copies=None) as check:
        for head_dim, value_dim in [(16, 16), (36, 36), (96, 96), (160, 160), (192, 128)]:
            check(Case(head_dim=head_dim, value_dim=value_dim, dropout_p=0.1))


def assert_rate(kept, dropout_p, what):
    __tracebackhide__ = True
    rate = kept.double().mean().item()
    sigma = math.sqrt(dropout_p * (1 - dropout_p) / kept.numel())
    assert abs(rate - (1 - dropout_p)) <= 4 * sigma, f"{what}: kept {rate:.6f}, sigma {sigma:.2g}"


def assert_independent(pairs, dropout_p):
    """Five sigma, since there are many pairs."""
    __tracebackhide__ = True
    sigmas = {}
    for name, (a, b) in pairs.items():
        products = (a.float() - (1 - dropout_p)) * (b.float() - (1 - dropout_p))
        sigma = dropout_p * (1 - dropout_p) / math.sqrt(products.numel())
        sigmas[name] = round(products.mean().item() / sigma, 1)
    correlated = {name: value for name, value in sigmas.items() if abs(value) > 5}
    assert not correlated, f"correlations in sigmas: {correlated}"


@pytest.mark.parametrize("dropout_p", [0.001, 0.1, 0.5, 0.99])
def test_share_that_is_kept(dropout_p):
    call = Case(q_len=1024, kv_len=512, head_dim=128, dropout_p=dropout_p).call()
    kept, calls = kept_weights(call)
    assert_rate(kept, dropout_p, "all")
    assert_served(forward=calls, backward=0)


def test_share_that_is_kept_is_the_same_at_each_place_in_a_tile():
    kept, calls = kept_weights(Case(q_len=1024, kv_len=512, head_dim=128, dropout_p=0.1).call())
    rates = kept.reshape(-1, 16, 32, 16).double().mean(dim=(0, 2))
    sigmas = (rates - 0.9) / math.sqrt(0.1 * 0.9 * 256 / kept.numel())
    assert sigmas.abs().max().item() <= 5, sigmas.round()  # The largest of 256.
    assert_served(forward=calls, backward=0)


@pytest.mark.parametrize("q_len", [4, 512])
def test_weights_are_dropped_independently(q_len):
    call = Case(4, kv_heads=2, group=4, q_len=q_len, kv_len=512, head_dim=128, dropout_p=0.3).call()
    kept, calls = kept_weights(call)
    pairs = {}
    for dim, shift in itertools.product(range(4), (1, 2, 4, 8, 16, 32, 64, 128, 256)):
        if (length := kept.size(dim) - shift) > 0:
            pair = kept.narrow(dim, 0, length), kept.narrow(dim, shift, length)
            pairs[f"dim {dim} shifted by {shift}"] = pair
    pairs["batch and head swapped"] = kept[0, 1:4], kept[1:4, 0]
    if q_len == 512:
        pairs["transposed"] = kept[..., :256, 256:], kept[..., 256:, :256].mT

    tilewave.scaled_dot_product_attention(call.q, call.k, call.v, dropout_p=0.3, enable_gqa=True)
    following, _ = kept_weights(call)
    pairs["the next call"] = kept, following
    for dim, shift in [(0, 1), (1, 1), (3, 8), (3, 16)]:
        pairs[f"the next call, dim {dim} rolled by {shift}"] = kept, following.roll(shift, dim)
        pairs[f"the next call, dim {dim} rolled by {-shift}"] = kept, following.roll(-shift, dim)
    for seed in (1, 2**32):
        torch.manual_seed(seed)
        pairs[f"seed {seed}"] = kept, kept_weights(call)[0]
    assert_independent(pairs, 0.3)
    assert_served(forward=4 * calls + 1, backward=0)


@every_dtype
def test_same_seed_gives_the_same_result(attention, dtype):
    inputs = Case(dtype=dtype).tensors()[:3]

    def two_calls(seed):
        torch.manual_seed(seed)
        return [attention(*inputs, dropout_p=0.1) for _ in range(2)]

    first, again, other = two_calls(5), two_calls(5), two_calls(6)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(*first)
    assert not torch.equal(first[0], other[0])
    assert_served(forward=6, backward=0)


def test_generator_moves_only_in_a_forward_with_dropout(attention):
    q, k, v, grad_out = Case().tensors()
    states = [torch.cuda.get_rng_state()]
    attention(q, k, v)
    states.append(torch.cuda.get_rng_state())
    out = attention(q.requires_grad_(), k, v, dropout_p=0.1)
    states.append(torch.cuda.get_rng_state())
    out.backward(grad_out)
    states.append(torch.cuda.get_rng_state())
    assert [torch.equal(*pair) for pair in itertools.pairwise(states)] == [True, False, True]
    assert_served(forward=2, backward=1)


@every_kernel
def test_dropping_everything_gives_zeros(dtype, head_dim):
    call = Case(head_dim=head_dim, dtype=dtype, dropout_p=1.0, enable_gqa=False).call()
    assert [t.count_nonzero().item() for t in call.run_on_nan().values()] == [0] * 4
    assert_served(forward=1, backward=1)


def test_dropout_over_more_than_32_bits_of_scores():
    """Each of nine heads has 2^32 scores. Only its last 64 keys have values, which reveal them."""
    length = 2**16
    q, k, v, grad_out = Case(batch=3, kv_heads=3, q_len=length, kv_len=length).tensors()
    v.zero_()[:, :, -64:] = torch.eye(64, device="cuda")
    out, _, _, grad_v = forward_and_backward(
        tilewave.scaled_dot_product_attention, q.zero_(), k, v, grad_out, dropout_p=0.5
    )
    kept = out != 0
    assert_rate(kept, 0.5, "all")
    heads = kept.flatten(0, 1)
    pairs = {pair: heads[list(pair)] for pair in itertools.combinations(range(9), 2)}
    assert_independent(pairs | {"halves of the queries": kept.chunk(2, dim=2)}, 0.5)

    # Each weight is a power of two, so only the results are rounded.
    weights = kept.double() * 2 / length
    eps = torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(out.double(), weights, rtol=eps, atol=0)
    exact = weights.mT @ grad_out.double()
    atol = eps * exact.std().item()
    torch.testing.assert_close(grad_v[:, :, -64:].double(), exact, rtol=eps, atol=atol)
    assert_served(forward=1, backward=1)
