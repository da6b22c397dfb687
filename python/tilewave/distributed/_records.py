"""Measurements that a group shares. Only rank 0 reads and writes the cache, and tells the rest."""

import os
import socket
from collections.abc import Callable
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from tilewave._library import ops
from tilewave.distributed import _cache, _nccl
from tilewave.distributed._link import Link

# These name a process or its log, and change no time.
_NO_EFFECT = ("NCCL_DEBUG", "NCCL_HOSTID", "NCCL_COMM_ID")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver() -> str | None:
    try:
        return Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
    except OSError:
        return None


def _versions() -> dict[str, Any]:
    return {
        "tilewave": _installed("tilewave"),
        "torch": str(torch.__version__),
        "nccl": ops._nccl_version(),
        "cublas": _installed("nvidia-cublas"),
        "driver": _driver(),
        "settings": {
            name: value
            for name, value in (_nccl.variables() | dict(os.environ)).items()
            if name.startswith(("NCCL_", "CUDA_DEVICE_MAX_CONNECTIONS"))
            and not name.startswith(_NO_EFFECT)
        },
    }


class Records:
    def __init__(self, link: Link) -> None:
        self._link = link

    @cached_property
    def _members(self) -> list[Any]:
        """Each rank's machine, by its first rank, and its GPU with its place on the bus."""
        gpu: Any = torch.cuda.get_device_properties(self._link.device)
        own = [socket.gethostname(), gpu.name, gpu.multi_processor_count, gpu.pci_bus_id]
        members = self._link.group.exchange(own)
        hosts = [host for host, *_ in members]
        return [[hosts.index(host), *rest] for host, *rest in members]

    @property
    def sms(self) -> int:
        """Those of the group's smallest GPU."""
        return min(int(member[2]) for member in self._members)

    def recall(self, topic: dict[str, Any], measure: Callable[[], Any]) -> tuple[Any, bool]:
        """The value as JSON gives it back, and whether it came from the cache. It is collective."""
        group = self._link.group
        subject = {"link": self._link.name, "members": self._members, **topic}
        cached = _cache.load(subject, _versions()) if group.rank == 0 else None
        if (cached := group.exchange(cached)[0]) is not None:
            return cached, True
        value = measure()
        if group.rank == 0:
            _cache.store(subject, _versions(), value)
        return group.exchange(value)[0], False
