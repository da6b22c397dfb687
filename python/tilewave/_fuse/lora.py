"""peft's LoRA layer, whose second product can add itself to the result of the base layer.

Each call first runs peft's `forward` on stand-ins, which compute nothing and note what it does.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from tilewave._fuse import linear, saving, tensors
from tilewave._fuse.patching import site_of, unwrapped
from tilewave._fuse.sandbox import forward_if_bare
from tilewave._fuse.symbols import refuse
from tilewave._library import ops

NAME = "lora.Linear"  # The name of its class alone would read as PyTorch's.
_DROPOUT, _IDENTITY = nn.Dropout.forward, nn.Identity.forward
_OTHER_FORM = "it does not add one plain adapter to an nn.Linear: none is active, or it has a hook"
_OTHER_OPERANDS = "a bias, a mode, an odd vocabulary, or tensors that are not plain and dense"


def is_pefts(forward: Any) -> bool:
    name = forward.__globals__.get("__name__"), forward.__qualname__
    return name == ("peft.tuners.lora.layer", "Linear.forward")


def why_left(layer: Any) -> str | None:
    if not linear.is_stock_forward(unwrapped(type(layer.base_layer).forward)):
        return "its base layer is no nn.Linear"
    return "its adapter is a variant of LoRA, such as DoRA" if layer.lora_variant else None


class _Noted:
    """A symbolic tensor or dtype. `form` is the expression that computes it."""

    def __init__(self, *form: Any, dtype: torch.dtype | None = None) -> None:
        self.form, self._dtype = form, dtype

    @property
    def dtype(self) -> Any:
        return self._dtype or _Noted("dtype", self.form)

    def to(self, dtype: Any) -> "_Noted":
        return _Noted("to", self.form, getattr(dtype, "form", dtype))

    def __mul__(self, factor: object) -> "_Noted":
        return _Noted("*", self.form, factor)

    def __add__(self, other: "_Noted") -> "_Noted":
        return _Noted("+", self.form, other.form)

    __eq__ = __ne__ = __bool__ = __iadd__ = __imul__ = refuse("does more with a tensor")


class _Module:
    """A proxy for a module and its children. Calling it gives an expression, and runs nothing."""

    def __init__(self, real: Any) -> None:
        vars(self)["_real"] = real

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return _Module(value) if isinstance(value, nn.Module) else value

    def __getitem__(self, key: str) -> "_Module":
        module = self._real[key]
        if is_parametrized(module):  # Reading its weight would run code, which may have a state.
            raise TypeError("it is parametrized")
        return _Module(module)

    def __call__(self, x: _Noted) -> _Noted:
        return _Noted("call", self._real, x.form)

    __setattr__ = refuse("sets an attribute")


def _form_of(forward: Any, layer: Any, x: Tensor) -> Any:
    if layer.merged or layer.lora_variant:  # Its methods would then get at the real modules.
        return None
    try:
        return forward(_Module(layer), _Noted("x", dtype=x.dtype)).form
    except Exception:
        return None


def _is_linear(module: nn.Module) -> bool:
    """Whether calling it is only `F.linear` on plain tensors, so that its result is not shared."""
    return (
        linear.is_stock_forward(forward_if_bare(module))
        and F.linear is linear.STOCK_LINEAR
        and not is_parametrized(module)
        and tensors.is_ordinary(module.weight)
        and (module.bias is None or tensors.is_ordinary(module.bias))
    )


def _cast(x: Tensor, dtype: torch.dtype, dropout: Any, first: nn.Module) -> Tensor:
    """`x` for the adapter. It is not widened if autocast would only narrow it again."""
    if dtype is torch.float32 and x.dtype is tensors.autocast_dtype() and _is_linear(first):
        # Which elements a dropout drops depends on the dtype.
        forward = forward_if_bare(dropout)
        if forward is _IDENTITY or (forward is _DROPOUT and not dropout.training):
            return saving.to_save(x)
    return x.to(dtype)


def _run(form: Any, x: Tensor) -> Tensor | None:
    match form:
        case (
            "to",
            ("+", ("call", base, ("x",)), ("*", ("call", second, thin), int() | float() as scale)),
            ("dtype", ("call", also_base, ("x",))),
        ) if base is also_base and _is_linear(base) and _is_linear(second):
            pass
        case _:
            return None
    match thin:
        case ("call", first, ("call", dropout, ("x",))):
            dtype = x.dtype
        case ("call", first, ("call", dropout, ("to", ("x",), torch.dtype() as dtype))):
            pass
        case _:
            return None

    result: Tensor = base(x)
    thin, weight = first(dropout(_cast(x, dtype, dropout, first))), second.weight
    total: Tensor | None = None
    if (
        second.bias is None
        and tensors.is_ordinary(thin)
        and not linear.is_large_odd_head(thin, weight, None)
    ):
        # Asking also notes the call, for a recomputation in which `second` has gained a hook.
        is_fused = (site := site_of(second)) is not None and site.is_fused(second)
        options = scale, tensors.autocast_dtype(), is_fused
        total = ops._add_thin_product.default(result, thin, weight, *options)
    if total is None:
        tensors.count_handed_back(NAME, _OTHER_OPERANDS)
        total = result + second(thin) * scale
    return total.to(result.dtype)


def route(forward: Any, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) != 1 or kwargs or not tensors.is_ordinary(x := args[0]):
        reason = "it is given `adapter_names`, or anything but one plain tensor"
    elif not tensors.has_kernels(x.device):
        reason = f"device {x.device}"
    elif (out := _run(_form_of(forward, layer, x), x)) is not None:
        return out
    else:
        reason = _OTHER_FORM
    tensors.count_handed_back(NAME, reason)
    return forward(layer, *args, **kwargs)
