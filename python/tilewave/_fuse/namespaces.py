"""Copies of a function in which some of the objects that it names are others."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch

from tilewave._fuse.functions import with_globals


class Substitute:
    """A function that passes for `real` in all but identity, and runs `ours` when it is called."""

    def __init__(self, real: object, ours: Callable[..., Any]) -> None:
        self._real, self._ours = real, ours

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ours(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __eq__(self, other: object) -> bool:
        return self._real == other

    def __hash__(self) -> int:
        return hash(self._real)


class _Namespace:
    def __init__(self, real: object, substitutes: Mapping[int, Any]) -> None:
        vars(self).update(_real=real, _substitutes=substitutes)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return self._substitutes.get(id(value), value)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._real, name, value)


def substituting(function: FunctionType, substitutes: Mapping[int, Any]) -> FunctionType:
    """The keys are ids, so whatever another library puts in a global's place is respected.

    The objects that they belong to must outlive the copy. One may be a global of `function`, or a
    function of `torch.nn.functional` by any of its paths.
    """
    table, real = dict(substitutes), function.__globals__
    named = (getattr(torch.nn.functional, name, None) for name in function.__code__.co_names)
    if any(id(each) in table for each in named):
        for namespace in torch, torch.nn, torch.nn.functional:
            table[id(namespace)] = _Namespace(namespace, table)
    return with_globals(function, lambda name: table.get(id(value := real[name]), value))
