"""Records the operators and kernels of one step."""

# PyTorch has no annotations for its profiler.
# mypy: allow-untyped-calls

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

OPTIMIZER_STEP, DATA_LOADER = "Optimizer.step#", "enumerate(DataLoader)#"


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
    """Starts at once. The same thread must stop it."""

    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._profiler: Any = torch.autograd.profiler.profile(
            use_device="cuda" if on_gpu else None, use_kineto=True, record_shapes=True
        )
        self._profiler.__enter__()

    def stop(self) -> None:
        """It waits for the GPU."""
        self._profiler.__exit__(None, None, None)

    def trace(self) -> Trace:
        # The profiler's own `function_events` take seconds to build for one step.
        operators, kernels = _read(self._profiler.kineto_results.events())
        if self._on_gpu and not kernels:
            raise RuntimeError("the profiler saw no kernels; is another profiler attached?")
        return Trace(operators, kernels if self._on_gpu else None)


def _read(events: Iterable[Any]) -> tuple[list[Operator], list[Kernel]]:
    operators, kernels = [], []
    for event in events:
        name, launcher = event.name(), event.linked_correlation_id()
        span = event.start_ns(), event.end_ns()
        is_range = event.is_user_annotation()  # One is also drawn across the device's kernels.
        # CUDA's own calls have ids of another series, and no namespace.
        is_wanted = name.startswith((OPTIMIZER_STEP, DATA_LOADER)) if is_range else "::" in name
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
