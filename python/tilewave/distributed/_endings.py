"""Ends tilewave's communicators when their process group is aborted or destroyed.

PyTorch has no hook for either, so its methods are wrapped when the first communicator is made.
Polling would come too late: the abort of PyTorch's communicator can wait for the kernels of ours.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed import ProcessGroup

from tilewave._internals.distributed import backends_of


class Dependant(Protocol):
    def abort(self) -> None: ...
    def close(self) -> None: ...


_groups: weakref.WeakKeyDictionary[Dependant, weakref.ref[ProcessGroup]] = (
    weakref.WeakKeyDictionary()
)


def _dependants_of(owner: object) -> list[Dependant]:
    """`owner` is a process group, or a backend of one."""
    return [
        dependant
        for dependant, reference in list(_groups.items())
        if (group := reference()) is not None and (owner is group or owner in backends_of(group))
    ]


def _wrap(owner_type: Any) -> None:
    their_abort: Callable[..., Any] = owner_type.abort
    their_shutdown: Callable[..., Any] = owner_type.shutdown

    # They keep the methods' names, by which pybind11 tells a call of the base class's own.
    def abort(self: object, *arguments: Any, **options: Any) -> Any:
        try:
            for dependant in _dependants_of(self):
                dependant.abort()
        finally:
            result = their_abort(self, *arguments, **options)
        return result

    def shutdown(self: object, *arguments: Any, **options: Any) -> Any:
        try:
            for dependant in _dependants_of(self):
                dependant.close()
        finally:  # A warning of a failed group may be an error.
            result = their_shutdown(self, *arguments, **options)
        return result

    owner_type.abort, owner_type.shutdown = abort, shutdown


@cache
def _wrap_once() -> None:
    _wrap(ProcessGroup)
    if dist.is_nccl_available():  # Tools that restart a job abort the backend itself.
        _wrap(dist.ProcessGroupNCCL)


def end_with(group: ProcessGroup, dependant: Dependant) -> None:
    """Abort `dependant` before `group` is aborted, and close it before `group` is destroyed."""
    _wrap_once()
    _groups[dependant] = weakref.ref(group)
