"""Two CPU ranks over gloo. Each counts its own work, under DDP, FSDP2 and tensor parallelism."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed

from metering import PRODUCT, batch, stack_of_linears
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


def run_rank(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    meters = {}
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
    distributed.barrier()
    distributed.destroy_process_group()
    summaries = {name: meter.to_dict() for name, meter in meters.items()}
    (folder / f"{rank}.json").write_text(json.dumps(summaries))


def test_each_rank_reports_its_own_work(tmp_path):
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=variables)
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()

    for rank in range(2):
        summaries = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(summaries) == ["ddp", "fsdp2", "tensor"]
        for name, summary in summaries.items():
            model, extra = (3, 1) if name == "tensor" else (6, 1 + rank)
            assert (summary["rank"], summary["steps"], summary["uncounted"]) == (rank, 3, {})
            assert summary["total"]["executed"] == 3 * (model + extra) * PRODUCT
            modules = summary["per_step"]["by_module"]
            first_layer = modules["module.0.0" if name == "ddp" else "0.0"]
            assert first_layer["useful"] == model * PRODUCT // 2


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
