"""Registers the implementation with `transformers`, now or whenever that is imported."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilewave._transformers.forward import attention_forward
from tilewave._transformers.mask import make_mask

NAME = "tilewave"

_MODELING = "transformers.modeling_utils"
_MASKING = "transformers.masking_utils"


def register_when_imported() -> None:
    hook = _ImportHook()
    hook.try_to_register()
    if not hook.is_done:
        sys.meta_path.insert(0, hook)


class _ImportHook:
    """Finds no module of its own. It is never removed, since an import may be walking the list."""

    def __init__(self) -> None:
        self.is_done = False

    def try_to_register(self) -> None:
        """Imports nothing, so it is safe under the import lock."""
        if self.is_done or _MODELING not in sys.modules:
            return
        # A module may be half imported, or of a version without these classes.
        with suppress(Exception):
            functions = sys.modules[_MODELING].AttentionInterface
            # First the mask: without one, transformers would drop the padding in silence.
            sys.modules[_MASKING].AttentionMaskInterface.register(NAME, make_mask)
            functions.register(NAME, attention_forward)
            self.is_done = True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # For when the hook came too late to wrap the loader: with TILEWAVE=1, it can be the
        # `import torch` at the top of that very module which imports tilewave.
        self.try_to_register()
        if self.is_done or name not in (_MODELING, _MASKING):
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
