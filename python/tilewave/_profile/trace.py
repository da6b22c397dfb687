"""Records the operators and kernels of a few steps."""

# PyTorch has no annotations for its profiler.
# mypy: allow-untyped-calls

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tilewave._internals.meter import observe_operators

OPTIMIZER_STEP, DATA_LOADER = "Optimizer.step#", "enumerate(DataLoader)#"
_DIVIDER = "tilewave.next_step"


class Operator(NamedTuple):
    """A call on the host. `node` is the autograd node that it makes or, if `is_backward`, runs."""

    name: str
    id: int
    thread: int
    start_ns: int
    end_ns: int
    node: tuple[int, int] | None = None
    is_backward: bool = False
    shapes: Sequence[Sequence[int]] = ()
    dtype: str = ""  # Of its first argument, as the profiler names it.


class Kernel(NamedTuple):
    """Work on the device, and the id of the operator that launched it."""

    name: str
    operator: int
    start_ns: int
    end_ns: int


class Trace(NamedTuple):
    operators: Sequence[Operator]
    kernels: Sequence[Kernel] | None  # None on the CPU.


class Recording:
    """Starts at once. The same thread must stop it.

    Several steps need one recording. If a range, such as an optimizer's, begins in one recording
    and ends in the next, PyTorch writes to freed memory.
    """

    is_on = False

    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._profiler: Any = torch.autograd.profiler.profile(
            use_device="cuda" if on_gpu else None, use_kineto=True, record_shapes=True
        )
        self._profiler.__enter__()
        Recording.is_on = True

    def divide(self) -> None:
        """Begin the next trace. It waits for the GPU."""
        if self._on_gpu:
            torch.cuda.synchronize()
        with torch.profiler.record_function(_DIVIDER):
            pass

    def stop(self) -> None:
        """It waits for the GPU."""
        Recording.is_on = False
        self._profiler.__exit__(None, None, None)

    def traces(self) -> list[Trace]:
        # The profiler's own `function_events` take seconds to build for one step.
        operators, kernels = _read(self._profiler.kineto_results.events())
        if self._on_gpu and not kernels:
            raise RuntimeError("the profiler saw no kernels; is another profiler attached?")
        dividers = sorted(each.start_ns for each in operators if each.name == _DIVIDER)
        traces: list[tuple[list[Operator], list[Kernel]]] = [([], []) for _ in [0, *dividers]]
        for each in operators:
            if each.name != _DIVIDER:
                traces[bisect_right(dividers, each.start_ns)][0].append(each)
        for kernel in kernels:
            traces[bisect_right(dividers, kernel.start_ns)][1].append(kernel)
        return [Trace(own, launched if self._on_gpu else None) for own, launched in traces]


def _leave_the_recording() -> None:
    """A data loader's worker would record for as long as it lives."""
    if Recording.is_on:
        observe_operators(False)


os.register_at_fork(after_in_child=_leave_the_recording)


def _read(events: Iterable[Any]) -> tuple[list[Operator], list[Kernel]]:
    operators, kernels = [], []
    for event in events:
        name, launcher = event.name(), event.linked_correlation_id()
        span = event.start_ns(), event.end_ns()
        is_range = event.is_user_annotation()  # One is also drawn across the device's kernels.
        # CUDA's own calls have ids of another series, and no namespace.
        is_wanted = (
            name.startswith((OPTIMIZER_STEP, DATA_LOADER, _DIVIDER)) if is_range else "::" in name
        )
        if event.device_type().name == "CUDA":
            if not is_range:
                kernels.append(Kernel(name, launcher, *span))
        elif launcher == 0 and is_wanted:
            thread, forward_thread = event.start_thread_id(), event.fwd_thread_id()
            number = event.sequence_nr()
            node = (forward_thread or thread, number) if number >= 0 else None
            operator = Operator(
                name, event.correlation_id(), thread, *span, node, forward_thread > 0
            )
            operators.append(
                operator._replace(shapes=event.shapes(), dtype=next(iter(event.dtypes()), ""))
            )
    return operators, kernels
