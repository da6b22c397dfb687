"""The gradient of an additive mask, summed over the dimensions in which it is broadcast."""

import pytest
import torch

from accuracy import assert_accurate
from calls import sdpa_call
from cases import Case
from checks import accuracy_checks, assert_served, check_all, check_masks, every_dtype, every_kernel
from masks import broadcast_shapes, laid_out, random_mask, tiles, written_as

pytestmark = pytest.mark.gpu


def learned(shape, dtype):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "head_dim"),
    [
        (torch.bfloat16, torch.bfloat16, 64),
        (torch.float16, torch.float32, 256),
        (torch.float32, torch.float32, 128),
    ],
    ids=str,
)
def test_every_broadcast_shape(dtype, bias_dtype, head_dim):
    call = Case(3, 2, group=2, q_len=131, kv_len=259, head_dim=head_dim, dtype=dtype).call()
    check_masks(call, (learned(shape, bias_dtype) for shape in broadcast_shapes(call.scores)))


@every_kernel
def test_bias_of_a_window_shared_by_many(dtype, head_dim):
    case = Case(batch=64, kv_heads=3, q_len=49, kv_len=49, head_dim=head_dim, dtype=dtype)
    check_all([case.call()], attn_mask=learned((1, 3, 49, 49), dtype))


@every_kernel
def test_gradient_is_zero_where_no_key_is_seen(dtype, head_dim):
    call = Case(kv_heads=2, group=2, q_len=400, kv_len=390, head_dim=head_dim, dtype=dtype).call()
    visible = tiles(call.scores, 128)
    bias = written_as("bias", visible, dtype).requires_grad_()
    with accuracy_checks() as check:
        in_tiles = check(call, "tiles", attn_mask=bias)
        in_causal = check(call, "causal", attn_mask=learned((400, 390), dtype), is_causal=True)
    assert in_tiles["grad_mask"][~visible].count_nonzero().item() == 0
    assert in_causal["grad_mask"].triu(diagonal=1).count_nonzero().item() == 0


@every_kernel
def test_bias_that_starts_at_zero(dtype, head_dim):
    """Its tiles add nothing to the scores, but each has a gradient."""
    call = Case(q_len=256, kv_len=384, head_dim=head_dim, dtype=dtype).call()
    zeros = torch.zeros(4, 256, 384, dtype=dtype, device="cuda")
    with_holes = written_as("-inf", tiles(call.scores, 128), dtype)
    check_masks(call, [zeros.requires_grad_(), with_holes.requires_grad_()])


@every_dtype
def test_bias_in_any_layout(attention, dtype):
    call = Case(q_len=150, kv_len=170, dtype=dtype).call()
    bias = random_mask((1, *call.scores[1:]), "bias", dtype)
    heads_innermost = laid_out(bias, order=(0, 2, 3, 1))  # As from an embedding.
    masks = heads_innermost, laid_out(bias, margin=1), bias.expand(call.scores)
    check_masks(call, (mask.requires_grad_() for mask in masks), attention)


@every_dtype
@pytest.mark.parametrize("wanted", ["bias", "q v", "k bias", "v"])
def test_only_some_inputs_need_a_gradient(attention, dtype, wanted):
    *inputs, grad_out = Case(dtype=dtype).tensors()
    inputs.append(random_mask((4, 200, 200), "bias", dtype))
    for name, tensor in zip(("q", "k", "v", "bias"), inputs, strict=True):
        tensor.requires_grad_(name in wanted.split())
    out = attention(*inputs)
    out.backward(grad_out)
    assert [t.grad is not None for t in inputs] == [t.requires_grad for t in inputs]
    call = sdpa_call(*inputs[:3], grad_out, attn_mask=inputs[3])
    assert_accurate((out, *(t.grad for t in inputs)), call)
    assert_served(forward=1, backward=1)
