"""Wraps a method of PyTorch's for a while."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from tilewave._untraced import never_compiled


def wrap_method(undo: ExitStack, owner: type, name: str, around: Callable[..., Any]) -> None:
    """Have a method call `around` with the original and its arguments."""
    original = getattr(owner, name)
    is_inherited = name not in vars(owner)

    @wraps(original)
    @never_compiled
    def wrapper(*args: object, **kwargs: object) -> object:
        return around(original, *args, **kwargs)

    def restore() -> None:
        # If another library has wrapped ours meanwhile, both stay. Ours does no harm.
        if vars(owner).get(name) is not wrapper:
            return
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    undo.callback(restore)
