"""Copies of a Python function that see other globals. The function itself stays as it is."""

import dis
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any

from tilewave._untraced import never_compiled

_HOMES_IN_TORCH = "torch.functional", "torch.nn.functional", "torch.nn.modules.linear"
_COMPREHENSIONS = "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"


class _Globals(dict[str, Any]):
    """CPython asks a subclass of dict for each global at each use, so no value goes stale."""

    def __init__(
        self, function: FunctionType, look_up: Callable[[str], Any], builtins: Any
    ) -> None:
        real = function.__globals__
        super().__init__({name: real[name] for name in real if name.startswith("__")})
        self["__builtins__"] = real.get("__builtins__") if builtins is None else builtins
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


def with_globals(
    function: FunctionType,
    look_up: Callable[[str], Any],
    closure: tuple[CellType, ...] | None = None,
    builtins: dict[str, Any] | None = None,
) -> FunctionType:
    """`look_up` raises KeyError for a name that is a builtin."""
    copy = FunctionType(
        function.__code__.replace(),
        _Globals(function, look_up, builtins),
        argdefs=function.__defaults__,
        closure=closure or function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    never_compiled(copy)
    return copy


def is_torchs_own(function: object) -> bool:
    """And no patch of it, which a program may have made before it imported tilewave."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__") in _HOMES_IN_TORCH
    return isinstance(function, BuiltinFunctionType)


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_of(constant)


@cache
def globals_read(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in instructions_of(code) if each.opname == "LOAD_GLOBAL")


def shares_globals(code: CodeType) -> bool:
    """Whether it defines a function that reads one. Dynamo could not compile a copy's."""
    return any(
        shares_globals(inner) if inner.co_name in _COMPREHENSIONS else globals_read(inner)
        for inner in code.co_consts
        if isinstance(inner, CodeType)
    )


@cache
def compares_identities(code: CodeType) -> bool:
    """But for `is None` and the like. No stand-in can pass for the real object there."""
    return any(
        step.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for before, step in pairwise(instructions_of(code))
    )


@cache
def sets_globals(function: FunctionType) -> bool:
    """A copy would set its own."""
    return "globals" in function.__code__.co_names or any(
        each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        for each in instructions_of(function.__code__)
    )


def redecorated(function: Any, change: Callable[[FunctionType], FunctionType]) -> Any:
    """`function` with its decorators around change(what they wrap), or None if one hides that."""
    if not isinstance(function, FunctionType):
        return None
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return change(function)
    cells = function.__closure__ or ()
    holds_inner = [cell != CellType() and cell.cell_contents is inner for cell in cells]
    if not any(holds_inner) or sets_globals(function):
        return None
    if (changed := redecorated(inner, change)) is None:
        return None
    closure = (
        CellType(changed) if is_it else cell for cell, is_it in zip(cells, holds_inner, strict=True)
    )
    return with_globals(function, function.__globals__.__getitem__, tuple(closure))
