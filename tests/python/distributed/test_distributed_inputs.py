"""`PrepareModuleInput` against PyTorch's own, on modules that use their input in many ways."""

import copy
from contextlib import nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor import distribute_tensor as distribute
from torch.utils.checkpoint import checkpoint

import tilewave.distributed
from fused_cases import small_integers
from ranks import GLOO_2, GLOO_4, NCCL_2, device, fused_calls, on, signalling
from tilewave import FlopMeter


def all_three(module, x):
    return torch.cat([module.k(x), module.q(x), module.v(x)], -1)


def scaled_in_place(module, x):
    return all_three(module, x.mul_(2))


def partly_frozen(module, x):
    with torch.no_grad():
        keys = module.k(x)
    return torch.cat([keys, module.q(x)], -1)


USES = {
    "all three": all_three,
    "one unused": lambda module, x: module.k(x) + module.v(x),
    "one twice": lambda module, x: torch.cat([module.q(x), all_three(module, x)], -1),
    "one on another input": lambda module, x: module.k(x) + module.v(x * 2),
    "the input itself": lambda module, x: module.k(x) + x.to_local()[..., :1],
    "partly frozen": partly_frozen,
    "checkpointed": lambda m, x: checkpoint(
        lambda y: all_three(m, y).relu(), x, use_reentrant=False
    ),
    "in place": scaled_in_place,
}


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
    expected = step(build(parallel, *common), tokens or 8, mode)
    model = build(tilewave.distributed, *common, **options)
    with fused_calls() as calls, signalling("bands" in options):
        results = step(change(model) if change else model, tokens or 8, mode)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    return [collective for collective, _ in calls]


@on(GLOO_2)
@pytest.mark.parametrize("use", [use for use in USES if use != "in place"])
def test_one_fused_gather_and_pytorchs_results(pool, use):
    assert pool.run(compare, use) == [["all_gather"]] * 2


@on(GLOO_4, NCCL_2)
def test_in_bands(pool):
    calls = pool.run(compare, "all three", {"bands": 3, "tokens": 800})
    assert calls == [["all_gather"]] * pool.size


def compiled(model):
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    return model


def compiled_with_a_checkpoint(model):
    forward = model.forward
    model.forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    return compiled(model)


@on(GLOO_2)
@pytest.mark.parametrize(
    "options",
    [
        {"by_keyword": True},
        {"layers": ["v"]},
        {"change": copy.deepcopy},
        {"change": compiled},
        {"change": compiled_with_a_checkpoint},
        {"mode": torch.no_grad},
    ],
    ids=lambda options: getattr(*options.values(), "__name__", *options),
)
def test_other_settings(pool, options):
    assert [set(calls) for calls in pool.run(compare, "all three", options)] == [{"all_gather"}] * 2


@on(GLOO_2)
@pytest.mark.parametrize("change", [None, compiled])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_that_is_changed_in_place_is_multiplied_again(pool, mode, change):
    assert pool.run(compare, "in place", {"mode": mode, "change": change}) == [["all_gather"]] * 2


@on(GLOO_2)
def test_uneven_shards_take_pytorchs_gather(pool):
    assert pool.run(compare, "all three", {"tokens": 7}) == [[], []]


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
    assert pool.run(compare_under_fsdp, True) == [0] * 4  # The weights are not yet gathered.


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


def name_a_stranger():
    with pytest.raises(ValueError, match=r"names \['w'\], which are not children of Projections"):
        build(tilewave.distributed, "all three", False, torch.float32, layers=["q", "w"])


@on(GLOO_2)
def test_bad_arguments(pool):
    pool.run(name_a_stranger)
    with pytest.raises(TypeError, match="must be a list of names"):
        tilewave.distributed.PrepareModuleInput(layers="q")
    with pytest.raises(ValueError, match=r"PrepareModuleInput: bands \(0\)"):
        tilewave.distributed.PrepareModuleInput(bands=0)
