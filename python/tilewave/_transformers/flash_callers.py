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

_GPT_NEO, _GPT_J, *_ = FILES = tuple(
    f"transformers.models.{name}.modeling_{name}" for name in ("gpt_neo", "gptj", "falcon", "bark")
)


class Forgotten(NamedTuple):
    """What some models give eager attention, but not the function. It travels as their mask."""

    mask: Tensor | None
    position_ids: Tensor | None = None
    window: int | None = None


def wrap_function_of(model: type, wrapper: Wrapper) -> bool:
    """In the files of the class and of its bases. Returns whether any of them calls it."""
    return any([wrap_in(each.__module__, wrapper) for each in model.__mro__])  # noqa: C419


@cache
def wrap_in(file: str, wrapper: Wrapper) -> bool:
    """For a file that has been imported to its end."""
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
    if file in (_GPT_NEO, _GPT_J):
        names["create_causal_mask"] = _with_position_ids(names["create_causal_mask"])
    if file == _GPT_NEO:
        layer = names["GPTNeoFlashAttention2"]
        layer.forward = _with_local_window(layer.forward)
    return True


def _with_position_ids(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def create_mask(**kwargs: Any) -> Any:
        mask = stock(**kwargs)
        is_flash = private.implementation_of(kwargs["config"]) == "flash_attention_2"
        return Forgotten(mask, kwargs.get("position_ids")) if is_flash else mask

    return create_mask


def _with_local_window(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def forward(
        layer: Any, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if layer.config.attention_layers[layer.layer_id] == "local":
            given = (
                attention_mask
                if isinstance(attention_mask, Forgotten)
                else Forgotten(attention_mask)
            )
            attention_mask = Forgotten(given.mask, given.position_ids, layer.config.window_size)
        return stock(layer, hidden_states, attention_mask, *args, **kwargs)

    return forward


def _calls_it(forward: Any) -> bool:
    return inspect.isfunction(forward) and any(
        each.opname == "LOAD_GLOBAL" and each.argval == private.FLASH_FUNCTION
        for each in dis.get_instructions(inspect.unwrap(forward))
    )
