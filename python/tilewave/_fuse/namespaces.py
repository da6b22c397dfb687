"""Copies of a function in which some of the objects that it names are others."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch

from tilewave._fuse.functions import with_globals


class _Namespace:
    def __init__(self, real: object, substitutes: Mapping[int, Any]) -> None:
        self._real, self._substitutes = real, substitutes

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return self._substitutes.get(id(value), value)


def substituting(function: FunctionType, substitutes: Mapping[int, Any]) -> FunctionType:
    """The keys are ids, so whatever another library puts in a global's place is respected.

    The objects that they belong to must outlive the copy. One may be a global of `function`, or a
    function of `torch.nn.functional` by any of its paths.
    """
    table, real = dict(substitutes), function.__globals__
    if any(
        id(getattr(torch.nn.functional, name, None)) in table for name in function.__code__.co_names
    ):
        for namespace in torch, torch.nn, torch.nn.functional:
            table[id(namespace)] = _Namespace(namespace, table)
    return with_globals(function, lambda name: table.get(id(value := real[name]), value))
