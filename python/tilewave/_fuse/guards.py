"""The conditions under which a traced function would do the same again.

They are checked before every call, and a step may be bound by the host. So they are compiled into
one Python function, which reads each attribute once. Its source holds no text but this file's:
every name and value from outside is a constant among its globals.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType, ModuleType
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from tilewave._fuse import tensors
from tilewave._fuse.tensors import PLAIN, Signature, is_ordinary, signature_of

SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
SEQUENCES = frozenset({tuple, list, torch.Size})
MISSING = object()

# Each takes what it checks. It gives the tensors that the kernel reads, or None if a guard fails.
ModuleCheck = Callable[[Any], list[Tensor] | None]
ArgumentCheck = Callable[[tuple[Any, ...], dict[str, Any]], list[Tensor] | None]


def _describe(value: Any) -> object:
    """All that the traced code can have learnt from it."""
    kind = type(value)
    if kind in SCALARS:
        return kind, value
    if is_ordinary(value):
        return value.dtype, value.device, value.shape, value.stride()
    if isinstance(value, Tensor):
        return signature_of(value)
    if isinstance(value, nn.Module):
        return nn.Module
    if kind in SEQUENCES:
        return kind, *map(_describe, value)
    if kind is partial:
        return value.func, _describe([*value.args, *value.keywords, *value.keywords.values()])
    if kind is MethodType:
        return value.__func__
    return value if callable(value) or value is MISSING or kind is ModuleType else kind


class _Function:
    """The source of a function, line by line. Each `{}` in a line stands for a constant."""

    def __init__(self, parameters: str) -> None:
        self._lines = [f"def check({parameters}):"]
        self._constants: dict[str, Any] = {}

    def add(self, line: str, *constants: object) -> None:
        names = [f"c{len(self._constants) + at}" for at in range(len(constants))]
        self._constants.update(zip(names, constants, strict=True))
        self._lines.append("    " + line.format(*names))

    def require(self, condition: str, *constants: object) -> None:
        self.add(f"if not ({condition}): return None", *constants)

    def require_scalar(self, x: str, value: object) -> None:
        self.require(f"{x} is {{}} or type({x}) is {{}} and {x} == {{}}", value, type(value), value)

    def require_tensor(self, x: str, like: Tensor | Signature) -> None:
        self.require(f"type({x}) in {{}} and {x}.layout is {{}}", PLAIN, torch.strided)
        self.require(f"{x}.dtype is {{}} and {x}.device == {{}}", like.dtype, like.device)
        self.require(f"not {x}.is_nested")

    def compile(self, results: Sequence[str]) -> Any:
        source = "\n".join([*self._lines, f"    return [{', '.join(results)}]"])
        scope = dict(self._constants)
        exec(compile(source, "<tilewave guards>", "exec"), scope)
        return scope["check"]


class Guards:
    """On a module's attributes, and on the globals and cells that its code reads."""

    def __init__(self) -> None:
        self._function = _Function("module")
        self._variables = {"": "module"}  # By path.
        self._guarded: set[tuple[str, str]] = set()  # Each an owner, and what is asked of it.

    def _variable(self, path: str) -> str:
        if path not in self._variables:
            owner, _, name = path.rpartition(".")
            read = f"getattr({self._variable(owner)}, {{}}, {{}})"
            self._variables[path] = f"v{len(self._variables)}"
            self._function.add(f"{self._variables[path]} = {read}", name, MISSING)
        return self._variables[path]

    def _require(self, path: str, condition: str, *constants: object) -> None:
        if (path, condition) not in self._guarded:
            self._guarded.add((path, condition))
            self._function.require(condition.replace("$", self._variable(path)), *constants)

    def keep_value(self, path: str, value: Any) -> None:
        if (path, "value") in self._guarded:
            return
        self._guarded.add((path, "value"))
        if type(value) in SCALARS:
            self._function.require_scalar(self._variable(path), value)
        elif is_ordinary(value):
            self._function.require_tensor(self._variable(path), value)
            self._require(path, "$.shape == {} and $.stride() == {}", value.shape, value.stride())
        elif isinstance(value, nn.Module):
            self._require(path, "isinstance($, {})", nn.Module)
        else:
            self._require(path, "{}($) == {}", _describe, _describe(value))

    def keep_plain(self, path: str) -> None:
        """It stays a tensor of no subclass. An operator checks the rest."""
        self._require(path, "type($) in {}", PLAIN)

    def keep_type(self, path: str, kind: type) -> None:
        # A parametrised module has a class of its own, which would keep it alive.
        self._require(path, "type($) is {}()", ref(kind))

    def keep_answer(self, path: str, question: Callable[[Any], object], answer: object) -> None:
        self._function.require(f"{{}}({self._variable(path)}) is {{}}", question, answer)

    def keep_global(self, namespace: dict[str, Any], name: str) -> None:
        if (key := (str(id(namespace)), name)) not in self._guarded:
            self._guarded.add(key)
            value = namespace.get(name, MISSING)
            self._function.require("{}({}, {}) is {}", namespace.get, name, MISSING, value)

    def keep_object(self, look_up: Callable[[], object], value: object) -> None:
        self._function.require("{}() is {}", look_up, value)

    def compile(self, results: Sequence[str | None] = ()) -> ModuleCheck:
        """`results` are the paths of the tensors to give."""
        variables = ["None" if path is None else self._variable(path) for path in results]
        check: ModuleCheck = self._function.compile(variables)
        return check


def argument_check(
    arguments: Sequence[Any], keywords: tuple[str, ...], autocast: torch.dtype | None
) -> ArgumentCheck:
    """Each argument is a Signature, or a scalar's type and value. The last have `keywords`."""
    function, positional = _Function("args, kwargs"), len(arguments) - len(keywords)
    names = [f"v{at}" for at in range(len(arguments))]
    function.require("len(args) == {}", positional)
    if keywords:
        function.require("tuple(kwargs) == {}", keywords)
        function.add(f"[{', '.join(names)}] = *args, *kwargs.values()")
    else:
        function.require("not kwargs")
        function.add(f"[{', '.join(names)}] = args")
    given = []
    for name, each in zip(names, arguments, strict=True):
        if isinstance(each, Signature):
            given.append(name)
            function.require_tensor(name, each)
            function.require(f"len(shape := {name}.shape) == {{}}", each.rank)
            function.require("not shape or shape[-1] == {}", each.width)
        else:
            function.require_scalar(name, each[1])
    function.require("{}.autocast_dtype() is {}", tensors, autocast)
    check: ArgumentCheck = function.compile(given)
    return check
