"""Scalars that an operator refuses, for which torch would print the operator's whole schema.

The checks run only once a call has failed, so that a good one pays nothing. They accept all that
torch converts, or they would hide an error that has another cause.
"""

import reprlib
from collections.abc import Callable
from typing import Any

import torch


def unboxed(*values: Any) -> list[Any]:
    """In a trace a NumPy scalar is an array, which no operator takes. This makes it Python's."""
    return [
        value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value
        for value in values
    ]


def _converts(value: Any, convert: Callable[[Any], object]) -> bool:
    # Reading a symbol or a tensor can fail for reasons of its own.
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return True
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    if isinstance(value, (str, bytes)):
        return False
    try:
        convert(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _is_bool(value: object) -> bool:
    return hasattr(value, "__bool__") and _converts(value, bool)


def _is_float(value: object) -> bool:
    return _converts(value, float)


def _is_int(value: object) -> bool:
    return not isinstance(value, float) and _converts(
        value, lambda x: int(x).to_bytes(8, "big", signed=True)
    )


def _are_ints(values: Any) -> bool:
    return all(map(_is_int, values))


def _are_sides(values: Any) -> bool:
    return isinstance(values, (tuple, list)) and _are_ints(x for x in values if x is not None)


def _or_none(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or test(value)


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    name: (test, rule)
    for names, test, rule in (
        ("causal is_causal enable_gqa deterministic return_lse", _is_bool, "a bool"),
        ("dropout_p", _is_float, "a float"),
        ("scale softmax_scale softcap", _or_none(_is_float), "a float or None"),
        ("free_sms dim", _is_int, "a 64-bit int"),
        ("bands max_seqlen_q max_seqlen_k", _or_none(_is_int), "a 64-bit int or None"),
        ("window window_size", _or_none(_are_sides), "a pair, each side a 64-bit int or None"),
        ("output_split_sizes input_split_sizes", _or_none(_are_ints), "64-bit ints, or None"),
    )
    for name in names.split()
}


def check_scalars(
    operation: str, error: type[Exception] = ValueError, /, **scalars: object
) -> None:
    """Raise `error`, in place of the one being handled, if one of `scalars` has the wrong type."""
    if torch.compiler.is_compiling():  # The tests cannot be traced, and would hide the error.
        return
    for name, value in scalars.items():
        test, rule = _RULES[name]
        if not test(value):
            raise error(
                f"{operation}: {name} is {reprlib.repr(value)}, but must be {rule}"
            ) from None
