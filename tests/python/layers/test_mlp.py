"""An MLP whose projections are bare linear layers is one operator, which does not call them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import differentiating
import tilewave
from differentiating import check, first_gradients, leaves_of
from fusing import relative_error
from layer_forms import MLPS, WIDTH, Columns, Layer, rows, spelt_out
from memory import peak_bytes

pytestmark = pytest.mark.kernels


def mlp_of(device, form="llama", projection=nn.Linear, dtype=torch.float32):
    torch.manual_seed(0)
    layer = Layer(MLPS.get(form, form), projections=True)
    for name in "a", "b", "c", "half_c":
        stock = getattr(layer, name)
        setattr(layer, name, projection(stock.in_features, stock.out_features))
    layer.to(device, dtype)
    layer(rows(device, dtype=dtype)).sum().backward()
    for each in layer.parameters():
        each.requires_grad_(each.grad is not None).grad = None
    return layer


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def is_whole(out):
    return "Mlp" in out.grad_fn.name()


@pytest.fixture(params=["float32", "bfloat16", "autocast"])
def precision(request, autocast):
    """The dtype of the weights and the input, and the scope of a call."""
    dtype = torch.bfloat16 if request.param == "bfloat16" else torch.float32
    return dtype, autocast if request.param == "autocast" else nullcontext


def check_whole(layer, x, scope, differentiate=first_gradients):
    __tracebackhide__ = True
    with tilewave.fuse(layer), scope():
        assert is_whole(layer(x))
    assert check(layer, x, scope, differentiate) == 1


@pytest.mark.parametrize("projection", [nn.Linear, partial(nn.Linear, bias=False), Columns])
@pytest.mark.parametrize("form", MLPS)
def test_every_form(device, form, projection, precision):
    dtype, scope = precision
    check_whole(mlp_of(device, form, projection, dtype), rows(device, dtype=dtype), scope)


@pytest.mark.parametrize("shape", [(7,), (1, 1), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("projection", [nn.Linear, Columns])
def test_any_rank(device, shape, projection):
    x = rows(device, *shape, WIDTH, dtype=torch.float32)
    check_whole(mlp_of(device, projection=projection), x, nullcontext)


def test_any_operand_may_be_frozen(device, precision):
    dtype, scope = precision
    layer, x = mlp_of(device, dtype=dtype), rows(device, dtype=dtype)
    leaves = leaves_of(layer, x)
    for wanted in *(1 << index for index in range(len(leaves))), *range(3, 2 ** len(leaves), 11):
        for index, each in enumerate(leaves):
            each.requires_grad_(bool(wanted >> index & 1))
        check_whole(layer, x, scope)


@pytest.mark.parametrize("form", ["llama", "joined", "plain"])
@pytest.mark.parametrize(
    "way",
    [
        differentiating.one_at_a_time,
        differentiating.second_derivatives,
        differentiating.under_a_dispatch_mode,
        differentiating.batched,
    ],
)
def test_other_ways_to_differentiate(device, form, way, precision):
    dtype, scope = precision
    check_whole(mlp_of(device, form, dtype=dtype), rows(device, dtype=dtype), scope, way)


@pytest.mark.gpu
@pytest.mark.parametrize("scope", [nullcontext, partial(torch.autocast, "cuda", torch.bfloat16)])
def test_compiled_autograd(scope):
    x = rows("cuda", dtype=torch.float32)
    check_whole(mlp_of("cuda"), x, scope, differentiating.by_compiled_autograd)


def test_in_float32_second_derivatives_are_exact(device):
    layer, x = mlp_of(device), rows(device, dtype=torch.float32)
    stock = differentiating.second_derivatives(layer(x), leaves_of(layer, x))
    with tilewave.fuse(layer):
        fused = differentiating.second_derivatives(layer(x), leaves_of(layer, x))
    assert max(map(relative_error, fused, stock)) < 1e-5


def test_a_dropout_may_follow(device):
    layer = mlp_of(device, lambda self, x: self.f(self.c(spelt_out(self.a(x)))))
    layer.f, x = nn.Dropout(0.5), rows(device, dtype=torch.float32)

    def seeded(layer, x):
        torch.manual_seed(1)
        return layer(x)

    with tilewave.fuse(layer):
        assert "Mlp" in layer(x).grad_fn.next_functions[0][0].name()
    assert check(layer, x, nullcontext, call=seeded) == 1


def look_alike(forward):
    return type("Projection", (nn.Linear,), {"forward": forward})


CALLED = []
LOOK_ALIKES = {
    "scaled": lambda self, x: F.linear(x, self.weight, self.bias) * 2,
    "a scaled weight": lambda self, x: F.linear(x, 2 * self.weight, self.bias),
    "a detached weight": lambda self, x: F.linear(x, self.weight.detach(), self.bias) + self.bias,
    "a detached input": lambda self, x: F.linear(x.detach(), self.weight, self.bias),
    "mixed rows": lambda self, x: F.linear(x.view(5, 3, -1), self.weight, self.bias).view(3, 5, -1),
    "a side effect": lambda self, x: CALLED.append(1) or F.linear(x, self.weight, self.bias),
    "by length": lambda self, x: F.linear(x, self.weight, self.bias if x.size(1) > 4 else None),
}


@pytest.mark.parametrize("forward", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_projection_that_does_more_is_called(cpu, forward):
    layer, x = mlp_of(cpu, projection=look_alike(forward)), rows(cpu, dtype=torch.float32)
    with tilewave.fuse(layer):
        out = layer(x)
    assert not is_whole(out)
    torch.testing.assert_close(out, layer(x))


def test_a_projection_that_leaves_out_its_bias_gets_none(cpu):
    layer = mlp_of(cpu, projection=look_alike(lambda self, x: F.linear(x, self.weight)))
    check_whole(layer, rows(cpu, dtype=torch.float32), nullcontext)


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is F.linear else result


def doubled(self, x):
    return 2 * F.linear(x, self.weight, self.bias)


def put(layer, name, tensor):
    delattr(layer, name)
    setattr(layer, name, tensor)


CHANGES = {
    "a hook": lambda c: c.register_forward_hook(lambda module, x, y: 2 * y),
    "a hook before": lambda c: c.register_forward_pre_hook(lambda module, xs: 2 * xs[0]),
    "a backward hook": lambda c: c.register_full_backward_hook(lambda module, g, _: (-g[0],)),
    "a forward of its own": lambda c: setattr(c, "forward", partial(doubled, c)),
    "another class": lambda c: setattr(c, "__class__", look_alike(doubled)),
    "a parametrisation": lambda c: parametrize.register_parametrization(c, "weight", nn.Tanh()),
    "a call of its own": lambda c: setattr(c, "_call_impl", partial(doubled, c)),
    "a subclass": lambda c: put(c, "weight", c.weight.detach().as_subclass(Subclass)),
    "a strided weight": lambda c: put(c, "weight", nn.Parameter(c.weight.T.contiguous().T)),
    "a bias that broadcasts": lambda c: put(c, "bias", nn.Parameter(c.bias[:1])),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("name", ["a", "c"])
def test_a_projection_that_changes_later_is_called(device, change, name):
    layer, x = mlp_of(device), rows(device, dtype=torch.float32)
    with tilewave.fuse(layer):
        assert is_whole(layer(x))
        change(getattr(layer, name))
        out = layer(x)
    assert not is_whole(out)
    results = [(y, *first_gradients(y, leaves_of(layer, x))) for y in (out, layer(x))]
    assert max(map(relative_error, *results)) < 1e-5


def test_a_patch_of_linear_is_not_bypassed(cpu, monkeypatch):
    layer, x, stock = mlp_of(cpu), rows(cpu, dtype=torch.float32), F.linear
    with tilewave.fuse(layer):
        assert is_whole(layer(x))
        monkeypatch.setattr(F, "linear", lambda *args: 2 * stock(*args))
        out = layer(x)
    torch.testing.assert_close(out, layer(x))


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_a_patch_of_every_modules_call_is_not_bypassed(cpu, monkeypatch, name):
    layer, x, stock = mlp_of(cpu), rows(cpu, dtype=torch.float32), getattr(nn.Module, name)
    with tilewave.fuse(layer):
        assert is_whole(layer(x))
        monkeypatch.setattr(nn.Module, name, lambda *args: 2 * stock(*args))
        out = layer(x)
    torch.testing.assert_close(out, layer(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_projection_may_become_a_traced_module(cpu):
    layer, x = mlp_of(cpu), rows(cpu, dtype=torch.float32)
    expected = layer(x)
    with tilewave.fuse(layer):
        layer(x)
        layer.b = torch.jit.trace(layer.b, x)
        torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_unusual_mlp_leaves_the_others_of_its_class_whole(cpu, change):
    first, second, x = mlp_of(cpu), mlp_of(cpu), rows(cpu, dtype=torch.float32)
    change(first.a)
    with tilewave.fuse(first), tilewave.fuse(second):
        assert [is_whole(first(x)), is_whole(second(x))] == [False, True]


def test_a_recomputation_is_fused_within_a_dual_level(cpu):
    layer, x = mlp_of(cpu), rows(cpu, dtype=torch.float32)
    with tilewave.fuse(layer):
        out = checkpoint(layer, x, use_reentrant=False)
        with torch.autograd.forward_ad.dual_level():
            (grad,) = first_gradients(out, [x])
    assert relative_error(grad, first_gradients(layer(x), [x])[0]) < 1e-5


def test_a_mismatch_raises_pytorchs_own_error(device):
    layer = mlp_of(device)
    with tilewave.fuse(layer), pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(rows(device, 3, 5, 40, dtype=torch.float32))


def test_a_frozen_mlps_input_and_its_result_may_change_in_place(device):
    def residual(layer, x):
        x = x * 1
        x += layer(x).mul_(2)
        return x

    layer = mlp_of(device).requires_grad_(False)
    assert check(layer, rows(device, dtype=torch.float32), nullcontext, call=residual) == 1


def test_a_weight_that_is_changed_in_place_is_noticed(device):
    layer = mlp_of(device)
    with tilewave.fuse(layer):
        out = layer(rows(device, dtype=torch.float32))
    with torch.no_grad():
        layer.c.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_backward_pass_has_the_weights_from_before_an_assignment_to_data(device):
    def after_an_update(out, leaves):
        before = [each.data for each in leaves]
        for each in leaves:
            each.data = 2 * each.data
        results = first_gradients(out, leaves)
        for each, data in zip(leaves, before, strict=True):
            each.data = data
        return results

    check_whole(mlp_of(device), rows(device, dtype=torch.float32), nullcontext, after_an_update)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_may_come_between_a_checkpoint_and_its_recomputation(device, reentrant):
    layer, x = mlp_of(device), rows(device, dtype=torch.float32)
    expected = first_gradients(layer(x), [x])[0]
    with tilewave.fuse(layer):
        out = checkpoint(layer, x, use_reentrant=reentrant)
        layer.a.register_forward_hook(lambda *_: None)
        out.square().sum().backward()
    assert relative_error(x.grad, expected) < 1e-5


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("watcher", ["hook", "mode", "meter"])
def test_a_checkpoints_passes_may_be_watched_apart(device, watcher, is_first):
    layer, x = mlp_of(device), rows(device, dtype=torch.float32)
    expected = first_gradients(layer(x), leaves_of(layer, x))
    watch = {
        "hook": lambda: layer.a.register_forward_hook(lambda *_: None),
        "mode": Passing,
        "meter": lambda: tilewave.FlopMeter(layer),
    }[watcher]
    with tilewave.fuse(layer):
        with watch() if is_first else nullcontext():
            out = checkpoint(layer, x, use_reentrant=False)
        with nullcontext() if is_first else watch():
            results = first_gradients(out, leaves_of(layer, x))
    assert is_whole(out) != is_first
    assert max(map(relative_error, results, expected)) < 1e-5


REENTRANT, PLAIN = (partial(checkpoint, use_reentrant=each) for each in (True, False))


def once_with_a_hook(layer, x):
    x = layer(x)
    with layer.a.register_forward_hook(lambda *call: 2 * call[2]):
        return layer(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: REENTRANT(partial(PLAIN, layer), x),
        lambda layer, x: REENTRANT(once_with_a_hook, layer, x),
        lambda layer, x: PLAIN(once_with_a_hook, layer, x),
        lambda layer, x: PLAIN(layer, x.transpose(0, 1)),
        lambda layer, x: PLAIN(lambda x: (x.sin(), layer(x)), x)[0] + layer(x),
    ],
    ids=["nested", "reentrant with a hook", "with a hook", "strided", "entered early"],
)
def test_each_call_in_a_checkpoint_is_recomputed_as_it_ran(device, call):
    results = []
    for scope in nullcontext, tilewave.fuse:
        # With a bias, PyTorch's own layers save other tensors once the input is contiguous.
        layer = mlp_of(device, projection=partial(nn.Linear, bias=False))
        x = rows(device, dtype=torch.float32)
        # As on a GPU, another thread runs the backward pass.
        with scope(layer), ThreadPoolExecutor(1) as pool:
            for _ in range(2):
                with torch.autograd.graph.save_on_cpu(pin_memory=True):
                    loss = call(layer, x).square().sum()
                pool.submit(loss.backward).result()
        results.append([each.grad for each in leaves_of(layer, x)])
    assert max(map(relative_error, *results)) < 1e-4


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_checkpoint_does_not_recompute_the_down_projection(device, is_frozen):
    layer, x = mlp_of(device).requires_grad_(not is_frozen), rows(device, dtype=torch.float32)
    phases = []
    for scope in nullcontext, tilewave.fuse:
        with scope(layer), tilewave.FlopMeter() as meter:
            out = checkpoint(layer, x, use_reentrant=False)
            out.sum().backward()
        phases.append(meter.to_dict()["region"]["by_phase"])
    assert is_whole(out)
    assert phases[0] == phases[1]


def test_the_meter_still_names_each_projection(device):
    layer, x, reports = mlp_of(device), rows(device, dtype=torch.float32), []
    for scope in nullcontext, tilewave.fuse:
        for model in (layer,), ():
            with scope(layer), tilewave.FlopMeter(*model) as meter:
                layer(x).sum().backward()
            region = meter.to_dict()["region"]
            reports.append({name: region.get(name) for name in ("by_phase", "by_module")})
    assert reports[0]["by_module"]
    assert reports[:2] == reports[2:]


@pytest.mark.gpu
def test_the_activations_result_is_not_kept():
    layer, x = mlp_of("cuda", dtype=torch.bfloat16), rows("cuda", 4096, WIDTH)

    def peak(layers):
        return peak_bytes(lambda: [layer(x) for _ in range(layers)])

    with tilewave.fuse(layer):
        peak(1)
        assert peak(3) - peak(2) == (2 + 2 + 1) * x.nbytes  # gate(x), up(x) and the result.
