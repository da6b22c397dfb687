"""Inputs are read where they lie, and results follow their layout."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import tilewave
from accuracy import assert_accurate
from calls import forward_and_backward, sdpa_call
from cases import Case
from checks import (
    accuracy_checks,
    assert_served,
    check_all,
    every_dtype,
    every_kernel,
    three_kernels,
)
from inputs import HEADS_FIRST, ORDERS, TOKENS_FIRST, packed_qkv, random_view
from masks import random_mask


def is_dense_in(order, tensor):
    return tensor.permute(*order, 3).is_contiguous()


def fake_results(q, k, v):
    options = {"mask": None, "dropout_p": 0.0, "causal": False, "scale": None}
    out, lse, _ = torch.ops.tilewave.attention(q, k, v, **options)
    grads = torch.ops.tilewave.attention_backward(
        out, None, out, lse, None, False, q, k, v, **options
    )
    return out, *grads[:3]


def meta_view(shape, order, gaps=False):
    return random_view(shape, order, torch.bfloat16, gaps, device="meta")


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 3, 5, 64), (1, 3, 5, 64), (2, 1, 5, 64), (2, 3, 1, 64)], ids=str
)
def test_results_of_a_dense_input_have_its_strides(order, shape):
    q = meta_view(shape, order)
    assert [result.stride() for result in fake_results(q, q, q)] == [q.stride()] * 4


def test_each_result_is_dense_in_the_order_of_its_own_input():
    for orders in zip(ORDERS, ORDERS[1:], ORDERS[2:], strict=False):
        results = fake_results(*(meta_view((2, 3, 5, 64), order, gaps=True) for order in orders))
        assert all(map(is_dense_in, (orders[0], *orders), results))


def test_results_of_packed_slices_are_tokens_first():
    results = fake_results(*packed_qkv(2, 3, 5, 64, device="meta"))
    assert all(is_dense_in(TOKENS_FIRST, result) for result in results)


@pytest.mark.parametrize(
    ("shape", "order"), [((1, 3, 5, 64), TOKENS_FIRST), ((2, 1, 5, 64), HEADS_FIRST)]
)
def test_broadcast_dimension_keeps_its_place(shape, order):
    q = meta_view(shape, TOKENS_FIRST).expand(2, 3, 5, 64)
    assert all(is_dense_in(order, result) for result in fake_results(q, q, q))


def test_last_stride_of_a_result_is_always_one():
    q = torch.empty(2, 3, 64, 5, dtype=torch.bfloat16, device="meta").mT
    assert all(result.is_contiguous() for result in fake_results(q, q, q))


def addressable_layouts(**sizes):
    case = Case(**sizes)
    for order, other in zip(ORDERS, reversed(ORDERS), strict=True):
        orders = (order, order, order, other)
        yield f"order {order}", case.but(group=2, orders=orders).tensors()
    yield "gaps", case.but(orders=ORDERS[:4], gaps=True).tensors()
    q, k, v, grad_out = case.tensors()
    yield "packed", [*packed_qkv(*q.shape, dtype=case.dtype), grad_out]
    yield "broadcast batch", [q, k[:1].expand_as(k), v[:1].expand_as(v), grad_out]
    yield "broadcast heads", [q, k[:, :1].expand_as(k), v[:, :1].expand_as(v), grad_out]
    yield (
        "odd strides on size 1",
        [t.as_strided(t.shape, (3, *t.stride()[1:])) for t in case.but(batch=1).tensors()],
    )


@pytest.mark.gpu
def test_results_are_right_and_laid_out_as_the_fake_kernels_say(attention):
    for name, tensors in addressable_layouts():
        print(name)
        results = forward_and_backward(attention, *tensors, is_causal=True, enable_gqa=True)
        assert_accurate(results, sdpa_call(*tensors, is_causal=True))
        fakes = fake_results(
            *(torch.empty_strided(t.shape, t.stride(), device="meta") for t in tensors[:3])
        )
        assert [t.stride() for t in results] == [t.stride() for t in fakes]


@every_kernel
def test_same_shape_again_with_other_strides_and_a_mask(dtype, head_dim):
    mask = random_mask((200, 200))
    with accuracy_checks() as check:
        for name, tensors in addressable_layouts(dtype=dtype, head_dim=head_dim):
            check(sdpa_call(*tensors), name, attn_mask=mask)


@pytest.mark.gpu
def test_profiler_shows_no_kernel_but_ours(attention):
    layouts = dict(addressable_layouts())
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for tensors in layouts.values():
            forward_and_backward(attention, *tensors, enable_gqa=True)
        torch.cuda.synchronize()
    assert_served(forward=len(layouts), backward=len(layouts), copies=0)
    on_device = [e.name for e in profiler.events() if e.device_type.name == "CUDA"]
    assert sum("tilewave" in name for name in on_device) >= 2 * len(layouts), set(on_device)
    assert {name for name in on_device if "tilewave" not in name and "Memset" not in name} == set()


def shifted_by_one_element(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def with_odd_row_stride(tensor):
    return torch.nn.functional.pad(tensor, (0, 3))[..., :-3]


def with_tokens_innermost(tensor):
    return tensor.mT.contiguous().mT


def with_one_token_repeated(tensor):
    return tensor[:, :, :1].expand_as(tensor)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "index"),
    [
        (shifted_by_one_element, 0),
        (with_odd_row_stride, 1),
        (with_tokens_innermost, 2),
        (with_one_token_repeated, 0),
        (with_tokens_innermost, 3),
    ],
)
def test_unaddressable_tensor_is_copied_once(attention, change, index):
    tensors = Case().tensors()
    tensors[index] = change(tensors[index])
    assert_accurate(forward_and_backward(attention, *tensors), sdpa_call(*tensors))
    assert_served(forward=1, backward=1, copies=1)


def with_every_other_column(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def with_one_column_repeated(tensor):
    return tensor[..., :1].expand_as(tensor)


@every_dtype
@pytest.mark.parametrize("q_len", [2, 150])
def test_any_tensor_may_be_unaddressable(dtype, q_len):
    case = Case(batch=8, kv_heads=2, group=4, q_len=q_len, kv_len=150, dtype=dtype)
    changes = (
        shifted_by_one_element,
        with_odd_row_stride,
        with_tokens_innermost,
        with_every_other_column,
    )
    with accuracy_checks(copies=None) as check:
        for change in changes:
            check(sdpa_call(*map(change, case.tensors())), f"all {change.__name__}")
        for index, change in enumerate((*changes[:3], with_one_column_repeated)):
            tensors = case.tensors()
            tensors[index] = change(tensors[index])
            mask = random_mask(case.scores[2:])
            check(sdpa_call(*tensors), f"tensor {index} {change.__name__}", attn_mask=mask)


@every_kernel
@pytest.mark.parametrize("q_len", [1, 100])
def test_nan_just_outside_a_view(dtype, head_dim, q_len):
    sizes = {"batch": 8, "group": 4, "q_len": 300, "kv_len": 300}
    buffers = Case(**sizes, head_dim=head_dim, dtype=dtype, orders=(HEADS_FIRST,) * 4).tensors()
    views = []
    for buffer, length in zip(buffers, (q_len, 100, 100, q_len), strict=True):
        buffer[:, :, length:] = torch.nan
        views.append(buffer[:, :, :length])
    bias = torch.full((300, 300), torch.nan, dtype=dtype, device="cuda")[:q_len, :100].normal_()
    check_all([sdpa_call(*views), sdpa_call(*views, attn_mask=bias)])


@every_dtype
def test_gradient_of_a_sum(attention, dtype):
    inputs = [t.requires_grad_() for t in Case(dtype=dtype).tensors()[:3]]
    out = attention(*inputs)
    grads = torch.autograd.grad(out.sum(), inputs)
    assert_accurate((out, *grads), sdpa_call(*inputs, torch.ones_like(out)))
    assert_served(forward=1, backward=1, copies=1)


def spread_past_32_bits(tensors, dim):
    """Copies that share a buffer, each with offsets of 2^31 and more along `dim`."""
    stride = -(-(2**31) // (min(t.size(dim) for t in tensors) - 1) // 8) * 8
    buffer = tensors[0].new_empty(stride * (max(t.size(dim) for t in tensors) - 1) + 2**22)
    views, offset = [], 0
    for tensor in tensors:
        inner = tensor.select(dim, 0).contiguous()
        strides = [*inner.stride()[:dim], stride, *inner.stride()[dim:]]
        views.append(buffer.as_strided(tensor.shape, strides, offset).copy_(tensor))
        offset += inner.numel()
    return views


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "heads", "tokens"])
@three_kernels
def test_offsets_past_32_bits(dim, dtype, head_dim):
    case = Case(batch=3, kv_heads=3, head_dim=head_dim, dtype=dtype)
    check_all([sdpa_call(*spread_past_32_bits(case.tensors(), dim))])


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [0, 1, 2, 3], ids=["batch", "heads", "queries", "keys"])
@pytest.mark.parametrize("kind", ["bool", "bias"])
def test_mask_offsets_past_32_bits(dim, kind):
    case = Case(batch=3, kv_heads=3)
    (mask,) = spread_past_32_bits([random_mask(case.scores, kind)], dim)
    check_all([case], attn_mask=mask)


@pytest.mark.gpu
def test_results_of_more_than_32_bits_of_elements():
    tensors = Case(batch=1, kv_heads=8, q_len=512, kv_len=16, head_dim=128).tensors()
    *inputs, grad_out = (t.expand(4100, -1, -1, -1) for t in tensors)
    out = tilewave.scaled_dot_product_attention(*(t.requires_grad_() for t in inputs))
    results = (out.detach(), *torch.autograd.grad(out, inputs, grad_out))
    assert out.numel() > 2**31
    for batch in (0, 2048, 4096, 4099):
        assert_accurate([result[batch : batch + 1] for result in results], sdpa_call(*tensors))
    assert_served(forward=1, backward=1)


@pytest.mark.gpu
def test_an_operator_views_a_tensor_of_any_rank():
    def attend(mask):
        return torch.ops.tilewave.attention(q, q, q, mask)[0]

    q = torch.randn(6, 2, 40, 64, device="cuda", dtype=torch.bfloat16)
    mask = torch.randn(3, 2, 2, 40, 40, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(attend(mask), attend(mask.flatten(0, 1)))
    assert torch.equal(attend(mask[0, 0, 0]), attend(mask[0, :1, :1]))
    with pytest.raises(ValueError, match=r"attention: mask has sizes .* must merge into one"):
        attend(mask.transpose(0, 1))
