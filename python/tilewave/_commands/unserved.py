"""Tells a process that trained, and sent tilewave no attention call, the likely reason."""

import sys

import torch

from tilewave import _device
from tilewave._internals.compiler import is_dynamo_at_work
from tilewave._internals.training import before_each_backward
from tilewave._internals.transformers import asks_the_interface
from tilewave._library import ops
from tilewave._transformers.flash_names import calls_by_name
from tilewave._transformers.registration import implementations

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
    """A process has trained if it ran a backward pass, on any thread.

    A hook on the optimizer would miss updates that are written by hand, and would break the
    optimizer's graph under `torch.compile`.
    """

    def __init__(self) -> None:
        self.has_happened = False
        before_each_backward(self._note)

    def _note(self) -> None:
        # The compiler traces a backward pass for every graph that might have one.
        self.has_happened |= not is_dynamo_at_work()


def likely_reason() -> str:
    """One or two sentences. It starts no CUDA context."""
    uses_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    obstacle = _device.why_no_kernels() if uses_cuda else "It did not use a GPU either."
    return f"{_other_route()} {obstacle or ''}".rstrip()


def _other_route() -> str:
    if not ops._is_enabled():
        return "The script called tilewave.disable()."
    # The outermost model is the last to be built.
    for model, name in reversed(implementations.items()):
        if name not in (None, "sdpa", "tilewave"):
            return f'{model.__name__} has attn_implementation="{name}"{_advice_for(model)}.'
    if packages := [name for name in _PACKAGES if sys.modules.get(name)]:
        hint = ": import from tilewave.flash_attn instead" if "flash" in packages[0] else ""
        return f"It may be calling the kernels of {' or '.join(packages)}{hint}."
    return (
        "The model has no attention, or computes it with its own products and softmax: call "
        "torch.nn.functional.scaled_dot_product_attention instead."
    )


def _advice_for(model: type) -> str:
    if asks_the_interface(model):
        return ': try "tilewave"'
    return (
        ': try "flash_attention_2"' if calls_by_name(model) else ", and attention code of its own"
    )
