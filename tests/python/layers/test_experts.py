"""The experts of a mixture: the operator against float64, and `fuse` on `transformers`' classes."""

import copy
import math
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewave
from fusing import (
    Calls,
    assert_fused_is_as_accurate,
    assert_left_alone,
    relative_error,
    results_of,
)
from waits import while_the_gpu_sleeps

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.kernels

CURVES = (
    F.silu,
    F.gelu,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
)
SWIGLU = 0, 0, math.inf, 0


def by_every_expert(x, choices, weights, gate_up, down, bias, gate):
    """Each token goes through all experts, and those that it has not chosen get a weight of 0."""
    curve, interleaved, limit, offset = gate
    both = x @ gate_up + (0 if bias is None else bias[:, None])
    gates, ups = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    outs = CURVES[curve](gates.clamp_max(limit)) * (ups.clamp(-limit, limit) + offset) @ down
    is_chosen = choices == torch.arange(len(down), device=x.device)[:, None, None]
    return (outs * (is_chosen * weights).sum(2, keepdim=True)).sum(0).to(x.dtype)


def operands(choices, experts, width, inner, dtype=torch.bfloat16, by_columns=True, has_bias=False):
    def normal(*sizes):
        return torch.randn(sizes, device="cuda")

    def stack(inputs, outputs):
        matrices = (
            normal(experts, outputs, inputs).mT if by_columns else normal(experts, inputs, outputs)
        )
        return (matrices * inputs**-0.5).to(dtype)

    bias = normal(experts, 2 * inner).to(dtype) if has_bias else None
    x, weights = normal(len(choices), width).to(dtype), normal(*choices.shape)
    return [x, choices, weights, stack(width, 2 * inner), stack(inner, width), bias]


def with_gradients(function, inputs, gate, dtype=None):
    def leaf(t):
        return t.detach().to(dtype or t.dtype).requires_grad_()

    inputs = [leaf(t) if t is not None and t.is_floating_point() else t for t in inputs]
    out = function(*inputs, gate)
    grad = torch.arange(out.numel(), device="cuda").cos().view(out.shape).to(torch.bfloat16)
    leaves = [t for t in inputs if t is not None and t.requires_grad]
    return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))


def assert_accurate(inputs, gate):
    __tracebackhide__ = True
    # The rows that no expert has are never written, and must not be read.
    torch.full((2**24,), torch.nan, device="cuda")
    ours = with_gradients(torch.ops.tilewave._experts, inputs, gate)
    theirs = with_gradients(by_every_expert, inputs, gate)
    exact = with_gradients(by_every_expert, inputs, gate, torch.float64)
    slack = torch.finfo(inputs[0].dtype).eps
    for place, (mine, stock, right) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (mine - right).norm() <= 1.5 * (stock - right).norm() + slack * right.norm(), place
    return ours


@pytest.mark.gpu
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    tokens=st.sampled_from([5, 63, 64, 65, 300, 1100]),
    top_k=st.sampled_from([1, 2, 9]),
    experts=st.sampled_from([1, 3, 40]),
    sizes=st.tuples(*[st.sampled_from([24, 64, 200, 384, 520])] * 2),
    skew=st.sampled_from([1, 6]),
    other_ranks=st.booleans(),
    form=st.tuples(st.sampled_from([torch.bfloat16, torch.float16]), st.booleans(), st.booleans()),
    gate=st.tuples(
        st.integers(0, 3), st.integers(0, 1), st.sampled_from([math.inf, 1.0]), st.integers(0, 1)
    ),
)
def test_any_sizes_and_any_spread(tokens, top_k, experts, sizes, skew, other_ranks, form, gate):
    torch.manual_seed(0)
    choices = (torch.rand(tokens, top_k, device="cuda") ** skew * (experts + other_ranks)).long()
    assert_accurate(operands(choices, experts, *sizes, *form), gate)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [4, 1100])
def test_one_expert_may_get_every_token_and_the_others_none(experts):
    choices = torch.full((4500 if experts == 4 else 70, 1), experts - 2, device="cuda")
    *_, grad_gate_up, grad_down = assert_accurate(operands(choices, experts, 520, 264), SWIGLU)
    for grad in grad_gate_up, grad_down:
        assert grad.flatten(1).any(1).nonzero().tolist() == [[experts - 2]]


@pytest.mark.gpu
def test_a_token_with_nan_spoils_only_its_own_experts():
    choices = torch.arange(400, device="cuda").view(200, 2) % 4
    inputs = operands(choices, 4, 64, 64)
    inputs[0][0] = torch.nan
    out, _, _, *grads = with_gradients(torch.ops.tilewave._experts, inputs, SWIGLU)
    assert out.isnan().any(1).nonzero().tolist() == [[0]]
    assert all(g.isnan().flatten(1).any(1).tolist() == [True, True, False, False] for g in grads)


@pytest.mark.gpu
def test_it_is_deterministic_waits_for_nothing_and_replays_with_other_choices():
    inputs = operands(torch.randint(16, (3000, 4), device="cuda"), 16, 512, 256, has_bias=True)

    def run():
        return with_gradients(torch.ops.tilewave._experts, inputs, SWIGLU)

    first = run()
    with while_the_gpu_sleeps():
        again = run()
    assert all(map(torch.equal, first, again))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    inputs[1].random_(5)
    graph.replay()
    assert all(map(torch.equal, replayed, run()))


TOKENS = 4000
SIZES = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 48}
CLASSES = {
    "qwen3_moe": "Qwen3MoeExperts",
    "mixtral": "MixtralExperts",
    "deepseek_v3": "DeepseekV3Experts",
    "gpt_oss": "GptOssExperts",
}


def experts_of(family, device, implementation="eager", dtype=torch.bfloat16, **settings):
    counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 6)
    config = transformers.AutoConfig.for_model(family, **SIZES | counts | settings)
    config._experts_implementation = implementation
    file = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    kind = getattr(file, CLASSES[family], None) or file.DeepseekV3NaiveMoe
    module = kind(config)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return module.to(device, dtype)


def routed(device, dtype=torch.bfloat16):
    """Rounding moves a few gates across gpt-oss's clamp, so it takes many to compare errors."""
    weights, choices = torch.rand(TOKENS, 6, device=device).topk(2)
    x = torch.randn(TOKENS, 64, device=device, dtype=dtype)
    return x.requires_grad_(), choices, weights.to(dtype).requires_grad_()


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", CLASSES)
def test_a_family_is_fused(device, family, implementation):
    assert_fused_is_as_accurate(experts_of(family, device, implementation), *routed(device))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_float32_weights_under_autocast(family, monkeypatch):
    # PyTorch wants a backward pass outside autocast, which would narrow a float32 bias's product.
    outside = torch.autocast("cuda", enabled=False)(torch.autograd.grad)
    monkeypatch.setattr(torch.autograd, "grad", outside)
    module = experts_of(family, "cuda", dtype=torch.float32)
    module.limit = 100.0  # The few gates that cross a clamp would decide the gradients' errors.
    assert_fused_is_as_accurate(module, *routed("cuda", torch.float32), autocast=True)


@pytest.mark.parametrize("frozen", ["gate_up_proj", "down_proj", "gate_up_proj_bias"])
def test_frozen_parameters_and_inputs_that_change_in_place(device, frozen):
    module, (x, choices, weights) = experts_of("gpt_oss", device), routed(device)
    getattr(module, frozen).requires_grad_(False)
    assert_fused_is_as_accurate(module, x.detach(), choices, weights)
    with tilewave.fuse(module):
        given = x.clone(), choices.clone(), weights.clone()
        expected, out = (module(*each).sum() for each in ((x, choices, weights), given))
    for tensor in given:
        tensor.data.zero_()
    assert all(map(torch.equal, *(torch.autograd.grad(y, (x, weights)) for y in (out, expected))))


def test_a_second_derivative(device):
    module, inputs = experts_of("qwen3_moe", device), routed(device)

    def second(module, x, *routing):
        (first,) = torch.autograd.grad(module(x, *routing).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), module.down_proj)[0]

    exact = second(copy.deepcopy(module).float(), inputs[0].float(), inputs[1], inputs[2].float())
    stock = second(module, *inputs)
    with tilewave.fuse(module):
        assert relative_error(second(module, *inputs), exact) < 1.5 * relative_error(stock, exact)


def test_later_changes_are_seen(device):
    module, inputs = experts_of("gpt_oss", device), routed(device)
    with tilewave.fuse(module):
        module(*inputs)
    module.limit = 0.5
    assert_fused_is_as_accurate(module, *inputs)
    module.alpha = 1.6
    assert "computes something that no kernel does" in assert_left_alone(module, *inputs)


def test_a_change_of_the_activation_is_seen(cpu):
    module, inputs = experts_of("qwen3_moe", cpu, dtype=torch.float32), routed(cpu, torch.float32)
    module.act_fn = torch.nn.GELU()
    assert_fused_is_as_accurate(module, *inputs)
    module.act_fn.approximate = "tanh"
    assert_fused_is_as_accurate(module, *inputs)


class WithoutSlope(torch.nn.Module):
    def forward(self, x):
        return x * x.sigmoid().detach()


def own_gate(module, both):
    gate, up = both.chunk(2, -1)
    return module.act_fn(gate) * up.detach()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.act_fn.register_forward_hook(lambda *_: None), "an activation with a hook"),
        (lambda m: setattr(m, "act_fn", torch.nn.ReLU()), "no kernel"),
        (lambda m: setattr(m.act_fn, "__class__", WithoutSlope), "no kernel has"),
        (lambda m: setattr(m, "_apply_gate", MethodType(own_gate, m)), "not transformers' own"),
        (lambda m: setattr(m, "_apply_gate", lambda x: x[:, ::2]), "uses `_apply_gate`"),
        (lambda m: setattr(m.config, "_experts_implementation", "own"), 'implementation="own"'),
    ],
)
def test_what_no_kernel_does_is_left(cpu, change, reason, monkeypatch):
    interface = transformers.integrations.moe.ExpertsInterface
    batched = interface()["batched_mm"]
    monkeypatch.setitem(interface._global_mapping, "own", lambda *given: batched(*given))
    module = experts_of("qwen3_moe", cpu, "batched_mm")
    change(module)
    assert reason in assert_left_alone(module, *routed(cpu))


@pytest.mark.gpu
def test_calls_that_the_kernels_do_not_take_are_handed_back():
    narrow = experts_of("qwen3_moe", "cuda", moe_intermediate_size=20)
    assert "no multiples of 8" in assert_left_alone(narrow, *routed("cuda"))
    wide = experts_of("qwen3_moe", "cuda", dtype=torch.float32)
    with tilewave.fuse(wide):
        calls = Calls()
        wide(*routed("cuda", torch.float32))
    assert list(calls.reasons) == [("Qwen3MoeExperts", "dtype torch.float32")]


@pytest.mark.gpu
def test_the_meter_counts_the_rows_that_have_an_expert():
    module, (x, choices, weights) = experts_of("qwen3_moe", "cuda"), routed("cuda")
    choices[:50, 0] = 6
    with tilewave.fuse(module), tilewave.FlopMeter() as meter:
        results_of(module, x, choices, weights)
    assert meter.total() == 3 * (2 * TOKENS - 50) * 2 * 3 * 64 * 48
