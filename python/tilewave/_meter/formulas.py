"""Formulas that users give for their own operators."""

# PyTorch has no annotations for the names of its operators.
# mypy: allow-untyped-calls

import operator
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from tilewave._library import implement
from tilewave._locks import state_lock
from tilewave._meter.native import Recorder
from tilewave._untraced import untraced

Formula = Callable[..., int]
F = TypeVar("F", bound=Formula)

# A sum of 10^8 such calls still fits the library's 128 bits.
_MOST_FLOPS = 10**30

_formulas: dict[str, tuple[Formula, list[str]]] = {}


@overload
def register_flop_formula(op: object, formula: F) -> F: ...
@overload
def register_flop_formula(op: object) -> Callable[[F], F]: ...
def register_flop_formula(op: object, formula: Formula | None = None) -> object:
    """Have every `FlopMeter` count `op` by `formula`. Without `formula`, this is a decorator.

    `op` is `torch.ops.library.name`, one of its overloads, or a `torch.library.custom_op`.
    `formula` gets the call's arguments, defaults filled in, and returns its FLOPs as an int. It
    replaces any earlier formula, and the operators that `op` calls are no longer counted.

    Raises:
        TypeError: if `op` is not an operator, or `formula` cannot be called.
        ValueError: if the meter cannot see `op`, as when it is only a name for other operators.
    """
    overloads = _overloads_of(op)

    def register(formula: F) -> F:
        if not callable(formula):
            raise TypeError(f"register_flop_formula: formula must be callable, got {formula!r}")
        for one in overloads:
            keywords = [argument.name for argument in one._schema.arguments if argument.kwarg_only]
            with state_lock:
                _formulas[one.name()] = formula, keywords
                Recorder.use_user_formula(one.name())
        return formula

    return register if formula is None else register(formula)


def _overloads_of(op: object) -> list[OpOverload[..., Any]]:
    if isinstance(op, CustomOpDef):
        op = op._opoverload
    if isinstance(op, OpOverloadPacket):
        overloads = [getattr(op, name) for name in op.overloads()]
    elif isinstance(op, OpOverload):
        overloads = [op]
    else:
        raise TypeError(
            "register_flop_formula: op must be torch.ops.library.name, one of its overloads or a "
            f"torch.library.custom_op, got {op!r}"
        )
    if seen := [one for one in overloads if _has_kernels(one.name())]:
        return seen
    raise ValueError(
        f"register_flop_formula: {op} is a composite, which PyTorch replaces by the operators that "
        "it calls. Give formulas for those, or define it with torch.library.custom_op"
    )


def _has_kernels(name: str) -> bool:
    return torch._C._dispatch_has_kernel(name) and not (
        torch._C._dispatch_has_kernel_for_dispatch_key(
            name, torch._C.DispatchKey.CompositeImplicitAutograd
        )
    )


@untraced
def _run_formula(op: str, arguments: list[object]) -> str:
    formula, keywords = _formulas[op]
    split = len(arguments) - len(keywords)
    result = formula(*arguments[:split], **dict(zip(keywords, arguments[split:], strict=True)))
    try:
        flops = operator.index(result)
    except TypeError:
        raise TypeError(f"the FLOP formula of {op} must return an int, got {result!r}") from None
    if not 0 <= flops <= _MOST_FLOPS:
        raise ValueError(f"the FLOP formula of {op} must return 0 to 10^30, got {flops}")
    return str(flops)


implement("_user_formula", _run_formula)
