"""Makes sure of memory on every rank before a measurement: a rank that ran out in the middle of
one would leave the others waiting in a collective.
"""

from collections.abc import Callable, Set
from typing import TypeVar

import torch

from tilewave.distributed._link import Link
from tilewave.distributed._nccl import Use

T = TypeVar("T")

# For what the projection leaves out: NCCL's first communicator, and kernels that are yet to load.
_SPARE_BYTES = 256 << 20


class NoRoomError(Exception):
    """Raised on every rank, if one lacks memory."""


def allocate(link: Link, make: Callable[[], T]) -> T:
    """What `make` gives. It may allocate, but must not communicate."""
    made = []
    try:
        made.append(make())
    except torch.OutOfMemoryError:
        made.clear()
    if lacking := [rank for rank, has in enumerate(link.group.exchange(bool(made))) if not has]:
        raise NoRoomError(f"rank {lacking[0]} lacks the memory")
    return made[0]


def reserve(link: Link, tensor_bytes: int, uses: Set[Use], other_bytes: int = 0) -> None:
    """Leave `tensor_bytes` in PyTorch's cache, with enough beside it for NCCL to connect `uses`
    and to take `other_bytes`.
    """
    nccl_bytes = link.communicators.bytes_to_connect(uses) + other_bytes

    def probe() -> None:
        torch.cuda.empty_cache()  # NCCL cannot take what the cache holds.
        torch.empty(tensor_bytes, dtype=torch.uint8, device=link.device)
        if nccl_bytes and torch.cuda.mem_get_info(link.device)[0] < nccl_bytes + _SPARE_BYTES:
            raise torch.OutOfMemoryError

    if tensor_bytes or nccl_bytes:
        allocate(link, probe)
