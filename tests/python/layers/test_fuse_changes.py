"""What stays as it was when a model is fused, and what may change afterwards."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaForCausalLM, LlamaMLP

import layer_forms
import tilewave
from differentiating import GivesNone
from fusing import Calls, relative_error, results_of
from layer_forms import NORMS, ROTARIES, WIDTH, Layer, caller_of, heads_and_tables, rows, whole

pytestmark = pytest.mark.kernels


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(WIDTH)), 1e-6

    def forward(self, x):
        eps = self.eps if self.training else 10 * self.eps
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x):
        x = x if self.gate.training == self.training else -x
        return self.down(self.act(self.gate(x)) * self.up(x))


def block(device):
    torch.manual_seed(0)
    return nn.Sequential(Norm(), Mlp()).to(device)


def small_rows(device):
    """So small that eps matters."""
    return (rows(device, dtype=torch.float32) * 1e-3).detach().requires_grad_()


def fused_calls(model, x):
    calls = Calls()
    model(x)
    return calls.fused


def test_it_takes_effect_at_once_and_a_block_undoes_it(device):
    model, other, x = block(device), block(device), small_rows(device)
    with tilewave.fuse(model):
        with tilewave.fuse(model):
            assert fused_calls(model, x) == 2
        assert (fused_calls(model, x), fused_calls(other, x)) == (2, 0)
    assert fused_calls(model, x) == 0
    tilewave.fuse(model)
    gc.collect()
    assert fused_calls(model, x) == 2


def test_logits_is_true_or_false():
    with pytest.raises(TypeError, match="fuse: logits must be True or False, got None"):
        tilewave.fuse(torch.nn.Linear(2, 2), logits=None)


def test_only_a_module_can_be_fused():
    with pytest.raises(TypeError, match=r"fuse: model must be a torch\.nn\.Module, got str"):
        tilewave.fuse("model")


def test_nothing_is_stored_on_the_model_and_nothing_keeps_it_alive(cpu):
    model, x = block(cpu), small_rows(cpu)
    before = pickle.dumps(model), repr(model), inspect.getfullargspec(model[0].forward)
    state = torch.get_rng_state()
    fusion = tilewave.fuse(model)
    model(x)
    assert torch.equal(state, torch.get_rng_state())
    assert (pickle.dumps(model), repr(model), inspect.getfullargspec(model[0].forward)) == before
    twin = copy.deepcopy(model)
    twin[0].weight.data.zero_()
    assert not twin[0](x).any()
    kept = weakref.ref(model[0])
    del model
    gc.collect()
    assert kept() is None
    assert "norm: 1 x Norm" in str(fusion)


def test_a_parametrised_layer_is_freed(cpu):
    model = nn.utils.parametrizations.weight_norm(Norm(), dim=None)
    tilewave.fuse(model)
    model(rows(cpu, dtype=torch.float32))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_fused_model_can_still_be_traced_and_exported(cpu):
    model, x = block(cpu), small_rows(cpu)
    stock = model(x)
    with tilewave.fuse(model):
        for graph in torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module():
            assert torch.equal(graph(x), stock)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_fused_model_can_still_be_scripted(cpu):
    model, x = block(cpu), small_rows(cpu)
    stock = model(x)
    with tilewave.fuse(model):
        graphs = torch.jit.script(model), torch.jit.trace(model, x, check_trace=False)
        for graph in graphs:
            assert torch.equal(graph(x), stock)
    assert "looking at it raised" in str(tilewave.fuse(graphs[0]))


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x.flip(-1)


def doubles(module, inputs, out):
    return 2 * out


CHANGES = {
    "eps": lambda m: setattr(m[0], "eps", 1e-5),
    "a trained eps": lambda m: setattr(m[0], "eps", nn.Parameter(m[0].weight.new_tensor([1e-6]))),
    "eval": lambda m: m.eval(),
    "a new weight": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight.flip(0))),
    "a weight of one element": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight[:1])),
    "a parametrisation": lambda m: parametrize.register_parametrization(m[0], "weight", Doubled()),
    "a forward of its own": lambda m: setattr(m[0], "forward", torch.cos),
    "another activation": lambda m: setattr(m[1], "act", nn.GELU()),
    "an unknown activation": lambda m: setattr(m[1], "act", nn.Softplus()),
    "an activation's own forward": lambda m: setattr(m[1].act, "forward", F.relu),
    "an adapter": lambda m: setattr(m[1], "gate", Adapter(m[1].gate)),
    "a hook on the norm": lambda m: m[0].register_forward_hook(doubles),
    "a hook on a projection": lambda m: m[1].gate.register_forward_hook(doubles),
    "a hook on the activation": lambda m: m[1].act.register_forward_hook(doubles),
    "a hook before it": lambda m: m[1].act.register_forward_pre_hook(lambda _, xs: -xs[0]),
    "a hook behind it": lambda m: m[1].act.register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "a hook that broadcasts": lambda m: m[1].up.register_forward_hook(lambda _, x, y: y[..., :1]),
    "a hook that narrows": lambda m: m[1].up.register_forward_hook(lambda _, x, y: y.half()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_hook_added_later_runs_and_any_other_change_is_seen(device, change):
    model, stock, x = block(device), block(device), small_rows(device)
    tilewave.fuse(model)
    assert fused_calls(model, x) == 2
    change(model)
    change(stock)
    torch.testing.assert_close(results_of(model, x), results_of(stock, x), rtol=1e-3, atol=1e-3)


def test_a_submodule_runs_once_even_if_its_result_is_unexpected(cpu):
    model, called = block(cpu), []
    model[1].gate.register_forward_hook(lambda module, x, y: called.append(1) or y.half())
    with tilewave.fuse(model) as fusion:
        model(small_rows(cpu))
    assert called == [1]
    assert "unexpected" in str(fusion)


def test_a_global_hook_sees_every_module(cpu):
    model, seen = block(cpu), []
    tilewave.fuse(model)
    model(small_rows(cpu))
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(small_rows(cpu))
    assert set(seen) == set(model.modules())


@pytest.mark.parametrize("name", ["swapped", "function"])
def test_a_function_that_is_replaced_later_is_the_one_that_runs(cpu, name, monkeypatch):
    caller, inputs = caller_of(whole), heads_and_tables(cpu, dtype=torch.float32)
    with tilewave.fuse(caller):
        caller(*inputs)
        if name == "swapped":
            monkeypatch.setattr(layer_forms, "swapped", layer_forms.neighbours)
        else:
            inspect.unwrap(caller.forward).__globals__[name] = layer_forms.interleaved
        fused = caller(*inputs)
    torch.testing.assert_close(fused, caller(*inputs))


def test_an_attribute_that_keeps_changing_is_not_traced_for_ever(cpu):
    norm, x = Norm(), small_rows(cpu)
    with tilewave.fuse(norm) as fusion:
        for step in range(1, 40):
            norm.eps = step * 1e-6
            torch.testing.assert_close(norm(x), copy.copy(norm)(x))
    assert "keep changing" in str(fusion)


@pytest.mark.parametrize("reentrant", [False, True, "nested"])
def test_a_recomputation_takes_the_route_of_its_forward_pass(device, reentrant):
    model, x = block(device), small_rows(device)
    run = partial(checkpoint, model, use_reentrant=bool(reentrant))
    if reentrant == "nested":
        run = partial(checkpoint, run, use_reentrant=True)
    before = run(x).sum()
    with tilewave.fuse(model):
        inside = run(x).sum()
    after = run(x).sum()
    tilewave.fuse(model)
    for loss, expected in (inside, 2), (before, 0), (after, 0):
        calls = Calls()
        loss.backward()
        assert calls.fused == expected * (2 if reentrant == "nested" else 1)


def test_a_recomputation_is_handed_back_if_its_forward_pass_was(cpu):
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    model, x = block(cpu), small_rows(cpu)
    tilewave.fuse(model)
    assert fused_calls(model, x) == 2
    calls = Calls()
    with Mode():
        loss = checkpoint(model, x, use_reentrant=False).sum()
    loss.backward()
    assert (calls.fused, calls.reasons.total()) == (0, 5)  # With the three linear layers.


@pytest.mark.parametrize("is_forward_counted", [False, True])
def test_a_hook_on_an_activation_may_come_or_go_before_the_recomputation(
    device, is_forward_counted
):
    mlp = LlamaMLP(LlamaConfig(hidden_size=64, intermediate_size=32, num_attention_heads=1))
    mlp, x = mlp.to(device), torch.randn(5, 64, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(mlp(x).sum(), x)
    tilewave.fuse(mlp)
    scopes = [nullcontext, partial(FlopCounterMode, display=False)]
    for forward, backward in [scopes[::-1] if is_forward_counted else scopes] * 2:
        with forward():
            loss = checkpoint(mlp, x, use_reentrant=False).sum()
        with backward():
            loss.backward()
    torch.testing.assert_close(x.grad, 2 * expected)


@pytest.mark.usefixtures("small_heads")
@pytest.mark.parametrize("logits", [True, False])
def test_no_gradient_for_the_loss_is_none_for_every_weight(device, logits):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1031, num_hidden_layers=1, **sizes))
    model, tokens = model.to(device, torch.bfloat16), torch.arange(9, device=device)[None]
    with tilewave.enable(), tilewave.fuse(model, logits=logits):
        GivesNone.apply(model(tokens, labels=tokens).loss).backward()
    assert [name for name, each in model.named_parameters() if each.grad is not None] == []


class InPlace(nn.Module):
    """Its own code saves float32 copies, so it may change what its norm and its loss were given."""

    def __init__(self, reentrant):
        super().__init__()
        self.norm, self.reentrant, self.alias = Layer(NORMS["gemma"]), reentrant, None

    def residual(self, x):
        x = x * 2
        y = x + self.norm(x)
        if self.alias:
            self.alias(x).cos_()
        return y.sin()

    def forward(self, x):
        if self.reentrant is None:
            logits = self.residual(x)
        else:
            logits = checkpoint(self.residual, x, use_reentrant=self.reentrant)
        loss = F.cross_entropy(logits, torch.arange(len(x), device=x.device))
        if self.alias:
            self.alias(logits).mul_(4)
        return loss


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda x: x.data], ids=["detach", "data"])
def test_an_input_may_be_changed_in_place_in_any_step(device, reentrant, alias):
    model, x = InPlace(reentrant).to(device, torch.bfloat16), rows(device, 8, WIDTH)

    def gradient():
        x.grad = None
        model(x).backward()
        return x.grad

    stock = gradient()
    tilewave.fuse(model)
    for edit in None, None, alias:
        model.alias = edit
        calls = Calls()
        assert relative_error(gradient(), stock) < 0.03
        assert calls.fused >= 2


def assert_survives_the_same_edits(module, inputs):
    """Each operand is changed between the passes, through `.data`."""
    __tracebackhide__ = True
    operands = *inputs, *module.parameters()
    leaves = [each for each in operands if each.requires_grad]

    def gradients(edited=None):
        outputs = module(*inputs)
        loss = sum(
            y.float().cos().sum() for y in (outputs if type(outputs) is tuple else [outputs])
        )
        if edited is not None:
            edited.data.mul_(-2)
        found = torch.autograd.grad(loss, leaves, materialize_grads=True)
        if edited is not None:
            edited.data.div_(-2)
        return torch.cat([each.flatten().float() for each in found])

    stock = gradients()
    harmless = [each for each in operands if torch.equal(gradients(each), stock)]
    with tilewave.fuse(module):
        calls, fused = Calls(), gradients()
        assert all(torch.equal(gradients(each), fused) for each in harmless)
    assert calls.fused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", NORMS)
def test_a_norm_keeps_a_copy_of_whatever_the_models_code_does(device, form, dtype):
    layer = Layer(NORMS[form]).to(device, dtype)
    assert_survives_the_same_edits(layer, [rows(device, dtype=dtype)])


@pytest.mark.parametrize("tables", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("function", ROTARIES, ids=lambda function: function.__name__)
def test_a_rotary_embedding_keeps_a_copy_of_whatever_the_models_code_does(device, function, tables):
    inputs = heads_and_tables(device, ROTARIES[function], tables=tables)
    assert_survives_the_same_edits(caller_of(function), inputs)


PATCHED_FIRST = """
import torch, torch.nn.functional as F
linear, silu = F.linear, F.silu
F.linear = torch.no_grad()(lambda x, weight, bias=None: linear(x, weight.sign(), bias))
F.silu = lambda x, inplace=False: silu(x) + 1

import tilewave

class Gated(torch.nn.Linear):
    def forward(self, x, up):
        return F.silu(x) * up

print(tilewave.fuse(torch.nn.ModuleList([torch.nn.Linear(8, 8), Gated(8, 8)])))
"""


def test_a_function_that_was_patched_before_the_import_is_not_bypassed():
    done = subprocess.run([sys.executable, "-c", PATCHED_FIRST], capture_output=True, text=True)
    assert done.stdout.startswith("Fused: nothing"), done


def test_another_thread_may_go_on_training(cpu):
    model, x = block(cpu), small_rows(cpu)
    model(x)
    tilewave.fuse(model)

    def train():
        calls = Calls()
        checkpoint(model, x, use_reentrant=False).sum().backward()
        return calls.fused

    with ThreadPoolExecutor(1) as thread:
        assert train() == thread.submit(train).result() == 4


def test_another_model_does_not_disturb_a_selective_checkpoint(cpu):
    model, other, x = block(cpu), block(cpu), small_rows(cpu)
    saves_all = partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_SAVE
    )
    (stock,) = torch.autograd.grad(model(x).sum(), x)
    with tilewave.fuse(model), tilewave.fuse(other):
        for step in range(3):
            loss = checkpoint(model, x, use_reentrant=False, context_fn=saves_all).sum()
            if step == 1:
                other(x)
            torch.testing.assert_close(torch.autograd.grad(loss, x)[0], stock, rtol=1e-3, atol=1e-3)


def test_features_from_inference_mode_can_be_trained_on(device):
    norm = Layer(NORMS["llama"]).to(device, torch.bfloat16)
    with torch.inference_mode():
        x = rows(device).detach()
    stock = torch.autograd.grad(norm(x).sum(), norm.w)
    with tilewave.fuse(norm):
        torch.testing.assert_close(
            torch.autograd.grad(norm(x).sum(), norm.w), stock, rtol=0.02, atol=0.05
        )


def test_transforms_and_second_derivatives_work(device):
    model, x = block(device), rows(device, dtype=torch.float32)

    def derivatives():
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            dual = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return (
            torch.autograd.grad(grad.square().sum(), (x, model[0].weight)),
            tangent,
            torch.vmap(torch.func.grad(lambda row: model(row).sum()))(x),
            torch.autograd.functional.jacobian(model, x[0, :2], vectorize=True),
        )

    stock = derivatives()
    with tilewave.fuse(model):
        torch.testing.assert_close(derivatives(), stock, rtol=1e-4, atol=1e-4)


def test_a_compiled_model_has_the_graph_that_it_had(cpu, fresh_compiler):
    graphs = []
    model, x = block(cpu), small_rows(cpu)

    def run():
        torch.compiler.reset()
        backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
        return torch.compile(model, backend=backend, fullgraph=True)(x)

    stock = run()
    with tilewave.fuse(model):
        assert torch.equal(run(), stock)
    first, second = ([node.target for node in g.graph.nodes if "call" in node.op] for g in graphs)
    assert first == second


def test_the_result_says_that_compiled_code_is_not_fused(cpu):
    with tilewave.fuse(torch.compile(block(cpu))) as fusion:
        assert "OptimizedModule: it is compiled" in str(fusion)


def test_the_meters_count_the_same(device, small_heads):
    model = nn.Sequential(block(device), nn.Linear(WIDTH, 4099)).to(device, torch.bfloat16)
    x = rows(device, 20, WIDTH)

    def counts():
        with tilewave.FlopMeter() as meter:
            model(x).sum().backward()
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return meter.total(), meter.to_dict()["uncounted"], counter.get_total_flops()

    stock = counts()
    with tilewave.fuse(model):
        assert fused_calls(model, x) == 3
        assert counts() == stock


@pytest.mark.gpu
def test_a_step_can_be_captured_and_never_waits():
    model, x = block("cuda"), small_rows("cuda")
    tilewave.fuse(model)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results_of(model, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = [each.detach() for each in results_of(model, x)]
    x.data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, results_of(model, x))
    assert tilewave.stats()["layers"] == {"served": 6, "handed_back": 0}
