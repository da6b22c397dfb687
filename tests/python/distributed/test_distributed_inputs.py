"""`PrepareModuleInput` against PyTorch's own, on modules that use their input in many ways."""

import copy
import ctypes
from contextlib import nullcontext
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor import distribute_tensor as distribute
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewave.distributed
from fused_cases import small_integers
from ranks import GLOO_2, GLOO_4, NCCL_2, device, fused_calls, on, signalling
from tilewave import FlopMeter


def all_three(module, x):
    return torch.cat([module.k(x), module.q(x), module.v(x)], -1)


def after(change):
    """The three layers, once `change(module, x)` has been made with no gradient."""

    def use(module, x):
        with torch.no_grad():
            change(module, x)
        return all_three(module, x)

    return use


def with_a_hook(module, x):
    x.register_hook(lambda grad: grad * 2)
    return all_three(module, x)


def with_its_own_gradient(module, x):
    out = all_three(module, x)
    (grad,) = torch.autograd.grad(out.sum(), x, retain_graph=True)
    return out + grad.full_tensor()[..., :1]


def frozen_meanwhile(module, x):
    module.k.weight.requires_grad_(False)
    out = all_three(module, x)
    module.k.weight.requires_grad_(True)
    return out


def with_a_break(module, x):
    keys = module.k(x)
    torch._dynamo.graph_break()
    return torch.cat([keys, module.q(x)], -1)


def checkpointed(module, x, **options):
    return checkpoint(lambda y: all_three(module, y).relu(), x, **options)


def saving_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


def partly_frozen(module, x):
    with torch.no_grad():
        keys = module.k(x)
    return torch.cat([keys, module.q(x)], -1)


def logged_on_one_rank(module, x):
    keys = module.k(x)
    if dist.get_rank() == 0:
        x.detach().to_local().tolist()
    return torch.cat([keys, module.v(x)], -1).relu()


def read_in_inference_mode(module, x):
    with torch.inference_mode():
        x.to_local().sum()
    return all_three(module, x)


def layer_in_inference_mode(module, x):
    with torch.inference_mode():
        module.k(x)
    return all_three(module, x)


# In these, a layer is the first to read the input.
OVERLAPPED = {
    "all three": all_three,
    "no bias first": lambda module, x: module.q(x),
    "one unused": lambda module, x: module.k(x) + module.v(x),
    "one twice": lambda module, x: torch.cat([module.q(x), all_three(module, x)], -1),
    "one on another input": lambda module, x: module.k(x) + module.v(x * 2),
    "the input itself": lambda module, x: module.k(x) + x.to_local()[..., :1],
    "partly frozen": partly_frozen,
    "frozen meanwhile": frozen_meanwhile,
    "checkpointed": partial(checkpointed, use_reentrant=False),
    "selectively": partial(checkpointed, use_reentrant=False, context_fn=saving_products),
    "reentrant": partial(checkpointed, use_reentrant=True),
    "weight changed": after(lambda module, _: module.k.weight.mul_(2)),
    "weight's data changed": after(lambda module, _: module.k.weight.data.mul_(2)),
    "hook": with_a_hook,
    "its own gradient": with_its_own_gradient,
    "detached": lambda module, x: all_three(module, x.detach_()),
    "break": with_a_break,
    "logged on one rank": logged_on_one_rank,
    "a layer in inference mode": layer_in_inference_mode,
}
READ_FIRST = {
    "in place": lambda module, x: all_three(module, x.mul_(2)),
    "data changed": after(lambda _, x: x.data.mul_(2)),
    "local changed": after(lambda _, x: x.to_local().mul_(2)),
    "memory changed": after(lambda _, x: ctypes.memset(x.to_local().data_ptr(), 0, 16)),
    "storage changed": after(lambda _, x: x.to_local().untyped_storage().fill_(0)),
    "applied": after(lambda _, x: x.to_local().apply_(abs)),
    "in inference mode": read_in_inference_mode,
    "listed": after(lambda m, x: m.k.bias.add_(x.to_local().tolist()[0][-1][0])),
}
USES = OVERLAPPED | READ_FIRST


class Projections(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = USES[use]
        self.k, self.q, self.v = nn.Linear(8, 8), nn.Linear(8, 16, bias=False), nn.Linear(8, 8)

    def forward(self, x):
        assert x.placements == (Replicate(),)
        return self.use(self, x)


class Outer(nn.Module):
    def __init__(self, use, by_keyword):
        super().__init__()
        self.inner, self.by_keyword = Projections(use), by_keyword

    def forward(self, x):
        return self.inner(x=x) if self.by_keyword else self.inner(x)


@cache
def world_mesh():
    return init_device_mesh(device(), (dist.get_world_size(),))


def build(styles, use, by_keyword, dtype, **options):
    torch.manual_seed(0)
    model = Outer(use, by_keyword)
    for parameter in model.parameters():
        parameter.data.copy_(small_integers(*parameter.shape))
    layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
    if by_keyword:
        layouts = {"input_kwarg_layouts": {"x": Shard(1)}}
        layouts["desired_input_kwarg_layouts"] = {"x": Replicate()}
    plan = {f"inner.{name}": styles.ColwiseParallel() for name in "kqv"}
    plan["inner"] = styles.PrepareModuleInput(**layouts, **options)
    return parallel.parallelize_module(model.to(device(), dtype), world_mesh(), plan)


def step(model, tokens, mode):
    torch.manual_seed(1)
    batch = 1 if tokens % 2 else 2  # PyTorch's own style fails on several uneven sequences.
    whole = small_integers(batch, tokens, 8).to(device(), model.inner.k.weight.dtype)
    x = distribute(whole, world_mesh(), [Shard(1)], src_data_rank=None).requires_grad_(mode is None)
    with mode() if mode else nullcontext():
        out = model(x)
    if mode is None:
        out.backward((small_integers(*out.shape) * (torch.rand(out.shape) < 0.1)).to(out))
    tensors = {"out": out, "x": x.grad} | {n: p.grad for n, p in model.named_parameters()}
    local = {name: t.to_local() if isinstance(t, DTensor) else t for name, t in tensors.items()}
    return {name: t.detach().cpu() for name, t in local.items() if t is not None}


def compare(use="all three", options=None):
    """Returns the collectives of the fused calls."""
    options = dict(options or {})
    tokens, mode, change = (options.pop(name, None) for name in ("tokens", "mode", "change"))
    common = use, options.pop("by_keyword", False), options.pop("dtype", torch.bfloat16)
    change = change or (lambda model: model)
    expected = step(change(build(parallel, *common)), tokens or 8, mode)
    model = build(tilewave.distributed, *common, **options)
    with fused_calls() as calls, signalling("bands" in options):
        results = step(change(model), tokens or 8, mode)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    return [collective for collective, _ in calls]


@on(GLOO_2)
@pytest.mark.parametrize("use", OVERLAPPED)
def test_one_fused_gather_and_pytorchs_results(pool, use):
    assert pool.run(compare, use) == [["all_gather"]] * 2


@on(GLOO_2)
@pytest.mark.parametrize("use", READ_FIRST)
def test_another_first_reader_gets_a_plain_gather(pool, use):
    assert pool.run(compare, use) == [[], []]


def gathers_of_a_recomputation():
    """Whether each pass had gathered when its first layer returned, on which a log may rely."""
    seen = []

    def noting(module, x):
        keys = module.k(x)
        seen.append(x._local_tensor.source.whole is not None)
        return keys.relu() * module.v(x)

    def selectively(model):
        model.forward = partial(
            checkpoint, model.forward, use_reentrant=False, context_fn=saving_products
        )
        return model

    with mock.patch.dict(USES, noting=noting):
        step(selectively(build(tilewave.distributed, "noting", False, torch.float32)), 8, None)
    return seen


@on(GLOO_2)
def test_all_ranks_have_gathered_after_a_layer_whose_product_a_checkpoint_kept(pool):
    assert pool.run(gathers_of_a_recomputation) == [[True, True]] * 2


def reshape_in_place():
    def reshaping(_, x):
        local = x.to_local()
        for change in (lambda: local.unsqueeze_(0), lambda: setattr(local, "data", local * 2)):
            with pytest.raises(RuntimeError, match="Clone it first"):
                change()
        return x

    with mock.patch.dict(USES, reshaping=reshaping):
        step(build(tilewave.distributed, "reshaping", False, torch.float32), 8, torch.no_grad)


@on(GLOO_2)
def test_a_new_shape_for_the_local_tensor_is_refused(pool):
    pool.run(reshape_in_place)


def compare_with_compiled_autograd():
    backward = torch.Tensor.backward

    def compiled_backward(out, grad):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            backward(out, grad)

    torch.compiler.reset()
    with mock.patch.object(torch.Tensor, "backward", compiled_backward):
        return compare()


@on(GLOO_2)
def test_compiled_autograd_after_an_eager_forward_pass(pool):
    assert pool.run(compare_with_compiled_autograd) == [["all_gather"]] * 2


@on(GLOO_4, NCCL_2)
def test_in_bands(pool):
    calls = pool.run(compare, "all three", {"bands": 3, "tokens": 800})
    assert calls == [["all_gather"]] * pool.size


def changing_the_shard(model):
    def before(_, inputs):
        model.shard = inputs[0] * 1
        return model.shard

    def meanwhile(*_):
        model.shard.detach().zero_()

    model.register_forward_pre_hook(before)
    model.inner.register_forward_pre_hook(meanwhile)
    return model


def with_hooks_on_the_weights(model):
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad * 2)
    return model


@on(GLOO_2)
@pytest.mark.parametrize(
    "options",
    [
        {"by_keyword": True},
        {"change": copy.deepcopy},
        {"change": changing_the_shard},
        {"change": with_hooks_on_the_weights},
        {"mode": torch.no_grad},
        {"mode": torch.inference_mode},
    ],
    ids=lambda options: getattr(*options.values(), "__name__", *options),
)
def test_other_settings(pool, options):
    assert pool.run(compare, "one unused", options) == [["all_gather"]] * 2


def compiled(model):
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    return model


def inner_compiled(model):
    compiled(model.inner)
    return model


def forward_compiled(model):
    """Its hook stays eager, so the graph gets an input that is yet to be gathered."""
    torch.compiler.reset()
    model.inner.forward = torch.compile(model.inner.forward, backend="aot_eager")
    return model


@on(GLOO_2)
@pytest.mark.parametrize("change", [compiled, inner_compiled, forward_compiled])
@pytest.mark.parametrize("use", ["one unused", "weight changed", "hook", "break"])
def test_compiled_code_gets_a_plain_gather(pool, use, change):
    assert pool.run(compare, use, {"change": change}) == [[], []]


def twice_through_one_graph():
    model = forward_compiled(build(tilewave.distributed, "all three", False, torch.float32))
    stock = build(parallel, "all three", False, torch.float32)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(model, 8, None), step(stock, 8, None), rtol=0, atol=0)


@on(GLOO_2)
def test_a_graph_serves_later_inputs_that_are_yet_to_be_gathered(pool):
    pool.run(twice_through_one_graph)


def waits_of_a_second_stream():
    first, second = mock.Mock(), mock.Mock()

    def on_two_streams(module, x):
        with torch.cpu.stream(first):
            keys = module.k(x)
        with torch.cpu.stream(second):
            return keys + module.v(x)

    with mock.patch.dict(USES, streams=on_two_streams):
        compare("streams", {"mode": torch.no_grad})
    first.wait_stream.assert_not_called()
    second.wait_stream.assert_called_with(first)


@on(GLOO_2)
def test_a_reader_on_another_stream_waits_for_the_gather(pool):
    pool.run(waits_of_a_second_stream)


@on(GLOO_2)
def test_uneven_shards_take_pytorchs_gather(pool):
    assert pool.run(compare, "all three", {"tokens": 7}) == [[], []]


def shape_on_the_meta_device():
    model = build(tilewave.distributed, "all three", False, torch.float32).to("meta")
    x = DTensor.from_local(torch.empty(2, 4, 8, device="meta"), world_mesh(), [Shard(1)])
    return model(x).shape


@on(GLOO_2)
def test_a_model_on_the_meta_device_gives_its_shapes(pool):
    assert pool.run(shape_on_the_meta_device) == [(2, 8, 16)] * 2


def under_autocast(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model


def compare_under_autocast(input_dtype):
    def run(styles):
        model = under_autocast(build(styles, "all three", False, torch.float32))
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(input_dtype))
        return step(model, 8, None)

    with fused_calls() as calls:
        torch.testing.assert_close(run(tilewave.distributed), run(parallel), rtol=0, atol=0)
    return len(calls)


@on(GLOO_2)
def test_under_autocast_the_module_never_gets_a_rounded_input(pool):
    assert pool.run(compare_under_autocast, torch.bfloat16) == [1, 1]
    assert pool.run(compare_under_autocast, torch.float32) == [0, 0]


def compare_under_fsdp(each_layer):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("dp", "tp"))

    def run(styles):
        model = build(styles, "all three", False, torch.float32)
        for layer in model.inner.children() if each_layer else ():
            fully_shard(layer, mesh=mesh["dp"])
        return step(fully_shard(model, mesh=mesh["dp"]), 8, None)

    with mock.patch.dict(globals(), world_mesh=lambda: mesh["tp"]), fused_calls() as calls:
        torch.testing.assert_close(run(tilewave.distributed), run(parallel), rtol=0, atol=0)
    return len(calls)


@on(GLOO_4)
def test_with_fsdp2(pool):
    assert pool.run(compare_under_fsdp, False) == [1] * 4
    assert pool.run(compare_under_fsdp, True) == [0] * 4  # Its hook on a layer reads the input.


def flops(styles):
    model = build(
        {"ours": tilewave.distributed, "theirs": parallel}[styles],
        "all three",
        False,
        torch.float32,
    )
    with FlopMeter() as meter:
        step(model, 8, None)
    return meter.total()


@on(GLOO_2)
def test_no_product_is_made_twice(pool):
    assert pool.run(flops, "ours") == pool.run(flops, "theirs") == [3 * 2 * 16 * 8 * 16] * 2


def test_bad_bands():
    with pytest.raises(ValueError, match=r"PrepareModuleInput: bands \(0\)"):
        tilewave.distributed.PrepareModuleInput(bands=0)
