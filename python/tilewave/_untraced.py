"""Keeps `torch.compile` out of the functions that read or change process-wide state."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from tilewave._internals.attention import DYNAMO, disable_dynamo, skip_in_dynamo

P = ParamSpec("P")
R = TypeVar("R")


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` a graph break. Dynamo would run its operators an extra time while tracing."""
    # Its first call imports Dynamo, which takes seconds that an eager script should not pay.
    disabled: Callable[P, R] = disable_dynamo(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling() or DYNAMO in sys.modules:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that only PyTorch's internals call: Dynamo skips its frame, at no cost."""
    skip_in_dynamo(function, callees_too=False)
    return function


def outside_dynamo(function: Callable[P, R]) -> Callable[P, R]:
    """Dynamo skips `function` and all that it calls, as it must when one runs at a graph break."""
    skip_in_dynamo(function, callees_too=True)
    return function
