"""Finds the models whose layers call `transformers`' flash function by its name.

GPT-Neo and Bark do, as does much code on the Hub, where other models ask `AttentionInterface`.
Their files import that function only if a package is installed.
"""

import dis
import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

from torch import Tensor

from tilewave._internals import transformers as private

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class WindowedMask(NamedTuple):
    """The function gets this as its `attention_mask` from a layer that forgets its window."""

    mask: Tensor | None
    window: int


def wrap_function_of(model: type, wrapper: Wrapper) -> bool:
    """In the files of the class and of its bases. Returns whether any of them calls it."""
    return any([_wrap_in(each.__module__, wrapper) for each in model.__mro__])  # noqa: C419


@cache
def _wrap_in(file: str, wrapper: Wrapper) -> bool:
    from transformers.integrations.flash_attention import get_target_dtype

    names, stock = getattr(sys.modules.get(file), "__dict__", {}), private.flash_function()
    classes = (each for each in list(names.values()) if isinstance(each, type))
    # A file may have a function of its own with that name, or one of another library.
    if names.get(private.FLASH_FUNCTION, stock) is not stock or not any(
        each.__module__ == file and _calls_it(vars(each).get("forward")) for each in classes
    ):
        return False
    names[private.FLASH_FUNCTION] = wrapper(stock)
    names.setdefault("get_target_dtype", get_target_dtype)  # Bark imports the two together.
    if layer := names.get("GPTNeoFlashAttention2"):
        layer.forward = _with_local_window(layer.forward)
    return True


def _with_local_window(stock: Callable[..., Any]) -> Callable[..., Any]:
    """GPT-Neo's local layers have a window in eager attention, but give FlashAttention none."""

    @wraps(stock)
    def forward(
        layer: Any, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if layer.config.attention_layers[layer.layer_id] == "local":
            attention_mask = WindowedMask(attention_mask, layer.config.window_size)
        return stock(layer, hidden_states, attention_mask, *args, **kwargs)

    return forward


def _calls_it(forward: Any) -> bool:
    return inspect.isfunction(forward) and any(
        each.opname == "LOAD_GLOBAL" and each.argval == private.FLASH_FUNCTION
        for each in dis.get_instructions(inspect.unwrap(forward))
    )
