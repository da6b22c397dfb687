"""Sees through the `kernels` package, which makes modules of transformers' rotary functions.

Such a module calls the function, until `kernelize` gives it, or a layer's own copy of it, a
`forward` from the Hub. That choice of the user's is respected.
"""

from inspect import getclosurevars
from typing import Any

from torch import nn


def function_in(value: object) -> Any:
    """The function that `value` wraps, or `value` if it is no such module."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        return getclosurevars(type(value).forward).nonlocals.get("func", value)
    return value


def is_replaced(wrapper: nn.Module) -> bool:
    return "forward" in vars(wrapper)


def has_replaced_functions(layer: nn.Module) -> bool:
    copies = vars(layer).get("_kernel_funcs")
    return copies is not None and any(map(is_replaced, copies.values()))
