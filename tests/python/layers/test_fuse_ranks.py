"""A fused model under DDP and FSDP2, with another batch on each rank."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tilewave
from families import batch, step, tiny_model
from fusing import Calls, cpu_counts_as_gpu, relative_error
from ranks import GLOO_2, NCCL_2, device, on

pytest.importorskip("transformers")
pytestmark = pytest.mark.kernels


def wrapped(wrapper, precision):
    model = tiny_model("qwen3").to(device())
    if wrapper == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    mesh = dist.init_device_mesh(device(), (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if precision == "mixed" else None)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def compare_with_stock(wrapper, precision):
    """The fused calls, those handed back, and the largest relative error of this rank's shards."""
    inputs, autocast = batch(device(), seed=dist.get_rank()), precision == "autocast"
    stock, model = step(wrapped(wrapper, precision), inputs, autocast), wrapped(wrapper, precision)
    with cpu_counts_as_gpu() if device() == "cpu" else nullcontext(), tilewave.fuse(model):
        calls = Calls()
        fused = step(model, inputs, autocast)
    local = [[getattr(x, "to_local", x.detach)() for x in run.values()] for run in (fused, stock)]
    return calls.fused, calls.reasons.total(), max(map(relative_error, *local))


@on(GLOO_2, NCCL_2)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_float32_gradients_are_those_of_the_unfused_model(pool, wrapper):
    for fused, handed_back, error in pool.run(compare_with_stock, wrapper, "float32"):
        assert (fused, handed_back) == (16, 0)
        assert error < 1e-4


@on(NCCL_2)
@pytest.mark.parametrize(
    ("wrapper", "precision", "projections"),
    [("ddp", "autocast", 9), ("fsdp2", "autocast", 9), ("fsdp2", "mixed", 0)],
)
def test_16_bit_gradients_differ_by_roundings(pool, wrapper, precision, projections):
    for fused, handed_back, error in pool.run(compare_with_stock, wrapper, precision):
        assert (fused, handed_back) == (16 + projections, 0)
        assert error < 8 * torch.finfo(torch.bfloat16).eps
