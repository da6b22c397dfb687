"""Attention on DTensors, over two CPU processes: which shards each rank attends with."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave
from tilewave._ops.sharded import is_local

RANKS = 2
BATCH, HEADS, WHOLE = Shard(0), Shard(1), Replicate()
SHAPE = (2, 4, 6, 8)

# The shape and the placement of query, key, value and any bias.
LOCAL = {
    "heads": [(SHAPE, HEADS)] * 3,
    "grouped heads": [((2, 8, 6, 8), HEADS), ((2, 2, 6, 8), HEADS), (SHAPE, HEADS)],
    "broadcast": [(SHAPE, HEADS), ((2, 1, 6, 8), WHOLE), ((2, 1, 6, 8), WHOLE), ((6, 6), WHOLE)],
    "unlike the query": [(SHAPE, HEADS), (SHAPE, BATCH), (SHAPE, WHOLE), ((4, 6, 6), WHOLE)],
    "batch": [*[(SHAPE, BATCH)] * 3, ((1, 4, 6, 6), HEADS)],
}
LEFT_TO_PYTORCH = {
    "uneven heads": [((2, 3, 6, 8), HEADS)] * 3,
    "uneven groups": [((2, 6, 6, 8), HEADS), *[((2, 3, 6, 8), WHOLE)] * 2],
    "tokens": [(SHAPE, Shard(2))] * 3,
}


def make_inputs(mesh, specs):
    torch.manual_seed(0)
    whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape, _ in specs]
    return whole, [
        distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_()
        for tensor, (_, placement) in zip(whole, specs, strict=True)
    ]


def check(name, whole, sharded):
    expected = pytorch_attention(*whole, enable_gqa=True)
    out = tilewave.scaled_dot_product_attention(*sharded, enable_gqa=True).full_tensor()
    torch.testing.assert_close(
        [out, *(grad.full_tensor() for grad in torch.autograd.grad(out.sin().sum(), sharded))],
        [expected, *torch.autograd.grad(expected.sin().sum(), whole)],
        msg=lambda problem: f"{name}: {problem}",
    )
    # Only a call on this rank's own tensors gets as far as their device.
    assert tilewave.stats(reset=True)["reasons"] == {"device cpu": 1}, name


def check_options(mesh, placement):
    def gradients(inputs, gather):
        q, k, v, mask, sinks = inputs
        out, lse = tilewave.attention(
            q, k, v, mask=mask, sinks=sinks, window=(2, 1), return_lse=True
        )
        out, lse = gather(out), gather(lse)
        grads = torch.autograd.grad(out.sin().sum() + lse.cos().sum(), inputs)
        return out, lse, *map(gather, grads)

    keys = ((2, 2, 6, 8), placement)
    specs = [(SHAPE, placement), keys, keys, ((6, 6), WHOLE), ((4,), Shard(0))]
    whole, sharded = make_inputs(mesh, specs)
    torch.testing.assert_close(
        gradients(sharded, lambda t: t.full_tensor()), gradients(whole, lambda t: t)
    )
    assert tilewave.attention(*sharded[:3]).placements == (placement,)
    with pytest.raises(ValueError, match="must be DTensors"):
        tilewave.attention(*sharded[:3], sinks=whole[4])
    with pytest.raises(ValueError, match="DTensor cannot go with cu_seqlens_q"):
        tilewave.attention(*sharded[:3], cu_seqlens_q=torch.tensor([0, 2]))


def run_rank(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for name, specs in LOCAL.items():
        check(name, *make_inputs(mesh, specs))
    for name, specs in LEFT_TO_PYTORCH.items():
        assert not is_local(*make_inputs(mesh, specs)[1], mask=None, grouped=True), name
        with pytest.raises(ValueError, match="split evenly"):
            tilewave.attention(*make_inputs(mesh, specs)[1])
    for placement in (BATCH, HEADS, WHOLE):
        check_options(mesh, placement)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_gloo_available(), reason="torch was built without Gloo")
def test_values_and_gradients_are_those_of_the_whole_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, args=((tmp_path / "store").as_uri(),), nprocs=RANKS)
