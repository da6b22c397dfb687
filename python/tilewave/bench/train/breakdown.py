"""Splits one profiled step into attention, copies and the rest."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from tilewave.bench.contenders import CUDNN, FLASH_ATTENTION_2, MEMORY_EFFICIENT

_ATTENTION, _COPIES, _REST = "attention", "copies", "rest"
_MATH = "math"
_BACKENDS = {
    "aten::_scaled_dot_product_cudnn_attention": CUDNN.name,
    "aten::_scaled_dot_product_flash_attention": FLASH_ATTENTION_2.name,
    "aten::_scaled_dot_product_efficient_attention": MEMORY_EFFICIENT.name,
    "aten::_scaled_dot_product_attention_math": _MATH,
    "flash_attn_3::": "FA3",
    "tilewave::attention": "tilewave",
}
# What the function runs outside its backend converts and pads masks. `contiguous`, `reshape` and
# the repeating of KV heads all copy through `clone`.
_COPYING = ("aten::scaled_dot_product_attention", "aten::clone")


class Operator(NamedTuple):
    """A call on the host. `node` is the autograd node that it makes or, if `is_backward`, runs."""

    name: str
    id: int
    thread: int
    start_ns: int
    end_ns: int
    node: tuple[int, int] | None = None
    is_backward: bool = False


class Kernel(NamedTuple):
    """Work on the device, and the id of the operator that launched it."""

    name: str
    operator: int
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Breakdown:
    """Times on the device, and the attention backends whose operators were called."""

    attention_ms: float
    copies_ms: float
    busy_ms: float
    backends: list[str]


def profile_step(step: Callable[[], object], device: torch.device) -> Breakdown:
    """On the CPU, an operator's own time stands in for that of its kernels."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    profiler: Any
    with torch.profiler.profile(activities=activities) as profiler:
        step()
    # Its `events()` take seconds to build for one step.
    operators, kernels = _read(profiler.profiler.kineto_results.events())
    if on_gpu and not kernels:
        raise RuntimeError("the profiler saw no kernels; is another profiler attached?")
    return break_down(operators, kernels if on_gpu else None)


def _read(events: Iterable[Any]) -> tuple[list[Operator], list[Kernel]]:
    operators, kernels = [], []
    for event in events:
        if event.is_user_annotation():  # Such a range is also drawn across the device's kernels.
            continue
        name, launcher = event.name(), event.linked_correlation_id()
        span = event.start_ns(), event.end_ns()
        if event.device_type().name == "CUDA":
            kernels.append(Kernel(name, launcher, *span))
        elif launcher == 0 and "::" in name:  # Not CUDA's calls, whose ids are of another series.
            thread, forward_thread = event.start_thread_id(), event.fwd_thread_id()
            number = event.sequence_nr()
            node = (forward_thread or thread, number) if number >= 0 else None
            operators.append(
                Operator(name, event.correlation_id(), thread, *span, node, forward_thread > 0)
            )
    return operators, kernels


def break_down(operators: Sequence[Operator], kernels: Sequence[Kernel] | None) -> Breakdown:
    """A kernel counts as what its operator is part of."""
    nested = list(_with_parents(operators))
    kinds = _kinds(nested)
    totals: Counter[str] = Counter()
    if kernels is None:
        for operator, parent in nested:
            totals[kinds[operator.id]] += operator.end_ns - operator.start_ns
            if parent is not None:
                totals[kinds[parent.id]] -= operator.end_ns - operator.start_ns
    else:
        busy_until = 0
        for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
            # One that starts early, and waits for the one before it, counts from that one's end.
            nanoseconds = max(0, kernel.end_ns - max(kernel.start_ns, busy_until))
            totals[_kind_by_name(kernel.name) or kinds.get(kernel.operator, _REST)] += nanoseconds
            busy_until = max(busy_until, kernel.end_ns)
    backends = {backend for operator in operators if (backend := _backend(operator.name))}
    return Breakdown(
        totals[_ATTENTION] / 1e6, totals[_COPIES] / 1e6, totals.total() / 1e6, sorted(backends)
    )


def _backend(operator: str) -> str | None:
    return next((name for start, name in _BACKENDS.items() if operator.startswith(start)), None)


def _kind_by_name(kernel: str) -> str | None:
    if kernel.startswith("triton_"):  # Inductor names a kernel after all that it has fused.
        return _COPIES if "clone" in kernel or "scaled_dot_product" in kernel else _REST
    return _ATTENTION if "tilewave::attention" in kernel else None


def _with_parents(operators: Iterable[Operator]) -> Iterator[tuple[Operator, Operator | None]]:
    """In the order in which they started."""
    stacks: dict[int, list[Operator]] = {}
    for operator in sorted(operators, key=lambda each: (each.start_ns, -each.end_ns)):
        stack = stacks.setdefault(operator.thread, [])
        while stack and stack[-1].end_ns <= operator.start_ns:
            stack.pop()
        yield operator, stack[-1] if stack else None
        stack.append(operator)


def _kinds(nested: Iterable[tuple[Operator, Operator | None]]) -> dict[int, str]:
    """By operator's id. The math backend's backward is plain operators, known by their nodes."""
    kinds: dict[int, str] = {}
    in_math: set[int] = set()
    math_nodes = set()
    for operator, parent in nested:
        backend = _backend(operator.name)
        kind = _REST if parent is None else kinds[parent.id]
        if backend or (operator.is_backward and operator.node in math_nodes):
            kind = _ATTENTION
        elif operator.name in _COPYING or (kind == _ATTENTION and operator.name == "aten::copy_"):
            kind = _COPIES
        kinds[operator.id] = kind
        if backend == _MATH or (parent is not None and parent.id in in_math):
            in_math.add(operator.id)
            if operator.node is not None:
                math_nodes.add(operator.node)
    return kinds
