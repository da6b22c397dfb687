"""Registers tilewave with a library that is slow to import, now or whenever that is imported."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(names: Sequence[str], register: Callable[..., None]) -> None:
    """Calls `register` with these modules, once it can. It must import nothing."""
    hook = _ImportHook(names, register)
    hook.try_to_register()
    if not hook.is_done:
        sys.meta_path.insert(0, hook)


class _ImportHook:
    """Finds no module of its own. It is never removed, since an import may be walking the list."""

    def __init__(self, names: Sequence[str], register: Callable[..., None]) -> None:
        self._names = names
        self._register = register
        self.is_done = False

    def try_to_register(self) -> None:
        if self.is_done or self._names[0] not in sys.modules:
            return
        # A module may be half imported, or of a version without the names that `register` needs.
        with suppress(Exception):
            self._register(*(sys.modules[name] for name in self._names))
            self.is_done = True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # For when the hook came too late to wrap the loader: with TILEWAVE=1, it can be the
        # `import torch` at the top of that very module which imports tilewave.
        self.try_to_register()
        if self.is_done or name not in self._names:
            return None
        with suppress(Exception):
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if (spec := finder.find_spec(name, path, target)) is not None:
                    self._register_after(spec.loader)
                    return spec
        return None

    def _register_after(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            self.try_to_register()

        loader.exec_module = exec_module
