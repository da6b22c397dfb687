"""Linear layers with float32 weights under autocast, alone and sharing an input."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import tilewave
from differentiating import (
    batched,
    by_compiled_autograd,
    check,
    first_gradients,
    in_two_passes,
    leaves_of,
    one_at_a_time,
    second_derivatives,
    under_a_dispatch_mode,
)
from fusing import Calls, relative_error
from tilewave._fuse.linear import sharing_inputs

pytestmark = pytest.mark.kernels


class Gated(nn.Module):
    """At this width its projections are called one by one. test_mlp.py has the other case."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(24, 36), nn.Linear(24, 36, bias=False)
        self.down = nn.Linear(36, 24)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.fixture
def layer(device):
    torch.manual_seed(0)
    return Gated().to(device)


def rows(device, *shape):
    return torch.randn(*shape or (3, 5), 24, device=device, requires_grad=True)


@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_any_rows(layer, device, autocast, shape):
    assert check(layer, rows(device, *shape), autocast) == 4


def test_gradients_are_not_rounded_to_16_bits(device, autocast):
    layer, x = nn.Linear(24, 40).to(device), rows(device, 64)
    grad = torch.randn(64, 40, device=device, dtype=torch.bfloat16)
    with tilewave.fuse(layer) as fusion, autocast():
        out = layer(x)
    assert "float32 projection: 1 x Linear" in str(fusion)
    narrow_x, narrow_weight = (each.detach().bfloat16().double() for each in (x, layer.weight))
    expected = grad.double() @ narrow_weight, grad.double().T @ narrow_x
    results = torch.autograd.grad(out, [x, layer.weight], grad)
    assert max(map(relative_error, results, expected)) < 1e-6


def test_any_input_may_be_frozen(layer, device, autocast):
    x = rows(device)
    leaves = leaves_of(layer, x)
    for wanted in range(1, 2 ** len(leaves), 3):
        for index, each in enumerate(leaves):
            each.requires_grad_(bool(wanted >> index & 1))
        check(layer, x, autocast)


@pytest.mark.parametrize("way", [one_at_a_time, second_derivatives, under_a_dispatch_mode, batched])
def test_other_ways_to_differentiate(layer, device, autocast, way):
    check(layer, rows(device), autocast, way)


def test_compiled_autograd(layer, device, autocast):
    def two(layer, x):
        return sharing_inputs(layer, lambda: layer.down(layer.gate(x) * layer.up(x)))

    check(layer, rows(device), autocast, by_compiled_autograd, two)


def test_checkpointing_and_a_weight_that_is_used_twice(layer, device, autocast):
    def twice(layer, x):
        return checkpoint(layer, x + layer(x), use_reentrant=False)

    assert check(layer, rows(device), autocast, call=twice) == 8


def save_products(context, operator, *args, **kwargs):
    is_product = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_checkpoint_recomputes_no_more_than_unfused(layer, device, autocast, is_selective):
    selective = {"context_fn": partial(create_selective_checkpoint_contexts, save_products)}
    flops = []

    def call(layer, x):
        return checkpoint(layer, x, use_reentrant=False, **selective if is_selective else {})

    def metered(out, leaves):
        with tilewave.FlopMeter() as meter:
            results = first_gradients(out, leaves)
        flops.append(meter.to_dict()["total"]["executed"])
        return results

    check(layer, rows(device), autocast, metered, call)
    assert flops[0] == flops[1]


@pytest.mark.parametrize("shape", [(7,), (3, 5)], ids=str)
def test_a_selective_checkpoint_notices_that_a_product_has_changed(layer, device, autocast, shape):
    context = partial(create_selective_checkpoint_contexts, save_products)

    def block(x):
        return layer.gate(x).mul_(3).sin()

    with tilewave.fuse(layer), autocast():
        out = checkpoint(block, rows(device, *shape), use_reentrant=False, context_fn=context)
    with pytest.raises(RuntimeError, match="has been mutated"):
        out.sum().backward()


def test_a_cast_is_shared_past_a_call_that_is_handed_back(layer, device, autocast):
    def three(layer, x):
        return sharing_inputs(layer, lambda: layer.up(x) * layer.gate(x) + layer.up(x))

    layer.gate.bias = nn.Parameter(layer.gate.bias.detach()[None])
    layer.down.requires_grad_(False)
    assert check(layer, rows(device), autocast, call=three) == 2


def test_a_zero_bubble_schedule_may_take_the_weights_gradients_later(layer, device, autocast):
    check(layer, rows(device), autocast, in_two_passes, call=lambda layer, x: layer(x * 1) * 1)


def test_a_strided_input_may_change_in_place(layer, device, autocast):
    def residual(layer, x):
        hidden = layer.down(layer.gate(x)).transpose(0, 1)
        hidden += layer.down(layer.up(hidden))
        return hidden

    check(layer, rows(device), autocast, call=partial(checkpoint, residual, use_reentrant=False))


def test_features_from_inference_mode(layer, device, autocast):
    with torch.inference_mode():
        x = torch.randn(5, 24, device=device)
    assert check(layer, x, autocast) == 4


def saved_inputs(layer, x, autocast):
    """How many 16-bit copies of x the backward pass keeps."""
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with tilewave.fuse(layer), autocast(), hooks:
        layer(x * 1)
    return len({each.data_ptr() for each in saved if each.shape == x.shape})


def test_projections_of_one_input_share_its_cast(layer, device, autocast):
    assert saved_inputs(layer, rows(device), autocast) == 1


def test_a_hook_may_change_the_input_between_two_projections(layer, device, autocast):
    def double(module, args):
        args[0].data.mul_(2)

    layer.up.register_forward_pre_hook(double)
    assert saved_inputs(layer, rows(device), autocast) == 2
    check(layer, rows(device), autocast, call=lambda layer, x: layer(x * 1))


def test_a_hook_on_the_input_sees_its_whole_gradient(layer, device, autocast):
    def hooked(layer, x):
        x = x * 1
        x.register_hook(lambda grad: grad.sign())
        return layer(x)

    x = rows(device, 2)
    with tilewave.fuse(layer), autocast():
        plain, signed = layer(x), hooked(layer, x)
    assert torch.equal(first_gradients(signed, [x])[0], first_gradients(plain, [x])[0].sign())


def test_the_meter_counts_the_same_products(layer, device, autocast):
    counts = []
    for each in copy.deepcopy(layer), layer:
        with tilewave.fuse(layer), tilewave.FlopMeter() as meter:
            with autocast():
                out = each(rows(device))
            out.sum().backward()
        report = meter.to_dict()["region"]
        counts.append({name: report[name] for name in ("by_phase", "executed")})
    assert counts[0] == counts[1]


def test_without_autocast_or_gradients_nothing_changes(layer, device, autocast):
    x = rows(device)
    with tilewave.fuse(layer.gate):
        calls = Calls()
        layer.gate(x)
        with autocast(), torch.no_grad():
            layer.gate(x)
    assert (calls.fused, calls.reasons) == (0, {})
