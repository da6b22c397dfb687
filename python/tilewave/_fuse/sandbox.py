"""Runs a layer's code on symbols, with no way to touch anything real.

All that the code reads, from its module, its globals and its closure, passes through `admit`. That
gives it a harmless stand-in, or refuses. Each read leaves a guard, which is checked before every
call: while the guards hold, the code would do the same again.
"""

import builtins
import math
import sys
from collections.abc import Callable
from functools import partial
from inspect import getattr_static
from operator import attrgetter
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tilewave._fuse import functions, symbols
from tilewave._fuse.guards import MISSING, SCALARS, SEQUENCES, Guards
from tilewave._fuse.patching import unwrapped
from tilewave._fuse.symbols import Symbol, Trace, Unproven, refuse
from tilewave._internals.fuse import is_bare

_PURE_BUILTINS = "bool float getattr hasattr int len list max min range slice tuple zip"
_BUILTINS = {name: getattr(builtins, name) for name in _PURE_BUILTINS.split()}
_CHILD_WIDTH = 32


def runs_code(owner: object, name: str) -> bool:
    """Whether reading this attribute may do anything, as a property's getter may."""
    stored = getattr_static(type(owner), name, None)
    if hasattr(stored, "__get__") and type(stored) not in (FunctionType, staticmethod):
        return True
    fallback = getattr(type(owner), "__getattr__", None)
    is_stored = getattr_static(owner, name, MISSING) is not MISSING
    return not is_stored and fallback not in (None, nn.Module.__getattr__)


def forward_if_bare(module: Any) -> Any:
    """Its class's own `forward`, if calling the module runs that and nothing else."""
    return unwrapped(getattr(type(module), "forward", None)) if is_bare(module) else None


class _FixedList(list[Any]):
    append = extend = insert = pop = remove = clear = reverse = sort = refuse("changes a list")
    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse("changes a list")


def stand_in(read: Callable[[str], Any], call: Callable[..., Any]) -> Any:
    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            return read(name) if name != "__class__" else StandIn

        __call__ = staticmethod(call)
        __setattr__ = __delattr__ = refuse("sets an attribute")
        __eq__ = __bool__ = __hash__ = refuse("compares objects")

    return StandIn()


class Sandbox:
    def __init__(self, trace: Trace, module: nn.Module | None, guards: Guards) -> None:
        self.trace, self._module, self.guards = trace, module, guards
        # For each of the trace's sources that is one: the path of an attribute that is a tensor,
        self.attributes: dict[int, str] = {}
        # or the name of a submodule and the symbol that it was called with.
        self.calls: dict[int, tuple[str, Symbol]] = {}
        self.may_read_dtypes = False
        self._stand_ins: dict[object, Any] = {}

    @property
    def child_dtype(self) -> torch.dtype:
        """What a submodule's result is taken to have."""
        return self.trace.autocast or self.trace.sources[0].dtype

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        owner = [] if self._module is None else [self._object("", self._module)]
        return self._admit(function)(*owner, *args, **kwargs)

    def _admit(self, value: Any, path: str | None = None, label: str = "") -> Any:
        """`path` leads to it from the module, if it is an attribute."""
        if type(value) in SCALARS:
            return value
        if type(value) in SEQUENCES and (path is not None or type(value) is not list):
            items = (self._admit(each, label=label) for each in value)
            return _FixedList(items) if type(value) is list else tuple(items)
        if id(value) in symbols.FUNCTIONS:
            return self._once(id(value), lambda: partial(symbols.FUNCTIONS[id(value)]))
        if getattr(value, "__self__", None) is math:
            return value
        if type(value) is partial:
            keywords = {name: self._admit(each) for name, each in value.keywords.items()}
            return partial(self._admit(value.func), *self._admit(value.args), **keywords)
        if type(value) is MethodType and path is not None:
            owner = path.rpartition(".")[0]
            if value.__self__ is self.at(owner):
                return partial(self._admit(value.__func__), self._object(owner, value.__self__))
        if type(value) is FunctionType and value.__module__ != "torch.nn.functional":
            return self._once(id(value), lambda: self._function(value))
        if isinstance(value, ModuleType):
            return self._once(id(value), lambda: self._namespace(value))
        if isinstance(value, Tensor) and path is not None:
            return self._once(path, lambda: self._tensor(path, value))
        if path is not None and (isinstance(value, nn.Module) or not callable(value)):
            return self._object(path, value)
        raise Unproven(f"uses {label or getattr(value, '__qualname__', type(value).__name__)}")

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._stand_ins:
            self._stand_ins[key] = make()
        return self._stand_ins[key]

    def at(self, path: str) -> Any:
        return attrgetter(path)(self._module) if path else self._module

    def _guarded(self, look_up: Callable[[], Any], label: str) -> Any:
        value = look_up()
        self.guards.keep_object(look_up, value)
        return self._admit(value, label=label)

    def _global(self, namespace: dict[str, Any], name: str, label: str) -> Any:
        self.guards.keep_global(namespace, name)
        return self._admit(namespace.get(name, MISSING), label=label)

    def _namespace(self, namespace: ModuleType) -> Any:
        def read(name: str) -> Any:
            return self._global(vars(namespace), name, f"{namespace.__name__}.{name}")

        return stand_in(read, refuse("calls a Python module"))

    def _function(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        steps = list(functions.instructions_of(code))
        sets_cells = any(s.opname == "STORE_DEREF" and s.argval in code.co_freevars for s in steps)
        if sets_cells or functions.sets_globals(function):
            raise Unproven("sets a variable outside itself")
        if any(step.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH") for step in steps):
            raise Unproven("has a `with` or a `try`")
        if functions.compares_identities(code):
            raise Unproven("compares objects")
        names = {step.argval for step in steps if type(step.argval) is str}
        if any(name.startswith("__") for name in names - {*code.co_freevars}) or (
            "__class__" in code.co_names
        ):
            raise Unproven("looks into Python's objects")
        self.may_read_dtypes |= not names.isdisjoint(("dtype", "to", "type_as"))

        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def look_up(name: str) -> Any:
            if name == "super" and "__class__" in cells and name not in function.__globals__:
                return partial(self._super, cells["__class__"].cell_contents)
            if name in function.__globals__:
                return self._global(function.__globals__, name, name)
            if name not in _BUILTINS:
                raise Unproven(f"uses {name}")
            return _BUILTINS[name]

        closure = tuple(
            CellType(
                None
                if name == "__class__"
                else self._guarded(partial(getattr, cell, "cell_contents"), name)
            )
            for name, cell in cells.items()
        )
        copy = functions.with_globals(function, look_up, closure, builtins={})
        copy.__defaults__ = self._admit(function.__defaults__)
        keywords = function.__kwdefaults__ or {}
        copy.__kwdefaults__ = {name: self._admit(each) for name, each in keywords.items()}
        return copy

    def _super(self, kind: Any) -> Any:
        caller = sys._getframe(1)
        owner = self._object("", self._module)
        if caller.f_locals[caller.f_code.co_varnames[0]] is not owner:
            raise Unproven("uses super in a submodule")
        parent = super(kind, type(self._module))

        def read(name: str) -> Any:
            method = self._guarded(lambda: unwrapped(getattr(parent, name)), f"super().{name}")
            return partial(method, owner)

        return stand_in(read, refuse("calls super"))

    def _tensor(self, path: str, tensor: Tensor) -> Symbol:
        if tensor.dim() != 1 or not tensor.is_floating_point():
            raise Unproven(f"computes with `{path}`, which is no vector of floats")
        self.attributes[len(self.trace.sources)] = path
        return self.trace.source(tensor.dtype, 1, len(tensor), hidden=0)

    def _object(self, path: str, real: Any) -> Any:
        def read(name: str) -> Any:
            whole = f"{path}.{name}".lstrip(".")
            if path:
                self.guards.keep_type(path, type(real))
            if runs_code(real, name):
                raise Unproven(f"reads `{whole}`, which is computed")
            value = getattr(real, name, MISSING)
            self._guard_value(whole, value)
            if value is MISSING:
                raise AttributeError(name)
            return self._admit(value, whole, label=f"`{whole}`")

        return self._once(path, lambda: stand_in(read, partial(self._call_child, path, real)))

    def _guard_value(self, path: str, value: Any) -> None:
        self.guards.keep_value(path, value)

    def trace_child(self, name: str, forward: Any, x: Any) -> Any:
        return self._admit(forward)(self._object(name, self.at(name)), x)

    def _call_child(self, name: str, child: Any, *args: Any, **kwargs: Any) -> Symbol:
        """An activation is traced. Any other submodule is opaque, and will really be called."""
        is_simple = len(args) == 1 and isinstance(args[0], Symbol) and not kwargs
        if not (is_simple and isinstance(child, nn.Module) and name and "." not in name):
            raise Unproven(f"calls `{name}` with more than a tensor")
        (x,) = args
        is_empty = not any(True for _ in (*child.children(), *child.parameters()))
        if is_empty and (result := self._activation_of(name, x)) is not None:
            return result
        self.calls[len(self.trace.sources)] = name, x
        rank = x.numbers.dim()
        return self.trace.source(self.child_dtype, rank, _CHILD_WIDTH, hidden=rank)

    def _activation_of(self, name: str, x: Symbol) -> Symbol | None:
        first, forward = len(self.trace.symbols), forward_if_bare(self.at(name))
        self.guards.keep_answer(name, forward_if_bare, forward)
        try:
            result = self.trace_child(name, forward, x)
        except Exception:
            return None
        used = {each.made_by for each in self.trace.symbols[first:]}
        is_activation = used <= symbols.ARITHMETIC | symbols.CURVES | {"chunk"}
        return result if is_activation and isinstance(result, Symbol) else None
