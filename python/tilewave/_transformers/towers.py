"""Has vision and audio towers make one packed call under "tilewave", not one for each window.

They give their lengths only to what `is_flash_attention_requested` takes for flash attention. Other
code drops masks on that answer, so it changes only in a tower's own file, and for its own config.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from tilewave._internals.transformers import implementation_of

_QUESTION = "is_flash_attention_requested"


def pack_calls_of(module: nn.Module) -> None:
    """If it is one that passes lengths to flash attention alone."""
    forward = inspect.unwrap(type(module).forward)
    code, names = getattr(forward, "__code__", None), getattr(forward, "__globals__", {})
    if code is None or _QUESTION not in code.co_names or _QUESTION not in names:
        return
    # The keywords of a call are a tuple among the constants.
    if any(isinstance(each, tuple) and "cu_seq_lens_q" in each for each in code.co_consts):
        configs = getattr(names[_QUESTION], "tower_configs", ())
        if type(module.config) not in configs:
            names[_QUESTION] = _also_for(names[_QUESTION], (*configs, type(module.config)))


def _also_for(stock: Callable[..., bool], configs: tuple[type, ...]) -> Callable[..., bool]:
    def is_requested(config: object = None, *args: Any, **kwargs: Any) -> bool:
        is_ours = isinstance(config, configs) and implementation_of(config) == "tilewave"
        return is_ours or stock(config, *args, **kwargs)

    vars(is_requested)["tower_configs"] = configs
    return is_requested
