"""Tells a process that trained, and sent tilewave no attention call, the likely reason."""

import sys
import threading
from functools import wraps
from typing import Any

import torch

from tilewave import _device
from tilewave._internals.training import next_node_number
from tilewave._library import ops

_PACKAGES = (
    "flash_attn",
    "flash_attn_interface",
    "flash_attn_3",
    "xformers",
    "transformer_engine",
    "sageattention",
    "natten",
)


class Training:
    """A process has trained if it made an optimizer, and after that an autograd graph.

    Nothing runs in a step: a hook on the optimizer would break its graph under `torch.compile`.
    """

    def __init__(self) -> None:
        self._first_node: int | None = None
        construct = torch.optim.Optimizer.__init__

        @wraps(construct)
        def note_and_construct(*args: Any, **kwargs: Any) -> None:
            if self._first_node is None and not torch.compiler.is_compiling():
                # Another thread's nodes cannot be seen at exit, so its optimizer must do.
                is_main = threading.current_thread() is threading.main_thread()
                self._first_node = next_node_number() if is_main else -1
            construct(*args, **kwargs)

        torch.optim.Optimizer.__init__ = note_and_construct  # type: ignore[method-assign]

    def start_afresh(self) -> None:
        """In a forked child, which may go on to use its parent's optimizer."""
        if self._first_node is not None:
            self._first_node = next_node_number()

    def has_happened(self) -> bool:
        if self._first_node is None or torch.utils.data.get_worker_info() is not None:
            return False
        return bool(next_node_number() > self._first_node)


def likely_reason() -> str:
    """One or two sentences. It starts no CUDA context."""
    uses_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    obstacle = _device.why_no_kernels() if uses_cuda else "It did not use a GPU either."
    return f"{_other_route()} {obstacle or ''}".rstrip()


def _other_route() -> str:
    from tilewave._transformers.registration import implementations

    if not ops._is_enabled():
        return "The script called tilewave.disable()."
    # The outermost model is the last to be built.
    for model, name in reversed(implementations.items()):
        if name not in (None, "sdpa", "tilewave"):
            return f'{model} has attn_implementation="{name}": try "tilewave".'
    if packages := [name for name in _PACKAGES if sys.modules.get(name)]:
        hint = ": import from tilewave.flash_attn instead" if "flash" in packages[0] else ""
        return f"It may be calling the kernels of {' or '.join(packages)}{hint}."
    return (
        "The model has no attention, or computes it with its own products and softmax: call "
        "torch.nn.functional.scaled_dot_product_attention instead."
    )
