"""What is kept of a step's trace: sums, which take little memory and can be added up."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from tilewave._profile.parts import Kind, Span, backends_of, in_turn, spans_of
from tilewave._profile.trace import Trace

# A kernel's launch takes microseconds. A GPU that rests for so long has been stalled.
_STALL_NS = 10_000_000
_FIRST_OPERAND = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_FUSED_OPTIMIZER = re.compile("aten::_fused_(adam|sgd|adagrad)")


class Family(NamedTuple):
    """A linear layer's products: those of the forward and of both gradients have the same sizes."""

    sizes: tuple[int, ...]  # Sorted.
    dtype: str


_zeros: Any = partial(defaultdict, float)


@dataclass
class StepProfile:
    """Times are in seconds. Those of several steps add up."""

    parts: dict[Kind, float] = field(default_factory=_zeros)
    product_seconds: dict[Family, float] = field(default_factory=_zeros)
    product_flops: dict[Family, float] = field(default_factory=_zeros)
    unfused: dict[str, float] = field(
        default_factory=_zeros
    )  # PyTorch's own other kernels, by operator.
    stalls: dict[str, float] = field(
        default_factory=_zeros
    )  # By the operator that the host was in, or "".
    others_attention: dict[str, float] = field(
        default_factory=_zeros
    )  # Attention that is not ours, by kernel.
    backends: dict[str, float] = field(default_factory=_zeros)
    vocabularies: dict[int, float] = field(default_factory=_zeros)  # The rows of embeddings.
    calls: dict[str, float] = field(default_factory=_zeros)  # By operator.
    hand_backs: dict[str, float] = field(default_factory=_zeros)  # By reason.

    @classmethod
    def of(cls, trace: Trace) -> "StepProfile":
        profile = cls()
        profile.backends |= dict.fromkeys(backends_of(trace), 1)
        products: set[int] = set()
        for span in spans_of(trace):
            profile.parts[span.kind] += span.seconds
            profile._add_details(span, products)
        for name, seconds in _stalls(trace):
            profile.stalls[name] += seconds
        for operator in trace.operators:
            profile.calls[operator.name] += 1
            if operator.name == "aten::embedding" and operator.shapes and operator.shapes[0]:
                profile.vocabularies[operator.shapes[0][0]] += 1
        return profile

    def add(self, other: "StepProfile") -> None:
        for each in fields(self):
            for key, amount in getattr(other, each.name).items():
                getattr(self, each.name)[key] += amount

    @property
    def has_fused_optimizer(self) -> bool:
        return any(map(_FUSED_OPTIMIZER.match, self.calls))

    def _add_details(self, span: Span, products: set[int]) -> None:
        operator = span.operator
        if span.kind is Kind.ATTENTION and "tilewave::" not in span.kernel:
            self.others_attention[span.kernel] += span.seconds
        if operator is None:
            return
        if span.kind is Kind.OTHER and ("at::native" in span.kernel or not span.kernel):
            self.unfused[operator.name.removeprefix("aten::")] += span.seconds
        elif (
            span.kind is Kind.PRODUCTS and (first := _FIRST_OPERAND.get(operator.name)) is not None
        ):
            left, right, *_ = *operator.shapes[first:], (), ()
            if len(left) < 2 or len(right) < 2:
                return
            family = Family(tuple(sorted((*left[-2:], right[-1]))), operator.dtype)
            self.product_seconds[family] += span.seconds
            if operator.id not in products:
                products.add(operator.id)
                self.product_flops[family] += 2 * math.prod(left) * right[-1]


def _stalls(trace: Trace) -> Iterator[tuple[str, float]]:
    """Each long rest of the GPU, by the innermost operator that lasted for half of it or more."""
    rest_start = min((operator.start_ns for operator in trace.operators), default=None)
    for kernel in in_turn(trace.kernels or ()):
        if rest_start is not None and (rest := kernel.start_ns - rest_start) > _STALL_NS:
            during = [
                (each.end_ns - each.start_ns, each.name)
                for each in trace.operators
                if min(each.end_ns, kernel.start_ns) - max(each.start_ns, rest_start) >= rest / 2
            ]
            yield min(during, default=(0, ""))[1], rest / 1e9
        rest_start = kernel.end_ns
