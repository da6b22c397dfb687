"""peft's LoRA layer, whose second product adds itself to the base layer's result."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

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
from fusing import Calls, assert_fused_is_as_accurate, assert_left_alone

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.kernels

BF16, FP32 = torch.bfloat16, torch.float32


def config(**options):
    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=["0"], **options)


def adapted(device, base=BF16, adapter=BF16, bias=True, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 40, bias, dtype=base))
    layer = peft.inject_adapter_in_model(config(**options), model)[0].to(device)
    layer.lora_A.to(adapter)
    layer.lora_B.to(adapter)
    return layer


def rows(device, dtype=BF16, shape=(3, 5)):
    return torch.randn(*shape, 24, device=device, dtype=dtype, requires_grad=True)


def seeded(layer, x):
    torch.manual_seed(1)
    return layer(x)


@pytest.fixture(params=["16-bit", "float32 adapter", "float32 adapter under autocast", "autocast"])
def case(request, device, autocast):
    """A layer, its input, and the scope of its forward pass."""
    base = FP32 if request.param == "autocast" else BF16
    layer = adapted(device, base, BF16 if request.param == "16-bit" else FP32)
    return layer, rows(device, base), autocast if "autocast" in request.param else nullcontext


def nothing_handed_back(*arguments, **options):
    calls = Calls()
    return check(*arguments, **options) > 0 and not calls.reasons


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, FP32), (torch.half,) * 2, (FP32, FP32)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(70,), (3, 50)], ids=str)
def test_as_accurate_as_pefts_own(device, dtypes, bias, shape):
    assert_fused_is_as_accurate(adapted(device, *dtypes, bias), rows(device, dtypes[0], shape))


@pytest.mark.parametrize(
    "way", [first_gradients, one_at_a_time, second_derivatives, under_a_dispatch_mode, batched]
)
def test_each_way_to_differentiate(case, way):
    assert nothing_handed_back(*case, way)


def test_compiled_autograd(device):
    assert nothing_handed_back(adapted(device), rows(device), nullcontext, by_compiled_autograd)


def test_any_operand_may_be_frozen(case):
    layer, x, _ = case
    leaves = [x, *layer.parameters()]
    for wanted in leaves:
        for each in leaves:
            each.requires_grad_(each is wanted)
        assert nothing_handed_back(*case)


def test_a_dropout_drops_the_same_elements(case):
    case[0].lora_dropout["default"] = nn.Dropout(0.5)
    assert nothing_handed_back(*case, call=seeded)


def test_the_result_may_change_in_place(case):
    assert nothing_handed_back(*case, call=lambda layer, x: layer(x).mul_(3))


def test_an_input_that_peft_widens_may_change_in_place(device, autocast):
    def overwriting(layer, x):
        out = layer(x := x * 1)
        x.data.zero_()
        return out

    layer = adapted(device, BF16, FP32)
    assert nothing_handed_back(layer, rows(device), autocast, call=overwriting)


def test_a_hook_on_the_base_layer_keeps_its_result(device):
    layer, x, kept = adapted(device), rows(device), []
    layer.base_layer.register_forward_hook(lambda _module, _inputs, out: kept.append(out))
    assert "hook" in assert_left_alone(layer, x)
    assert torch.equal(*kept)


def test_a_checkpoint_may_recompute_after_a_hook_was_added(case):
    layer = case[0]

    def under_a_hook(out, leaves):
        with layer.lora_B["default"].register_forward_hook(lambda *_: None):
            return first_gradients(out, leaves)

    assert check(*case, under_a_hook, partial(checkpoint, use_reentrant=False))


def test_a_selective_checkpoint_keeps_the_base_layers_product(case):
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    context = partial(create_selective_checkpoint_contexts, products)
    check(*case, call=partial(checkpoint, use_reentrant=False, context_fn=context))


def test_a_zero_bubble_schedule_may_take_the_weights_gradients_later(case):
    assert nothing_handed_back(*case, in_two_passes, call=lambda layer, x: layer(x * 1) * 1)


def test_later_changes_of_the_adapters_are_followed(device):
    layer, x = adapted(device), rows(device)
    layer.update_layer("other", 2, lora_alpha=8, config=config())
    layer.to(device, BF16)
    changes = [
        lambda: layer.set_adapter("other"),
        lambda: layer.set_scale("other", 0.25),
        lambda: layer.set_adapter(["default", "other"]),
        layer.merge,
        lambda: layer.enable_adapters(False),
    ]
    fused_calls = []
    for change in changes:
        change()
        with tilewave.fuse(layer):
            calls = Calls()
            fused = layer(x)
            fused_calls.append(calls.fused)
        torch.testing.assert_close(fused, layer(x), rtol=2**-6, atol=2**-6)
    assert fused_calls == [1, 1, 0, 0, 0]
    assert not layer.merged


@pytest.mark.parametrize(
    ("options", "reason"), [({"use_dora": True}, "DoRA"), ({"lora_bias": True}, "a bias")]
)
def test_other_adapters_are_left_to_peft(device, options, reason):
    assert reason in assert_left_alone(adapted(device, **options), rows(device))


def test_a_base_weight_of_a_subclass_may_have_saved_the_result(device):
    class Bounded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is not nn.functional.linear:
                return super().__torch_function__(function, types, args, kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args).tanh()

    layer = adapted(device)
    weight = layer.base_layer.weight.data.as_subclass(Bounded)
    layer.base_layer.weight = nn.Parameter(weight, requires_grad=False)
    assert check(layer, rows(device), nullcontext) == 0


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64])
def test_other_dtypes_are_left_to_peft(device, dtype):
    layer, x = adapted(device, dtype, dtype), rows(device, dtype)
    weight = layer.lora_B["default"].weight
    expected = torch.autograd.grad(layer(x).abs().sum(), weight)
    with tilewave.fuse(layer):
        torch.testing.assert_close(torch.autograd.grad(layer(x).abs().sum(), weight), expected)


@pytest.mark.parametrize("name", ["base_layer", "lora_A.default", "lora_B.default"])
def test_a_parametrization_runs_as_often_as_under_peft(device, name):
    layer, x, calls, counts = adapted(device), rows(device), [], []
    counter = nn.Identity()
    counter.register_forward_hook(lambda *_: calls.append(None))
    nn.utils.parametrize.register_parametrization(layer.get_submodule(name), "weight", counter)
    for is_fused in False, True:
        with tilewave.fuse(layer) if is_fused else nullcontext():
            calls.clear()
            layer(x)
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_an_adapter_on_an_odd_vocabulary_stays_a_head(device, small_heads):
    model = nn.Sequential(nn.Linear(24, 1027, dtype=BF16))
    layer = peft.inject_adapter_in_model(config(r=8), model)[0].to(device, BF16)

    def under_a_hook(out, leaves):
        with layer.base_layer.register_forward_hook(lambda *_: None):
            return first_gradients(out, leaves)

    call = partial(checkpoint, use_reentrant=False)
    assert check(layer, rows(device), nullcontext, under_a_hook, call)


def test_under_autocast_the_weights_gradient_keeps_float32(device, autocast):
    layer = adapted(device, BF16, FP32, lora_alpha=4)
    with tilewave.fuse(layer), autocast():
        out = layer(rows(device))
    (grad,) = torch.autograd.grad(out.float().square().sum(), layer.lora_B["default"].weight)
    assert not torch.equal(grad, grad.bfloat16().float())


def test_another_formula_in_pefts_code_is_left_to_it(device, monkeypatch):
    layer = adapted(device)
    monkeypatch.setattr(type(layer), "_cast_input_dtype", lambda self, x, dtype: x * 2)
    assert "one plain adapter" in assert_left_alone(layer, rows(device))


def test_the_meter_counts_the_same_products(case):
    layer, x, scope = case
    counts = []
    for is_fused in False, True:
        with tilewave.fuse(layer) if is_fused else nullcontext(), tilewave.FlopMeter() as meter:
            with scope():
                out = layer(x)
            first_gradients(out, leaves_of(layer, x))
        counts.append(meter.to_dict()["region"]["by_phase"])
    assert counts[0] == counts[1]
