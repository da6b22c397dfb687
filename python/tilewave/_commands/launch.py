"""For commands that torchrun may have started: this process's GPU, and its group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from tilewave._commands.terminal import CommandError
from tilewave.distributed._group import Group, group_named


def rank_and_ranks() -> tuple[int, int]:
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def take_own_gpu() -> torch.device:
    """Make this rank's GPU the current one."""
    index, gpus = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    # With that variable, ranks can share a GPU. That tests the code, and its times mean nothing.
    if index >= gpus and "NCCL_HOSTID" not in os.environ:
        raise CommandError(f"local rank {index} has no GPU of its own: there are only {gpus}")
    device = torch.device("cuda", index % gpus)
    torch.cuda.set_device(device)
    return device


@contextmanager
def whole_group(backend: str) -> Iterator[Group]:
    if rank_and_ranks()[1] == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    else:
        dist.init_process_group(backend)
    assert dist.group.WORLD is not None
    yield group_named(dist.group.WORLD.group_name)
    dist.destroy_process_group()  # After an error it could wait for the other ranks.
