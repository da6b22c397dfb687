"""Turns the overrides of PyTorch's attention operators on and off."""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import ClassVar
from weakref import WeakKeyDictionary

from tilewave._flash_registry import stand_in_for_fa3
from tilewave._internals.attention import outermost_forward
from tilewave._library import build, implement, ops
from tilewave._locks import state_lock
from tilewave._untraced import P, R, untraced


class _Overrides:
    def __init__(self) -> None:
        self._installed = False

    def install(self) -> None:
        with state_lock:
            if self._installed:
                return
            ops._install_overrides()
            stand_in_for_fa3()
            self._installed = True
        if lack := build.lack():
            message = f"{lack} Attention is left to PyTorch. {build.advice()}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class _Setting(AbstractContextManager[None]):
    """Takes effect when it is made. A `with` undoes it at its end, and decorating at once."""

    # The settings not yet undone, oldest first, each with the value to go back to. That of a plain
    # call leaves with its last reference, and its value stays until an enclosing block ends.
    _live: ClassVar["WeakKeyDictionary[_Setting, bool]"] = WeakKeyDictionary()

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._thread = threading.get_ident()
        self._entered = False
        self._apply()

    @untraced
    def __enter__(self) -> None:
        with state_lock:
            self._apply()
            self._entered = True

    @untraced
    def __exit__(self, *exception: object) -> None:
        self._undo()

    @untraced
    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        self._undo()

        @wraps(function)
        def switched(*args: P.args, **kwargs: P.kwargs) -> R:
            with enable() if self._enabled else disable():
                return function(*args, **kwargs)

        return switched

    def _apply(self) -> None:
        with state_lock:
            if self not in self._live:
                self._live[self] = ops._set_enabled(self._enabled)

    def _undo(self) -> None:
        with state_lock:
            if self not in self._live:
                return
            settings = list(self._live)
            before = self._live.pop(self)
            for newer in settings[settings.index(self) + 1 :]:
                # Another thread may be between its call and the start of its block.
                if newer._entered or newer._thread != self._thread:
                    self._live[newer] = before
                    return
                del self._live[newer]
            ops._set_enabled(before)


_overrides = _Overrides()
implement("_outermost_forward", outermost_forward)


@untraced
def enable() -> _Setting:
    """Send calls of PyTorch's `scaled_dot_product_attention`, `varlen_attn` and FlexAttention here.

    It takes effect at once and for all threads. `with tilewave.enable():` restores the previous
    setting when the block ends, and `@tilewave.enable()` makes each call of a function such a
    block. Of blocks that overlap in several threads, the newest one still open applies. A forward
    that tilewave served gets tilewave's backward even after its block. Fused AdamW is served too.

    In a build without the kernels every call is handed back, and the first `enable()` warns of it.
    """
    _overrides.install()
    return _Setting(enabled=True)


@untraced
def disable() -> _Setting:
    """Leave attention to PyTorch again. Like `enable()`, it works in a `with` or as a decorator."""
    return _Setting(enabled=False)
