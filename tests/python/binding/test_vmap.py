"""scaled_dot_product_attention under vmap, alone and with a gradient inside or outside."""

import itertools

import pytest
import torch

import tilewave
from checks import assert_served, either_device
from reference import plain_sdpa

# For three samples of (2, 2, 40, 48): a mask's shape, and whether each sample has its own.
MASKS = {
    "no mask": None,
    "one for all": ((2, 1, 40, 48), False),
    "one of two dims for all": ((40, 48), False),
    "one each": ((3, 2, 2, 40, 48), True),
    "one each, for its whole batch": ((3, 1, 1, 40, 48), True),
}


def make_inputs(device, mask_kind="no mask", head_dim=64):
    """q, k, v and the mask, and vmap's dimension of each. The mask leaves one query no key."""
    shapes = [(3, 2, 2, length, head_dim) for length in (40, 48, 48)]
    tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    if MASKS[mask_kind] is None:
        return [*tensors, None], (0, 0, 0, None)
    shape, is_mapped = MASKS[mask_kind]
    mask = torch.rand(shape, device=device) < 0.7
    mask[..., 5, :] = False
    return [*tensors, mask], (0, 0, 0, 0 if is_mapped else None)


def definition(q, k, v, mask):
    return plain_sdpa(q.double(), k.double(), v.double(), attn_mask=mask)


def gradients(order, attend, inputs, in_dims):
    def loss(*arguments):
        return attend(*arguments).double().sin().sum()

    def mapped_loss(*arguments):
        return torch.vmap(loss, in_dims)(*arguments).sum()

    if order == "vmap of grad":
        return torch.vmap(torch.func.grad(loss, (0, 1, 2)), in_dims)(*inputs)
    if order == "grad of vmap":
        return torch.func.grad(mapped_loss, (0, 1, 2))(*inputs)
    leaves = [t.detach().requires_grad_() for t in inputs[:3]]
    return torch.autograd.grad(mapped_loss(*leaves, inputs[3]), leaves)


def assert_as_defined(order, attend, inputs, in_dims):
    __tracebackhide__ = True
    exact = gradients(order, definition, inputs, in_dims)
    for result, expected in zip(gradients(order, attend, inputs, in_dims), exact, strict=True):
        assert (result.double() - expected).norm() < 0.015 * expected.double().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
def test_ordinary_backward_is_one_call_of_the_kernels(attention, mask):
    assert_as_defined("backward", attention, *make_inputs("cuda", mask))
    assert_served(forward=1, backward=1, copies=None)


@either_device
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("order", ["backward", "vmap of grad", "grad of vmap"])
@pytest.mark.parametrize("head_dim", [64, 520])
def test_gradients_in_any_order(attention, device, mask, order, head_dim):
    assert_as_defined(order, attention, *make_inputs(device, mask, head_dim))


@either_device
def test_any_input_may_be_shared_or_mapped_along_any_dim(attention, device):
    whole, _ = make_inputs(device, "one each")
    for in_dims in itertools.product((None, 2), repeat=4):
        if any(in_dims):
            pairs = zip(whole, in_dims, strict=True)
            inputs = [t[0] if dim is None else t.movedim(0, dim) for t, dim in pairs]
            assert_as_defined("backward", attention, inputs, in_dims)


@either_device
def test_nested_vmap_with_grouped_heads(attention, device):
    def grouped(q, k, v, mask):
        return attention(q, k[:1], v[:1], mask, enable_gqa=True)

    inputs, in_dims = make_inputs(device, "one of two dims for all")
    exact = torch.vmap(
        torch.vmap(lambda q, k, v, m: definition(q, k[:1], v[:1], m), in_dims), in_dims
    )
    result = torch.vmap(torch.vmap(grouped, in_dims), in_dims)(*inputs)
    torch.testing.assert_close(result.double(), exact(*inputs), atol=0.02, rtol=0.02)


@either_device
@pytest.mark.usefixtures("lenient")
def test_dropout_follows_vmaps_randomness(device):
    def attend(x):
        return tilewave.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    same = make_inputs(device)[0][0][:1].expand(3, -1, -1, -1, -1)
    assert not torch.equal(*torch.vmap(attend, randomness="different")(same)[:2])
    assert torch.equal(*torch.vmap(attend, randomness="same")(same)[:2])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(attend)(same)
