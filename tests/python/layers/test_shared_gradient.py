"""The projections of an attention's input add up its gradient in their products."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaAttention

import tilewave
from differentiating import (
    GivesNone,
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
from fusing import relative_error
from tilewave._fuse.linear import sharing_inputs

pytestmark = pytest.mark.kernels


@pytest.fixture(params=["bfloat16", "float16", "autocast"])
def case(request, device, autocast):
    torch.manual_seed(0)
    dtype = torch.float32 if request.param == "autocast" else getattr(torch, request.param)
    config = transformers.LlamaConfig(
        hidden_size=64, num_attention_heads=2, num_key_value_heads=1, attention_bias=True
    )
    config._attn_implementation = "sdpa"
    layer = LlamaAttention(config, 0).to(device, dtype)
    x = torch.randn(3, 5, 64, device=device, dtype=dtype, requires_grad=True)
    return layer, x, autocast if dtype is torch.float32 else nullcontext


def attend(layer, x):
    table = torch.arange(x.size(1) * 32.0).cos().view(1, -1, 32).to(x)
    return layer(x, (table, table), None)[0]


def project(layer, x, between=lambda out: out):
    """Without attention itself, which not every way to differentiate can take."""

    def run():
        q, k, v = (between(each(x)) for each in (layer.q_proj, layer.k_proj, layer.v_proj))
        return layer.o_proj(q * torch.cat([k, v], -1))

    return sharing_inputs(layer, run)


def sums_in_products(layer, x, autocast, call):
    with tilewave.fuse(layer), autocast():
        out = call(layer, x)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profile:
        first_gradients(out, leaves_of(layer, x))
    return sum(event.name.startswith("aten::addmm") for event in profile.events())


@pytest.mark.parametrize("call", [attend, partial(checkpoint, attend, use_reentrant=False)])
def test_an_attention_has_its_gradients(case, call):
    check(*case, call=lambda layer, x: x + call(layer, x))


def test_two_of_three_products_add_to_the_first(case):
    assert sums_in_products(*case, attend) == 2


@pytest.mark.parametrize(
    "way",
    [one_at_a_time, second_derivatives, under_a_dispatch_mode, batched, by_compiled_autograd],
)
def test_other_ways_to_differentiate(case, way):
    layer, x, autocast = case
    check(layer, (x / 8).detach().requires_grad_(), autocast, way, project)


def test_a_second_backward_pass_leaves_the_first_ones_result_alone(case):
    def twice(out, leaves):
        return [torch.autograd.grad(out, leaves[0], out * n, retain_graph=True)[0] for n in (1, 3)]

    check(*case, twice, project)


def test_any_tensor_may_be_frozen(case):
    leaves = leaves_of(*case[:2])
    for wanted in range(1, 2 ** len(leaves), 37):
        for index, each in enumerate(leaves):
            each.requires_grad_(bool(wanted >> index & 1))
        check(*case, call=project)


def test_the_input_may_change_in_place_between_two_projections(case):
    def changing(layer, x):
        x = x * 1
        return sharing_inputs(layer, lambda: layer.k_proj(x) * layer.v_proj(x.mul_(3)))

    case[0].requires_grad_(False)
    check(*case, call=changing)


@pytest.mark.parametrize("hooked", range(3))
def test_a_hook_on_a_node_may_replace_its_gradient(case, hooked):
    kept, places = [], iter([0, 1, 2] * 2)

    def double(grads, _):
        kept.append(grads)
        return tuple(None if each is None else 2 * each for each in grads)

    def hook(out):
        if next(places) == hooked:
            out.grad_fn.register_hook(double)
        return out

    check(*case, call=partial(project, between=hook))


@pytest.mark.parametrize("cut", range(3))
def test_a_projection_that_gets_no_gradient_gives_none(case, cut):
    places = iter([0, 1, 2] * 2)

    def present(out, leaves):
        grads = torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)
        assert sum(each is None for each in grads) == 2  # Its weight's and its bias's.
        return [each for each in grads if each is not None]

    def between(out):
        return GivesNone.apply(out) if next(places) == cut else out

    check(*case, present, partial(project, between=between))


def test_an_optimizer_may_run_in_the_backward_pass(case):
    layer, x, autocast = case
    results = []
    for is_fused in False, True:
        own = copy.deepcopy(layer)
        for weight in own.parameters():
            weight.register_post_accumulate_grad_hook(lambda each: (each.data.zero_(), None)[1])
        with tilewave.fuse(own) if is_fused else nullcontext(), autocast():
            out = project(own, x)
        out.backward(out.detach())
        results.append(x.grad)
        x.grad = None
    assert relative_error(*results) < 2**-6


def test_a_zero_bubble_schedule_may_take_the_weights_gradients_later(case):
    check(*case, in_two_passes, lambda layer, x: project(layer, x * 1) * 1)


def test_a_recomputation_may_find_a_new_hook(case):
    def with_a_hook(out, leaves):
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            return first_gradients(out, leaves)

    check(*case, with_a_hook, partial(checkpoint, attend, use_reentrant=False))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_projections_on_another_stream_add_nothing_in_place(case):
    side = torch.cuda.Stream()

    def run(layer, x):
        q = layer.q_proj(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            both = torch.cat([layer.k_proj(x), layer.v_proj(x)], -1)
        torch.cuda.current_stream().wait_stream(side)
        return layer.o_proj(q * both)

    def call(layer, x):
        return sharing_inputs(layer, run, layer, x)

    check(*case, call=call)
    assert sums_in_products(*case, call) == 0
