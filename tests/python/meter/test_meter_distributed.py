"""Two CPU ranks over gloo. Each counts its own work, under DDP, FSDP2 and tensor parallelism."""

import torch

from metering import PRODUCT, batch, stack_of_linears
from ranks import GLOO_2
from tilewave import FlopMeter


def parallel_models():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2,))
    yield "ddp", torch.nn.parallel.DistributedDataParallel(stack_of_linears(2))
    model = stack_of_linears(2)
    for layer in model:
        fully_shard(layer, mesh=mesh)
    yield "fsdp2", fully_shard(model, mesh=mesh)
    plan = {"0.0": parallel.ColwiseParallel(), "1.0": parallel.RowwiseParallel()}
    yield "tensor", parallel.parallelize_module(stack_of_linears(2), mesh, plan)


def train_each():
    rank, meters = torch.distributed.get_rank(), {}
    for name, model in parallel_models():
        optimizer = torch.optim.AdamW(model.parameters())
        with FlopMeter(model) as meters[name]:
            for _ in range(3):
                for _ in range(1 if name == "tensor" else 1 + rank):
                    with torch.no_grad():
                        batch() @ torch.ones(8, 8)
                model(batch()).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                meters[name].step()
    return {name: meter.to_dict() for name, meter in meters.items()}


def test_each_rank_reports_its_own_work():
    for rank, summaries in enumerate(GLOO_2.run(train_each)):
        assert list(summaries) == ["ddp", "fsdp2", "tensor"]
        for name, summary in summaries.items():
            model, extra = (3, 1) if name == "tensor" else (6, 1 + rank)
            assert (summary["rank"], summary["steps"], summary["uncounted"]) == (rank, 3, {})
            assert summary["total"]["executed"] == 3 * (model + extra) * PRODUCT
            modules = summary["per_step"]["by_module"]
            first_layer = modules["module.0.0" if name == "ddp" else "0.0"]
            assert first_layer["useful"] == model * PRODUCT // 2
