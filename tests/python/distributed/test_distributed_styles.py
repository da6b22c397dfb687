"""The two styles against PyTorch's own: the same parameters, outputs and gradients."""

import copy
from dataclasses import dataclass
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel
from torch.distributed.tensor import distribute_tensor as distribute

import tilewave.distributed
from fused_cases import small_integers
from ranks import GLOO_2, GLOO_4, NCCL_2, device, everywhere, fused_calls, on, signalling

BOTH_SUMS = ["all_reduce", "all_reduce"]
BOTH_PAIRS = ["all_gather", "reduce_scatter", "all_gather"]  # The last is in the backward pass.


@dataclass(frozen=True)
class Setup:
    """A column-wise layer and then a row-wise one."""

    source: Placement
    target: Placement
    shape: tuple[int, ...] = (4, 8, 8)
    hidden: int = 16
    bias: bool = True
    is_local: bool = True
    bands: int | None = None
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False
    compiled: bool = False
    copied: bool = False


@cache
def world_mesh():
    return init_device_mesh(device(), (dist.get_world_size(),))


def sparse_integers(*shape):
    """Sparse enough for the sums of two layers to stay exact."""
    return small_integers(*shape) * (torch.rand(shape) < 0.3)


class Layers(nn.Sequential):
    """Dynamo skips nn.Sequential's forward, and would compile each hook apart."""

    def forward(self, x):
        return self[1](self[0](x))


def mlp(setup, styles, mesh, **options):
    torch.manual_seed(0)
    width = setup.shape[-1]
    model = Layers(
        nn.Linear(width, setup.hidden, setup.bias), nn.Linear(setup.hidden, width, setup.bias)
    )
    for parameter in model.parameters():
        parameter.data.copy_(sparse_integers(*parameter.shape))
    options["use_local_output"] = setup.is_local
    plan = {
        "0": styles.ColwiseParallel(input_layouts=setup.source, **options),
        "1": styles.RowwiseParallel(output_layouts=setup.target, **options),
    }
    return parallel.parallelize_module(
        model.to(device(), setup.dtype), mesh, plan, src_data_rank=None
    )


def described(tensor):
    """What two tensors must share, as tensors and numbers that assert_close can compare."""
    layout = str(getattr(tensor, "placements", None))
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return {f"{layout} {tensor.shape}": local.detach().cpu()}


def train_step(setup, model, mesh):
    torch.manual_seed(1)
    whole, grad = (sparse_integers(*setup.shape).to(device(), setup.dtype) for _ in range(2))
    x = distribute(whole, mesh, [setup.source], src_data_rank=None)
    x = (x.to_local() if setup.is_local else x).detach().requires_grad_()
    with torch.autocast(device(), torch.bfloat16, enabled=setup.autocast):
        out = model(x)
    target = Replicate() if setup.target.is_partial() else setup.target
    grad = distribute(grad.to(out.dtype), mesh, [target], src_data_rank=None)
    out.backward(grad.to_local() if setup.is_local else grad)
    tensors = {"out": out, "x.grad": x.grad, **model.state_dict()}
    tensors |= {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
    return {name: described(tensor) for name, tensor in tensors.items()}


def compare(setup, mesh=None, wrap=lambda model: model):
    """Returns the collectives of the fused calls."""
    mesh = mesh or world_mesh()
    expected = train_step(setup, wrap(mlp(setup, parallel, mesh)), mesh)
    model = wrap(mlp(setup, tilewave.distributed, mesh, bands=setup.bands))
    if setup.copied:
        model = copy.deepcopy(model)
    if setup.compiled:
        torch.compiler.reset()
        model.compile(backend="aot_eager", fullgraph=True)
    with fused_calls() as calls, signalling(setup.bands is not None):
        results = train_step(setup, model, mesh)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert all(bands == setup.bands for _, bands in calls)
    return [collective for collective, _ in calls]


FUSED = {
    "replicated": (Setup(Replicate(), Replicate(), (2, 400, 8), bands=3), BOTH_SUMS),
    "rows": (Setup(Shard(0), Shard(0), (1556, 8), bands=3, bias=False), BOTH_PAIRS),
    "sequence": (Setup(Shard(1), Shard(1), (2, 1556, 8), bands=3), BOTH_PAIRS),
    "dtensors": (Setup(Shard(1), Shard(1), is_local=False), BOTH_PAIRS),
}
MORE = {
    "batch to sequence": (Setup(Shard(0), Shard(-2), is_local=False), BOTH_PAIRS),
    "replicated dtensors": (Setup(Replicate(), Replicate(), is_local=False), ["all_reduce"]),
    "autocast": (Setup(Shard(1), Shard(1), dtype=torch.float32, autocast=True), BOTH_PAIRS),
    "deep copy": (Setup(Shard(1), Shard(1), copied=True), BOTH_PAIRS),
    "compiled": (Setup(Shard(1), Shard(1), compiled=True), BOTH_PAIRS),
    "compiled sum": (Setup(Replicate(), Replicate(), compiled=True), BOTH_SUMS),
    "autocast sum": (
        Setup(Replicate(), Replicate(), dtype=torch.float32, autocast=True),
        BOTH_SUMS,
    ),
    "sum without bias": (Setup(Replicate(), Replicate(), bias=False), BOTH_SUMS),
    "uneven rows": (Setup(Shard(0), Shard(0), (7, 8), is_local=False), []),
    "uneven features": (Setup(Shard(1), Shard(1), hidden=15, is_local=False), []),
    "sharded features": (Setup(Shard(-1), Shard(-1)), []),
    "partial output": (Setup(Replicate(), Partial()), ["all_reduce"]),
    "vector": (Setup(Replicate(), Replicate(), (8,)), []),
}


@everywhere
@pytest.mark.parametrize("name", FUSED)
def test_layers_are_fused_and_match_pytorchs(pool, name):
    setup, collectives = FUSED[name]
    assert pool.run(compare, setup) == [collectives] * pool.size


@on(GLOO_2)
@pytest.mark.parametrize("name", MORE)
def test_other_uses_match_pytorchs(pool, name):
    setup, collectives = MORE[name]
    assert pool.run(compare, setup) == [collectives] * pool.size


def compare_under_fsdp():
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("dp", "tp"))

    def wrap(model):
        fully_shard(model[0], mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"])

    return compare(Setup(Shard(1), Shard(1), dtype=torch.float32), mesh["tp"], wrap)


@on(GLOO_4)
def test_with_fsdp2(pool):
    assert pool.run(compare_under_fsdp) == [BOTH_PAIRS] * 4


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def check_other_modules():
    def output(style, make_module, x):
        torch.manual_seed(0)
        module = parallel.parallelize_module(make_module().to(device()), world_mesh(), style)
        return module(x.to(device())).cpu()

    tokens, features = torch.arange(8).view(2, 4), torch.ones(2, 4, 4)
    for name, layouts, make_module, x in [
        ("ColwiseParallel", {}, lambda: nn.Embedding(8, 4), tokens),
        ("RowwiseParallel", {"input_layouts": Replicate()}, lambda: nn.Embedding(8, 4), tokens),
        ("ColwiseParallel", {"input_layouts": Shard(1)}, lambda: Doubled(4, 4), features),
        ("RowwiseParallel", {}, lambda: Doubled(8, 4), features),
    ]:
        with fused_calls() as calls:
            out = output(getattr(tilewave.distributed, name)(**layouts), make_module, x)
        assert calls == []
        torch.testing.assert_close(out, output(getattr(parallel, name)(**layouts), make_module, x))


@on(GLOO_2, NCCL_2)
def test_embeddings_and_layers_with_their_own_forward_are_left_to_pytorch(pool):
    pool.run(check_other_modules)


@pytest.mark.parametrize("name", ["ColwiseParallel", "RowwiseParallel"])
def test_styles_are_pytorchs_and_check_their_bands(name):
    style = getattr(tilewave.distributed, name)
    assert isinstance(style(), getattr(parallel, name))
    with pytest.raises(ValueError, match=rf"{name}: bands \(0\) must be None or an int from 1"):
        style(bands=0)
    bands = style(bands=pytest.importorskip("numpy").int64(3)).bands
    assert (type(bands), bands) == (int, 3)
