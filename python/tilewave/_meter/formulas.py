"""Formulas in Python: those that users give, and those of `tilewave.distributed`."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, overload

from tilewave._internals.attention import arguments_of
from tilewave._internals.meter import has_own_kernels, overloads_of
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
    if not (overloads := overloads_of(op)):
        raise TypeError(
            "register_flop_formula: op must be torch.ops.library.name, one of its overloads or a "
            f"torch.library.custom_op, got {op!r}"
        )
    if not (seen := [one for one in overloads if has_own_kernels(one.name())]):
        raise ValueError(
            f"register_flop_formula: {op} is a composite, which PyTorch replaces by the operators "
            "that it calls. Give formulas for those, or define it with torch.library.custom_op"
        )

    def register(formula: F) -> F:
        if not callable(formula):
            raise TypeError(f"register_flop_formula: formula must be callable, got {formula!r}")
        for one in seen:
            set_formula(one, formula)
        return formula

    return register if formula is None else register(formula)


def set_formula(op: Any, formula: Formula) -> None:
    """For one overload that has kernels. It works even with a torch that the meter does not."""
    keywords = [argument.name for argument in arguments_of(op) if argument.kwarg_only]
    with state_lock:
        _formulas[op.name()] = formula, keywords
        Recorder.use_user_formula(op.name())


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
