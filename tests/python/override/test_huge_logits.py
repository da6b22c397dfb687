"""Through PyTorch's operators, a huge lse keeps its parts for as long as they belong to it."""

import math
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewave
from calls import deterministic, forward_and_backward
from cases import Case
from checks import every_half_dtype
from fused_ops import backward, forward
from tilewave._flex import passes

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]

LENGTH = 400
HEAD_DIM = 128  # Its scale is no power of two, so a logit is rounded.


def with_close_scores(dtype):
    """Summing a row again rounds each logit, which shows in the gradients."""
    case = Case(batch=1, q_len=LENGTH, kv_len=LENGTH, head_dim=HEAD_DIM, dtype=dtype)
    q, k, v, grad_out = (tensor.contiguous() for tensor in case.tensors())
    q[..., 0], k[..., 0] = 2048, 1024
    return q, k, v, grad_out


def same_bits(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def selective(*inputs):
    names = (f"_scaled_dot_product_{word}_attention" for word in ("cudnn", "flash", "efficient"))
    saved = [getattr(torch.ops.aten, name).default for name in names]
    context = partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(pytorch_attention, *inputs, use_reentrant=False, context_fn=context)


def packed(function, *inputs):
    """The second sequence starts inside a strip of 16 rows."""
    starts = torch.tensor([0, 137, LENGTH], dtype=torch.int32, device="cuda")
    return function(*(t[0].transpose(0, 1) for t in inputs), starts).transpose(0, 1)[None]


ROUTES = {
    "compiled": lambda: torch.compile(lambda *inputs: pytorch_attention(*inputs), fullgraph=True),
    "selective": lambda: selective,
    "flex": lambda: flex_attention,
    "compiled flex": lambda: torch.compile(flex_attention, fullgraph=True),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_gives_the_bits_of_the_direct_function(route):
    tensors = with_close_scores(torch.bfloat16)
    with deterministic(), tilewave.enable():
        expected = forward_and_backward(tilewave.scaled_dot_product_attention, *tensors)
        assert same_bits(forward_and_backward(ROUTES[route](), *tensors), expected)


@pytest.mark.parametrize("route", ["compiled", "selective"])
@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.bfloat16).min])
def test_so_does_a_left_padded_call(route, hidden):
    tensors = with_close_scores(torch.bfloat16)
    is_seen = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="cuda").tril()
    is_seen[:, :70] = False
    mask = torch.zeros_like(is_seen, dtype=torch.bfloat16).masked_fill(~is_seen, hidden)
    functions = ROUTES[route](), tilewave.scaled_dot_product_attention
    with deterministic(), tilewave.enable():
        results = [
            forward_and_backward(lambda *inputs, f=f: f(*inputs, mask), *tensors) for f in functions
        ]
    assert same_bits(*results)


def test_so_does_varlen_attn():
    def ours(q, k, v, starts):
        return tilewave.attention(q, k, v, cu_seqlens_q=starts)

    def pytorchs(q, k, v, starts):
        return varlen_attn(q, k, v, starts, starts, LENGTH, LENGTH)

    tensors = with_close_scores(torch.bfloat16)
    with deterministic(), tilewave.enable():
        expected = forward_and_backward(partial(packed, ours), *tensors)
        assert same_bits(forward_and_backward(partial(packed, pytorchs), *tensors), expected)


@every_half_dtype
@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient"])
def test_a_copy_of_lse_is_summed_again(backend, dtype):
    q, k, v, grad_out = with_close_scores(dtype)
    with deterministic(), tilewave.enable():
        _, *expected = forward_and_backward(pytorch_attention, q, k, v, grad_out)
        out, lse, *rest = forward(backend, q, k, v, is_causal=False)
        own, copied = (
            backward(backend, grad_out, q, k, v, (out, each, *rest), is_causal=False)
            for each in (lse, lse.clone())
        )
    assert same_bits(own, expected)
    assert not same_bits(copied, expected)


@every_half_dtype
@pytest.mark.parametrize("changed", [slice(0, 0), slice(3, 5), slice(120, 300)], ids=str)
@pytest.mark.parametrize("biased", [slice(0, 0), slice(70, 72)], ids=str)
def test_an_lse_that_is_merged_in_place_is_honoured(dtype, changed, biased):
    """In the changed rows the call holds a quarter of the weight. A bias makes it another block."""
    q, k, v, grad_out = with_close_scores(dtype)
    q[..., 0] /= 16
    bias = q.new_zeros(1, 4, LENGTH, LENGTH)
    with tilewave.enable():
        saved = forward("cudnn", q, k, v, bias)
        saved[1][:, :, changed] += math.log(4)
        bias[:, :, biased, 200:] = -1000
        results = backward("cudnn", grad_out, q, k, v, saved, bias)
    whole = (q.double() @ k.double().mT / math.sqrt(HEAD_DIM)).softmax(dim=-1)
    whole[:, :, changed] /= 4
    whole[:, :, biased, 200:] = 0
    expected = whole.mT @ grad_out.double()
    assert (results[2] - expected).norm() <= 0.01 * expected.norm()


def test_a_larger_logit_among_other_keys_does_not_overflow():
    """Near -5e8 floats are 32 apart, so the two blocks' lse differ by only a few roundings."""
    q, k, v, grad_out = with_close_scores(torch.bfloat16)
    q.zero_()[..., 0] = 1
    bias, other = q.new_full((1, 4, LENGTH, LENGTH), -5e8), k.clone()
    k[..., 0], other[..., 0] = 0, 96 * math.sqrt(HEAD_DIM)
    with tilewave.enable():
        saved = forward("cudnn", q, k, v, bias)
        saved[1].copy_(forward("cudnn", q, other, v, bias)[1])
        grad_v = backward("cudnn", grad_out, q, other, v, saved, bias)[2]
    expected = grad_out.double().mean(dim=2, keepdim=True).expand_as(grad_v)
    assert (grad_v - expected).norm() <= 0.01 * expected.norm()


def test_flex_attentions_backward_honours_the_lse_that_it_is_given():
    q, k, v, grad_out = Case(batch=1, head_dim=HEAD_DIM).tensors()

    def grad_v(added):
        out, lse = passes.forward(q, k, v, None, 0.1, 0.0)
        return passes.backward(q, k, v, out, lse.add_(added), grad_out, None, None, 0.1, 0.0)[2]

    whole = grad_v(0).double()
    assert (4 * grad_v(2) - whole).norm() <= 0.01 * whole.norm()


@every_half_dtype
def test_a_block_with_nearly_all_the_weight_gets_no_more(dtype):
    q, k, v, grad_out = with_close_scores(dtype)
    q[..., 0] = 320  # Logits near 29,000.
    with tilewave.enable():
        out, lse, *rest = forward("cudnn", q, k, v, is_causal=False)
        saved = out, lse - math.log(0.92), *rest
        grad_v = backward("cudnn", grad_out, q, k, v, saved, is_causal=False)[2]
    weights = 0.92 * (q.double() @ k.double().mT / math.sqrt(HEAD_DIM)).softmax(dim=-1)
    expected = weights.mT @ grad_out.double()
    assert (grad_v - expected).norm() <= 0.01 * expected.norm()


@every_half_dtype
@pytest.mark.parametrize("is_in_place", [False, True])
def test_three_units_in_the_last_place_of_lse_count(dtype, is_in_place):
    q, k, v, grad_out = with_close_scores(dtype)
    q[..., 0], gap = 320, 3 * 2**-9
    with tilewave.enable():
        out, lse, *rest = forward("cudnn", q, k, v, is_causal=False)
        whole = backward("cudnn", grad_out, q, k, v, (out, lse, *rest), is_causal=False)[2].double()
        saved = out, lse.add_(gap) if is_in_place else lse + gap, *rest
        part = backward("cudnn", grad_out, q, k, v, saved, is_causal=False)[2].double()
    share = (part * whole).sum() / whole.square().sum()
    assert share.item() == pytest.approx(math.exp(-gap), abs=0.001)


def with_one_winner(size, head_dim=HEAD_DIM):
    """Each row gives all its weight to one key, whose logit is near `size`."""
    q, k, v, grad_out = Case(batch=1, q_len=LENGTH, kv_len=LENGTH, head_dim=head_dim).tensors()
    q, k = (k * size / math.sqrt(head_dim)).contiguous(), k.contiguous()
    return q, k, v.contiguous(), grad_out.contiguous()


@pytest.mark.parametrize("size", [3e7, 1e9, 1e20])
@pytest.mark.parametrize(
    ("backend", "head_dim"),
    [*product(["cudnn", "flash", "efficient"], [96, 128, 256]), ("efficient", 512)],
)
def test_pytorchs_rounding_of_a_vast_lse_erases_no_row(backend, head_dim, size):
    q, k, v, grad_out = with_one_winner(size, head_dim)
    out, lse, *rest = forward(backend, q, k, v, is_causal=False)
    # Its kernels lose the sum of some such rows. Those are left out.
    logits = (q.double() * k.double()).sum(dim=-1) / math.sqrt(head_dim)
    is_sound = (lse.flatten(2)[..., :LENGTH] - logits).abs() < 1e-5 * logits
    with tilewave.enable():
        grad_v = backward(backend, grad_out, q, k, v, (out, lse, *rest), is_causal=False)[2]
    assert is_sound.any()
    torch.testing.assert_close(grad_v[is_sound], grad_out[is_sound])


@pytest.mark.parametrize("size", [3e7, 1e9, 1e20])
@pytest.mark.parametrize("head_dim", [96, 128, 256, 512])
def test_nor_does_an_offload_of_flexs_lse_in_base_2(size, head_dim):
    q, k, v, grad_out = with_one_winner(size, head_dim)
    with tilewave.enable(), torch.autograd.graph.save_on_cpu():
        grad_v = forward_and_backward(flex_attention, q, k, v, grad_out)[3]
    torch.testing.assert_close(grad_v, grad_out)


@pytest.mark.parametrize("size", [3e7, 1e9, 1e20])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_block_that_loses_by_a_millionth_of_a_vast_lse_gets_nothing(size, is_in_place):
    q, k, v, grad_out = with_one_winner(size)
    with tilewave.enable():
        out, lse, *rest = forward("cudnn", q, k, v, is_causal=False)
        saved = out, lse.mul_(1 + 1e-6) if is_in_place else lse * (1 + 1e-6), *rest
        grad_v = backward("cudnn", grad_out, q, k, v, saved, is_causal=False)[2]
    assert grad_v.abs().max() < 1e-5
