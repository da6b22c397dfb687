"""Gives each moment of the device's time in a trace to one kind of work."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from tilewave._profile.trace import OPTIMIZER_STEP, Kernel, Operator, Trace


class Kind(Enum):
    PRODUCTS = auto()
    ATTENTION = auto()
    OPTIMIZER = auto()
    OTHER = auto()
    LAYOUTS = auto()  # Copies into another layout, and attention's conversions of masks.
    TRANSFERS = auto()  # Any other copy: to another dtype, tensor or device.
    COMMUNICATION = auto()


class Span(NamedTuple):
    """The time that only this kernel accounts for, or on the CPU an operator's own time.

    `operator` is the outermost one that is of its kind, or for `OTHER` the outermost of ATen's.
    """

    kind: Kind
    seconds: float
    kernel: str
    operator: Operator | None


CUDNN, MATH = "cuDNN", "math"
_BACKENDS = {  # With the names that the benchmarks give them.
    "aten::_scaled_dot_product_cudnn_attention": CUDNN,
    "aten::_scaled_dot_product_flash_attention": "FA2",
    "aten::_scaled_dot_product_efficient_attention": "efficient",
    "aten::_scaled_dot_product_attention_math": MATH,
    "flash_attn_3::": "FA3",
    "tilewave::attention": "tilewave",
}
_OTHER_ATTENTION = re.compile(
    r"aten::_(flash|efficient|cudnn)_attention_|\w*flash_attn\w*::|tilewave::_(fallback|flex$|flex_b)"
)
_PRODUCT = re.compile(
    r"aten::(\w*mm(_v2|_activation)?_?|_?convolution\w*|_cudnn_rnn\w*|mv|addmv|dot)$"
    r"|tilewave::(\w*gemm\w*|_head)$"
)
# What the function runs outside its backend converts and pads masks. `contiguous`, `reshape` and
# the repeating of KV heads all copy through `clone`.
_LAYOUTS = "aten::scaled_dot_product_attention", "aten::clone"
_TRANSFERS = "aten::_to_copy", "aten::copy_", "aten::cat"
# For kernels that no operator accounts for, as in a CUDA graph or from Triton.
_KERNELS = (
    (Kind.ATTENTION, re.compile("flash|fmha|sdpa|attention|_attn", re.IGNORECASE)),
    (Kind.PRODUCTS, re.compile(r"gemm|nvjet|xmma|matmul|_proj_|_moe_bwd_", re.IGNORECASE)),
    (Kind.OPTIMIZER, re.compile("adam", re.IGNORECASE)),
    (Kind.TRANSFERS, re.compile("^Memcpy")),
)

_Role = tuple[Kind, Operator | None]


def backends_of(trace: Trace) -> list[str]:
    """The attention backends whose operators were called."""
    return sorted({backend for each in trace.operators if (backend := _backend(each.name))})


def spans_of(trace: Trace) -> list[Span]:
    nested = list(with_parents(trace.operators))
    roles = _roles(nested)
    if trace.kernels is None:
        own = {operator.id: operator.end_ns - operator.start_ns for operator, _ in nested}
        for operator, parent in nested:
            if parent is not None:
                own[parent.id] -= operator.end_ns - operator.start_ns
        return [Span(roles[id_][0], ns / 1e9, "", roles[id_][1]) for id_, ns in own.items()]

    spans = []
    for kernel, nanoseconds in _exposed(trace.kernels):
        kind, launcher = roles.get(kernel.operator, (Kind.OTHER, None))
        kind = _kind_of(kernel.name, kind, is_atens=launcher is not None)
        spans.append(Span(kind, nanoseconds / 1e9, kernel.name, launcher))
    return spans


def with_parents(operators: Iterable[Operator]) -> Iterator[tuple[Operator, Operator | None]]:
    """In the order in which they started."""
    stacks: dict[int, list[Operator]] = {}
    for operator in sorted(operators, key=lambda each: (each.start_ns, -each.end_ns)):
        stack = stacks.setdefault(operator.thread, [])
        while stack and stack[-1].end_ns <= operator.start_ns:
            stack.pop()
        yield operator, stack[-1] if stack else None
        stack.append(operator)


def in_turn(kernels: Iterable[Kernel]) -> Iterator[Kernel]:
    """One that starts early, and waits for the one before it, counts from that one's end."""
    busy_until = 0
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        start = max(kernel.start_ns, busy_until)
        busy_until = max(kernel.end_ns, start)
        yield kernel._replace(start_ns=start, end_ns=busy_until)


def _exposed(kernels: Sequence[Kernel]) -> Iterator[tuple[Kernel, int]]:
    """A collective or a transfer counts only while nothing computes."""

    def can_hide(kernel: Kernel) -> bool:
        return kernel.name.startswith(("nccl", "Memcpy"))

    computing = list(in_turn(kernel for kernel in kernels if not can_hide(kernel)))
    starts = [kernel.start_ns for kernel in computing]
    sums = [0, *accumulate(kernel.end_ns - kernel.start_ns for kernel in computing)]

    def computed_before(time: int) -> int:
        count = bisect_right(starts, time)
        return count and sums[count] - max(computing[count - 1].end_ns - time, 0)

    yield from ((kernel, kernel.end_ns - kernel.start_ns) for kernel in computing)
    for kernel in in_turn(filter(can_hide, kernels)):
        hidden = computed_before(kernel.end_ns) - computed_before(kernel.start_ns)
        yield kernel, kernel.end_ns - kernel.start_ns - hidden


def _backend(operator: str) -> str | None:
    return next((name for start, name in _BACKENDS.items() if operator.startswith(start)), None)


def _kind_of(kernel: str, by_operator: Kind, *, is_atens: bool) -> Kind:
    if kernel.startswith("nccl"):
        return Kind.COMMUNICATION
    if by_operator is Kind.OPTIMIZER:
        return by_operator
    if kernel.startswith("triton_"):  # Inductor names a kernel after all that it has fused.
        if kernel.startswith("triton_tem_"):
            return Kind.ATTENTION if "flex" in kernel else Kind.PRODUCTS
        return Kind.LAYOUTS if "clone" in kernel or "scaled_dot_product" in kernel else Kind.OTHER
    if "tilewave::attention" in kernel:
        return Kind.ATTENTION
    if by_operator is not Kind.OTHER or is_atens:
        return by_operator
    return next((kind for kind, pattern in _KERNELS if pattern.search(kernel)), Kind.OTHER)


def _roles(nested: Iterable[tuple[Operator, Operator | None]]) -> dict[int, _Role]:
    """By operator's id. The math backend's backward is plain operators, known by their nodes."""
    roles: dict[int, _Role] = {}
    in_math: set[int] = set()
    math_nodes = set()
    for operator, parent in nested:
        role = (Kind.OTHER, None) if parent is None else roles[parent.id]
        is_of_math = operator.is_backward and operator.node in math_nodes
        kind = _kind_inside(role[0], operator.name, is_of_math=is_of_math)
        is_first = role[1] is None and operator.name.startswith("aten::")
        roles[operator.id] = (kind, operator) if kind is not role[0] or is_first else role
        if _backend(operator.name) == MATH or (parent is not None and parent.id in in_math):
            in_math.add(operator.id)
            if operator.node is not None:
                math_nodes.add(operator.node)
    return roles


def _kind_inside(outer: Kind, name: str, *, is_of_math: bool) -> Kind:
    if outer is Kind.OPTIMIZER or name.startswith(OPTIMIZER_STEP):
        return Kind.OPTIMIZER
    if is_of_math or _backend(name) or _OTHER_ATTENTION.match(name):
        return Kind.ATTENTION
    if name in _LAYOUTS or (outer is Kind.ATTENTION and name == "aten::copy_"):
        return Kind.LAYOUTS
    if outer is not Kind.OTHER:
        return outer
    if _PRODUCT.match(name):
        return Kind.PRODUCTS
    return Kind.TRANSFERS if name in _TRANSFERS else Kind.OTHER
