"""Which layers `fuse` recognises, and that those which only look alike are left alone."""

from functools import cached_property

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewave
from fusing import Calls, assert_fused_is_as_accurate, assert_left_alone
from layer_forms import (
    ACTIVATIONS,
    MLPS,
    NORMS,
    ROTARIES,
    WIDTH,
    Layer,
    caller_of,
    heads_and_tables,
    rows,
    unit,
    whole,
)
from tilewave._fuse import symbols
from tilewave._fuse.guards import Guards
from tilewave._fuse.sandbox import Sandbox
from tilewave._internals.attention import FakeTensor

pytestmark = pytest.mark.kernels
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
ALL_FORMS = {
    **{f"norm {name}": (form, False) for name, form in NORMS.items()},
    **{f"activation {name}": (form, False) for name, form in ACTIVATIONS.items()},
    **{f"mlp {name}": (form, True) for name, form in MLPS.items()},
}
every_form = pytest.mark.parametrize(("formula", "projections"), ALL_FORMS.values(), ids=ALL_FORMS)


@every_form
@every_dtype
def test_a_form_is_fused(device, formula, projections, dtype):
    layer = Layer(formula, projections=projections).to(device, dtype)
    assert_fused_is_as_accurate(layer, rows(device, dtype=dtype))


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_form_is_fused_with_float32_weights_under_autocast(formula, projections, dtype):
    layer = Layer(formula, projections=projections).cuda()
    assert_fused_is_as_accurate(layer, rows("cuda", dtype=dtype), autocast=True)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs autocast's rules for CUDA")
@pytest.mark.parametrize("formula", [*NORMS.values(), *ACTIVATIONS.values()])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32])
def test_a_symbol_has_the_dtype_that_autocast_gives(formula, weights):
    layer, card = Layer(formula).to(weights), torch.device("cuda", 0)
    trace = symbols.Trace(card, torch.bfloat16, size=3)
    x = trace.source(torch.bfloat16, 3, WIDTH, hidden=2)
    traced = Sandbox(trace, layer, Guards()).call(
        Layer.forward.__dict__.get("__wrapped__", Layer.forward), [x], {}
    )

    mode = torch._subclasses.FakeTensorMode()

    def fake(*shape, dtype):
        return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), card)

    layer._parameters.update(w=fake(WIDTH, dtype=weights), v=fake(WIDTH, dtype=weights))
    torch.set_autocast_enabled("cuda", True)
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        assert traced.dtype is layer(fake(2, 3, WIDTH, dtype=torch.bfloat16)).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("make", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("affine", [True, False])
def test_torchs_own_norms_are_fused(device, make, affine):
    norm = make(WIDTH, elementwise_affine=affine).to(device, torch.bfloat16)
    assert_fused_is_as_accurate(norm, (rows(device) * 1e-3).detach().requires_grad_())


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_a_norm_of_transposed_heads_keeps_their_layout(device, name):
    norm = Layer(NORMS[name]).to(device, torch.bfloat16)
    assert_fused_is_as_accurate(norm, rows(device, 2, 7, 3, WIDTH).transpose(1, 2))


@pytest.mark.parametrize("name", ["llama", "olmo", "gemma"])
def test_a_norm_rounds_where_its_own_code_does(device, name):
    norm, x = Layer(NORMS[name]).to(device, torch.bfloat16), rows(device, 64, WIDTH)
    stock = norm(x)
    with tilewave.fuse(norm):
        assert (norm(x) != stock).float().mean() < 0.005


def test_a_small_weight_survives_its_offset(device):
    norm = Layer(NORMS["gemma"]).to(device)
    norm.w.data = torch.full_like(norm.w, 0.002).bfloat16()
    x = rows(device, dtype=torch.float32)
    with tilewave.fuse(norm):
        torch.testing.assert_close(norm(x), unit(x, norm.eps) * (1 + norm.w.float()))


@pytest.mark.parametrize("function", ROTARIES, ids=lambda function: function.__name__)
@pytest.mark.parametrize("tables", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_rotary_embedding_is_fused(device, function, tables, batch):
    inputs = heads_and_tables(device, ROTARIES[function], tables=tables, batch=batch)
    assert_fused_is_as_accurate(caller_of(function), *inputs, calls=2)


def test_trained_tables_get_their_gradient(device):
    q, k, cos, sin = heads_and_tables(device)
    assert "trained" in assert_left_alone(caller_of(whole), q, k, cos.requires_grad_(), sin)


def test_a_reflection_is_left_alone(device):
    def reflects(q, k, cos, sin):
        return tuple(
            x * cos[:, None] + torch.cat(x.chunk(2, -1)[::-1], -1) * sin[:, None] for x in (q, k)
        )

    assert "reflects" in assert_left_alone(caller_of(reflects), *heads_and_tables(device))


def test_a_subclass_that_calls_its_base_is_fused(device):
    class InFloat32(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.float()).type(x.dtype)

    assert_fused_is_as_accurate(InFloat32(WIDTH).to(device), rows(device))


def test_an_activation_is_contiguous_if_its_code_makes_it_so(device):
    layer = Layer(lambda self, x: (x * torch.sigmoid(x)).contiguous()).to(device)
    assert_fused_is_as_accurate(layer, rows(device).transpose(0, 1))


def test_a_forward_whose_inner_function_is_compiled_is_left_alone(cpu, fresh_compiler):
    class Model(nn.Module):
        def forward(self, x):
            x = torch.compile(lambda x: torch.cos(x) * WIDTH, backend="eager", fullgraph=True)(x)
            return F.cross_entropy(x[0], torch.arange(5))

    assert "defines functions" in assert_left_alone(Model(), rows(cpu))


@pytest.mark.parametrize("by_identity", [False, True])
def test_a_forward_that_compares_functions_takes_its_branch(cpu, by_identity):
    class ByValue(nn.Module):
        def forward(self, x):
            return F.cross_entropy(x[0], torch.arange(5)) * (
                2 if self.loss == F.cross_entropy else 1
            )

    class ByIdentity(nn.Module):
        def forward(self, x):
            return F.cross_entropy(x[0], torch.arange(5)) * (
                2 if self.loss is F.cross_entropy else 1
            )

    model = (ByIdentity if by_identity else ByValue)()
    model.loss = F.cross_entropy
    assert_fused_is_as_accurate(model, rows(cpu), calls=int(not by_identity))


def test_a_list_compares_as_it_would(cpu):
    layer = Layer(lambda self, x: unit(x, 1e-6 if self.options == ["small"] else 0.1))
    layer.options = ["small"]
    assert_fused_is_as_accurate(layer, rows(cpu, dtype=torch.float32))


def test_code_that_asks_for_a_submodules_dtype_gets_the_real_one(cpu):
    def formula(self, x):
        y = self.c(self.f(self.a(x)) * self.b(x))
        return y if y.dtype == x.dtype else y.to(x.dtype)

    layer = Layer(formula, projections=True).bfloat16()
    layer.c.register_forward_hook(lambda module, inputs, y: y.float())
    with tilewave.fuse(layer):
        assert layer(rows(cpu)).dtype is torch.bfloat16


def test_a_cached_property_is_not_computed_early(cpu):
    class Scale(Layer):
        scale = cached_property(lambda self: self.w.detach().exp())

    layer = Scale(lambda self, x: x * self.scale)
    assert "which is computed" in str(tilewave.fuse(layer))
    assert "scale" not in vars(layer)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x)
    backward = staticmethod(lambda context, grad: -grad)


def without_a_gradient(self, x):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    return x * scale


def in_place(self, x):
    x = unit(x, self.eps).to(x.dtype)
    x *= self.w.float()
    return x


def on_failure(self, x):
    try:
        return self.w * unit(x, self.eps).clamp(-1, 1)
    except Exception:
        return self.w * unit(x, self.eps)


LOOK_ALIKES = {
    "eps outside the root": lambda self, x: x / (x.float().pow(2).mean(-1, True).sqrt() + 1e-8),
    "a sum for the mean": lambda self, x: x * torch.rsqrt(x.pow(2).sum(-1, True) + self.eps),
    "a mean over tokens": lambda self, x: x * torch.rsqrt(x.pow(2).mean(1, True) + self.eps),
    "only the scale": lambda self, x: torch.rsqrt(x.pow(2).mean(-1, True) + self.eps),
    "an unbiased variance": lambda self, x: (x - x.mean(-1, True)) / x.var(-1, keepdim=True).sqrt(),
    "a hair larger": lambda self, x: unit(x, self.eps) * self.w * 1.00001,
    "a far clamp": lambda self, x: unit(x.clamp(-1e30, 1e30), self.eps),
    "a detached scale": lambda self, x: x * torch.rsqrt(x.detach().pow(2).mean(-1, True)),
    "a scale of .data": lambda self, x: x * torch.rsqrt(x.data.pow(2).mean(-1, True)),
    "a scale without a gradient": without_a_gradient,
    "a backward of its own": lambda self, x: unit(Reversal.apply(x), self.eps),
    "through float16": lambda self, x: unit(x, self.eps).to(torch.float16).to(x.dtype),
    "other at great length": lambda self, x: unit(x, 1e-6 if x.shape[1] < 10**6 else 1e-5),
    "other at one length": lambda self, x: unit(x, 1e-5 if x.size(1) == 77 else 1e-6),
    "only the first rows": lambda self, x: unit(x[:, :1000], self.eps),
    "other without grad": lambda self, x: unit(x, 1e-6 if torch.is_grad_enabled() else 1e-5),
    "other by type": lambda self, x: unit(x, 1e-6 if isinstance(x, torch.Tensor) else 1e-5),
    "other by class": lambda self, x: unit(x, 1e-6 if self.__class__.__name__ == "Layer" else 0.1),
    "other by identity": lambda self, x: unit(x, 1e-6 if self.formula is self.formula else 0.1),
    "in place": in_place,
    "on failure": on_failure,
    "another swish": lambda self, x: x * torch.sigmoid(1.7 * x),
    "another cubic": lambda self, x: x * 0.5 * (1 + torch.tanh(0.7978845 * (x + 0.045 * x**3))),
    "a far step": lambda self, x: x * torch.sigmoid(x) * torch.sigmoid(1e6 - x),
}


@pytest.mark.parametrize("formula", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_is_left_alone(cpu, formula):
    report = assert_left_alone(Layer(formula).bfloat16(), rows(cpu))
    assert "Fused: nothing\nLeft:\n  1 x Layer: " in report


MLP_LOOK_ALIKES = {
    "relu": lambda self, x: self.c(F.relu(self.a(x)) * self.b(x)),
    "a sigmoid for the gate": lambda self, x: self.c(torch.sigmoid(self.a(x)) * self.b(x)),
    "one added to up": lambda self, x: self.c(self.f(self.a(x)) * (self.b(x) + 1)),
    "used twice": lambda self, x: (self.c(h := self.f(self.a(x)) * self.b(x)), self.c(h))[1],
    "a scaled result": lambda self, x: self.c(self.f(self.a(x)) * self.b(x)) * 0.5,
    "a residual": lambda self, x: x + self.c(self.f(self.a(x)) * self.b(x)),
}


@pytest.mark.parametrize("formula", MLP_LOOK_ALIKES.values(), ids=MLP_LOOK_ALIKES)
def test_a_look_alike_of_an_mlp_is_left_alone(cpu, formula):
    assert_left_alone(Layer(formula, projections=True).bfloat16(), rows(cpu))


seen, count = [], 0


def counts_in_a_global(self, x):
    global count
    count += 1
    return unit(x, self.eps)


def counts_in_an_attribute(self, x):
    self.calls += 1
    return unit(x, self.eps)


@pytest.mark.parametrize(
    "formula",
    [
        counts_in_a_global,
        counts_in_an_attribute,
        lambda self, x: unit(seen.append(1) or x, self.eps),
        lambda self, x: unit(self.kept.append(1) or x, self.eps),
        lambda self, x: unit(print("once") or x, self.eps),
    ],
)
def test_a_side_effect_happens_once_for_each_call(cpu, formula, capsys):
    layer = Layer(formula)
    layer.calls, layer.kept, before = 0, [], count + len(seen)
    with tilewave.fuse(layer):
        layer(rows(cpu))
    printed = capsys.readouterr().out.count("once")
    assert count + len(seen) - before + layer.calls + len(layer.kept) + printed == 1


def test_a_call_on_the_cpu_is_handed_back_and_is_no_error_in_strict_mode():
    assert "device cpu" in assert_left_alone(Layer(NORMS["llama"]), rows("cpu"))
    assert tilewave.stats()["layers"] == {"served": 0, "handed_back": 1}


def test_other_inputs_are_handed_back(device):
    class Subclass(torch.Tensor):
        pass

    norm = Layer(NORMS["no weight"]).to(device)
    x = rows(device, WIDTH, WIDTH)
    for other in (x.double(), x.T, x[0], x.as_subclass(Subclass)):
        stock = norm(other)
        with tilewave.fuse(norm):
            calls = Calls()
            out = norm(other)
        assert (calls.fused, calls.reasons.total()) == (0, 1)
        assert type(out) is type(stock)
        assert torch.equal(out, stock)


def test_a_users_own_cross_entropy_is_fused(device):
    class Model(nn.Module):
        def forward(self, logits, **options):
            labels = torch.arange(15, device=device) - 1
            return F.cross_entropy(logits.view(-1, WIDTH), labels, ignore_index=-1, **options)

    model = Model()
    assert_fused_is_as_accurate(model, rows(device))
    for options in {"label_smoothing": 0.1}, {"weight": rows(device, WIDTH).detach().abs()}:
        stock = model(x := rows(device), **options)
        with tilewave.fuse(model) as fusion:
            assert torch.equal(model(x, **options), stock)
        assert next(iter(options)) in str(fusion)


@pytest.mark.parametrize("bias", [False, True])
def test_an_odd_head_gives_dense_logits(device, small_heads, bias):
    head = nn.Linear(16, 4099, bias=bias).to(device, torch.bfloat16)
    assert_fused_is_as_accurate(head, rows(device, 2, 21, 16))
