"""Times steps as the GPU sees them, without waiting for it."""

# PyTorch has no annotations for its events.
# mypy: allow-untyped-calls

import ctypes
import os
import time
from collections.abc import Iterable
from weakref import WeakSet

import torch

from tilewave._internals.meter import has_context


class Instant:
    """Now on the host, and the end of the queued work on each GPU that the process uses.

    Making one is safe during any capture. Asking it needs `relaxed_capture_mode`.
    """

    def __init__(self) -> None:
        self._events: dict[str, torch.cuda.Event] = {}
        if torch.cuda.is_initialized() and not is_capturing():
            for index in range(torch.cuda.device_count()):
                if has_context(index):
                    event = self._events[f"cuda:{index}"] = torch.cuda.Event(enable_timing=True)
                    event.record(torch.cuda.current_stream(index))
            _with_events.add(self)
            if is_capturing():  # Another thread has just begun a capture on this one's stream.
                self._events = {}
        self._host_seconds = time.perf_counter()

    @property
    def gpus(self) -> list[str]:
        return list(self._events)

    def has_passed(self) -> bool:
        return all(event.query() for event in self._events.values())

    def seconds_since(self, start: "Instant", devices: Iterable[str]) -> float:
        """On the slowest of `devices`; on the host if none is a GPU that `start` knew. May wait."""
        times = []
        for device in devices:
            if device in self._events and device in start._events:
                start._events[device].synchronize()
                self._events[device].synchronize()
                times.append(start._events[device].elapsed_time(self._events[device]) / 1e3)
        return max(times, default=self._host_seconds - start._host_seconds)


_with_events: WeakSet[Instant] = WeakSet()


def _abandon_events() -> None:
    """A forked child can neither ask nor destroy its parent's events. It keeps the host's times."""
    for instant in _with_events:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(instant._events))  # Not even freed at exit.
        instant._events = {}


os.register_at_fork(after_in_child=_abandon_events)


def is_capturing() -> bool:
    """Whether this thread's stream is being captured. An event recorded there cannot be asked."""
    return (
        torch.cuda.is_initialized()
        and has_context(torch.cuda.current_device())
        and torch.cuda.is_current_stream_capturing()
    )
