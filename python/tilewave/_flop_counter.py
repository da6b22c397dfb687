"""Formulas for PyTorch's `FlopCounterMode`, to which an operator without one counts 0.

As for PyTorch's own attention, all the pairs of a sequence count, and the backward pass computes
the scores again. The compiler weighs what to recompute by the same formulas.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from tilewave._import_hook import when_imported
from tilewave._internals.attention import arguments_of
from tilewave._library import has_kernels, ops


def count_in_flop_counter(formulas: dict[Any, Callable[..., int]]) -> None:
    """Each formula gets the arguments of its operator, which is an overload."""

    def register(flop_counter: ModuleType) -> None:
        for op, formula in formulas.items():
            flop_counter.flop_registry[op.overloadpacket] = partial(_without_result, formula)

    when_imported(("torch.utils.flop_counter",), register)


def _without_result(formula: Callable[..., int], *args: object, out_val: object) -> int:
    return formula(*args)


def _attention(op: Any, key_products: int, value_products: int, *args: Any) -> int:
    given = dict(zip((argument.name for argument in arguments_of(op)), args, strict=False))
    batch, heads, q_len, head_dim = given["q"].shape
    _, _, kv_len, value_dim = given["v"].shape
    pairs = q_len * kv_len
    q_starts, kv_starts = given.get("cu_seqlens_q"), given.get("cu_seqlens_k")
    # Lengths in a trace are of a subclass, and have no entries to read.
    if type(q_starts) is Tensor and not q_starts.is_meta:
        kv_starts = q_starts if kv_starts is None else kv_starts
        pairs = int((q_starts.diff().cpu().long() * kv_starts.diff().cpu()).sum())
    flops: int = 2 * batch * heads * pairs * (key_products * head_dim + value_products * value_dim)
    return flops


def _gemm(a: Tensor, b: Tensor, *_: object) -> int:
    return 2 * a.numel() * b.size(1)


_FORWARD = ops.attention.default, ops._fallback.default
_BACKWARD = ops.attention_backward.default, ops._fallback_backward.default
count_in_flop_counter(
    {op: partial(_attention, op, 1, 1) for op in _FORWARD}
    | {op: partial(_attention, op, 3, 2) for op in _BACKWARD}
    | {ops.gemm.default: _gemm, ops._add_gemm.default: lambda _, *factors: _gemm(*factors)}
)
if has_kernels:
    count_in_flop_counter({ops._head.default: lambda x, weight, *_: _gemm(x, weight.T)})
