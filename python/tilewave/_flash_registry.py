"""Lets a program activate "FA3" in torch's flash registry under `enable()`, without the package."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.nn.attention import register_flash_attention_impl

from tilewave._internals.attention import flash_implementations
from tilewave._library import ops


def _activate(stock: Any) -> Any:
    try:
        return stock()  # Its kernels then get the calls that tilewave hands back.
    except ImportError:
        if not ops._is_enabled():
            raise
    return SimpleNamespace(remove=lambda: None)


def stand_in_for_fa3() -> None:
    if stock := (flash_implementations.peek() or {}).get("FA3"):
        register_flash_attention_impl("FA3", register_fn=partial(_activate, stock))
