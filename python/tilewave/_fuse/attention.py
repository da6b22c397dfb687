"""Our attention for a transformers model, under whichever implementation its config names.

The model still makes its masks for that implementation, so they mean what they meant.
"""

import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from inspect import signature
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewave
from tilewave import _device
from tilewave._fuse import functions, tensors
from tilewave._fuse.namespaces import Substitute, substituting
from tilewave._internals.fuse import forward_hooks, is_plain_eager, without_modes

_STOCK_SDPA = F.scaled_dot_product_attention
_SDPA_MODULE = "transformers.integrations.sdpa_attention"
_EAGER_PARAMETERS = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout"}


def is_registry(value: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return type(value) is getattr(modeling, "AttentionInterface", None)


class Registry:
    """In place of `ALL_ATTENTION_FUNCTIONS`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __contains__(self, name: str) -> bool:
        return name in self._real

    def __getitem__(self, name: str) -> Any:
        return _in_place_of(self._real[name])

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        return _in_place_of(self._real.get_interface(*args, **kwargs))


def is_a_models_own(function: FunctionType) -> bool:
    return str(function.__module__).startswith("transformers.models.")


def _in_place_of(function: Any) -> Any:
    is_plain = type(function) is FunctionType and not hasattr(function, "__wrapped__")
    return _substitute_for(function) if is_plain else function


@lru_cache
def _substitute_for(function: FunctionType) -> Any:
    if function.__module__ == _SDPA_MODULE:
        return Substitute(function, partial(_attend_as_sdpa, function))
    if is_a_models_own(function):
        return Substitute(function, partial(_attend_with_sinks, function))
    return function


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == _device.HOPPER


def _kernels_take(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """What they would hand back is left to the model, which knows what suits PyTorch."""
    if not (type(query) is type(key) is type(value) is Tensor and is_plain_eager()):
        return False
    widest = 128 if (tensors.autocast_dtype() or query.dtype) is torch.float32 else 512
    return (
        (mask is None or type(mask) is Tensor)
        and is_hopper(query.device)
        and query.dtype in tensors.DTYPES
        and max(query.size(-1), value.size(-1)) <= widest
    )


def _grouped_sdpa(*args: Any, **kwargs: Any) -> Tensor:
    kwargs["enable_gqa"] = True
    return tilewave.scaled_dot_product_attention(*args, **kwargs)


@cache
def _without_repeats(function: FunctionType) -> FunctionType:
    substitutes: dict[int, Any] = {id(_STOCK_SDPA): _grouped_sdpa}
    if repeat := function.__globals__.get("repeat_kv"):
        substitutes[id(repeat)] = lambda heads, times: heads
    return substituting(function, substitutes)


def _attend_as_sdpa(function: FunctionType, module: Any, *args: Any, **kwargs: Any) -> Any:
    given = args if len(args) > 3 else (*args, kwargs.get("attention_mask"))
    if (
        len(given) == 4
        and _kernels_take(*given)
        # In a row that an additive mask hides whole, PyTorch's kernels differ from the definition.
        and (given[3] is None or given[3].dtype is torch.bool)
        and kwargs.get("position_bias") is None
        and F.scaled_dot_product_attention is _STOCK_SDPA  # Context parallelism replaces it.
        and functions.is_torchs_own(_STOCK_SDPA)
        and torch.backends.cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
    ):
        function = _without_repeats(function)
    return function(module, *args, **kwargs)


def _attend_with_sinks(function: FunctionType, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Sinks leave a model no choice but "eager". Elsewhere that is chosen for the weights."""
    sinks = kwargs.get("s_aux")
    if (
        len(args) == 4
        and tensors.is_plain(sinks)
        and sinks is getattr(module, "sinks", None)
        and _kernels_take(*args)
        and (
            args[3] is None or (args[3].is_floating_point() and args[3].size(-1) == args[1].size(2))
        )
        and kwargs.get("scaling") is not None
        and not _are_weights_wanted(module, kwargs)
        and computes_sinks(function)
    ):
        query, key, value, mask = args
        dropout = kwargs.get("dropout", 0.0) if module.training else 0.0
        out = tilewave.attention(
            query, key, value, mask=mask, scale=kwargs["scaling"], sinks=sinks, dropout_p=dropout
        )
        return out.transpose(1, 2).contiguous(), None
    return function(module, *args, **kwargs)


def _are_weights_wanted(module: Any, kwargs: dict[str, Any]) -> bool:
    # transformers' own hooks stay once any output has been asked for, and obey these settings.
    homes = (getattr(hook, "__module__", None) or "" for hook in forward_hooks(module))
    return (
        bool(kwargs.get("output_attentions"))
        or getattr(getattr(module, "config", None), "output_attentions", True)
        or not all(home.startswith("transformers.") for home in homes)
        or not _is_called_by_transformers()
    )


def _is_called_by_transformers() -> bool:
    """Whether the attention module returns to one of its layers, which drop the weights."""
    frame, has_left_module = sys._getframe().f_back, False
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("transformers", "torch", "tilewave", "kernels"):
            break
        if has_left_module and package == "transformers":
            return True
        frame, has_left_module = frame.f_back, has_left_module or package == "torch"
    return False


@cache
def computes_sinks(function: FunctionType) -> bool:
    """It has no other option, reads nothing else of its module, and gives the right numbers."""
    reads_others = any(
        step.opname.startswith("LOAD_") and "kwargs" in str(step.argval)
        for step in functions.instructions_of(function.__code__)
    )
    if reads_others or signature(function).parameters.keys() - {"kwargs"} != _EAGER_PARAMETERS:
        return False
    with without_modes():
        return _agrees_on_samples(function)


def _agrees_on_samples(function: Callable[..., Any]) -> bool:
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    key, value, sinks, mask = draw(2, 2, 6, 8), draw(2, 2, 6, 8), draw(4), draw(2, 1, 5, 6)
    query = draw(2, 4, 5, 8) * torch.logspace(-1, 3, 5, dtype=torch.float64)[:, None]
    scores = query @ key.repeat_interleave(2, 1).mT * 0.3 + mask
    weights = torch.cat([scores, sinks[:, None, None].expand(2, 4, 5, 1)], -1).softmax(-1)
    expected = (weights[..., :-1] @ value.repeat_interleave(2, 1)).transpose(1, 2)
    module = SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False)
    try:
        out, _ = function(module, query, key, value, mask, scaling=0.3, dropout=0.0)
        return torch.allclose(out, expected, atol=1e-4)
    except Exception:
        return False
