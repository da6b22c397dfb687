"""Under `enable()`, "flash_attention_2" and "flash_attention_3" mean our kernels.

The model keeps the name, so it and its trainer do all that they do for FlashAttention. Each wrapper
here takes the function of `transformers` that it stands in front of.
"""

import inspect
import re
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import tilewave
from tilewave import _device
from tilewave._compiler import note_switched_trace
from tilewave._internals import transformers as private
from tilewave._internals.transformers import constant_in_a_trace
from tilewave._library import build, ops
from tilewave._transformers import flash_callers, keywords
from tilewave._transformers.flash_forward import flash_forward, known_starts
from tilewave._transformers.forward import attention_forward
from tilewave._transformers.mask import can_read

NAMES = "flash_attention_2", "flash_attention_3"
_PARAMETERS = frozenset(list(inspect.signature(flash_forward).parameters)[3:-1])

# A name with the config of a model that transformers would have sent to other kernels, for sinks.
_only_ours: set[tuple[str, type]] = set()


def accepting(stock: Callable[..., str]) -> Callable[..., str]:
    """For a method by which a model checks the name that it is given."""
    parameter = list(inspect.signature(stock).parameters)[1]

    @wraps(stock)
    def check(model: Any, *args: Any, **kwargs: Any) -> str:
        name: str = args[0] if args else kwargs.get(parameter, "")
        if name in NAMES and _can_serve(model, name) and _is_enabled():
            kernels = private.flash_kernels_for(model)
            if kernels is None or name in kernels:
                if not _is_installed(name):
                    return name
            elif any(re.search("flash.att", each) for each in kernels):
                _only_ours.add((name, type(model.config)))
                return name
        return stock(model, *args, **kwargs)

    return check


def _can_serve(model: Any, name: str) -> bool:
    if not private.supports_flash(model):
        return False
    # Models with flash layers of their own have them for FlashAttention-2 alone.
    return (name == NAMES[0] and calls_by_name(type(model))) or private.asks_the_interface(model)


def calls_by_name(model: type) -> bool:
    """Whether it has flash layers of its own. They are then served whenever tilewave is enabled."""
    return flash_callers.wrap_function_of(model, _called_by_name)


def wrap_callers_in(file: ModuleType) -> None:
    """For models that are never built, as after unpickling. Raises until `file` is imported."""
    if file.__all__:  # Its last line.
        flash_callers.wrap_in(file.__name__, _called_by_name)


def masking(stock: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    def flash_mask(*args: Any, **kwargs: Any) -> Tensor | None:
        if not torch.compiler.is_compiling():
            known_starts.clear()  # Not every change of a tensor between forward passes has a sign.
        mask: Tensor | None = kwargs.get("attention_mask")
        if mask is None or can_read(mask) or not _is_enabled():
            return stock(*args, **kwargs)
        return mask[:, -kwargs["kv_length"] :]  # Only the host could drop one of all ones.

    return flash_mask


def attending(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    def flash_attention(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        inputs = query, key, value
        needs_ours = _needs_ours(name, type(getattr(module, "config", None)))
        if _is_enabled():
            others = {each: kwargs[each] for each in kwargs if each not in _PARAMETERS}
            has_package = _is_installed(name) and not needs_ours
            if not _is_left_to_stock(module, inputs, others, has_package):
                if attention_mask is not None and attention_mask.dim() == 4:
                    return attention_forward(module, *inputs, attention_mask, *args, **kwargs)
                out = flash_forward(module, inputs, attention_mask, *args, **kwargs)
                return out.contiguous(), None
        elif needs_ours:
            raise RuntimeError(
                f'This model got "{name}" under tilewave.enable(), and runs only under it, since '
                "that package would ignore its sinks"
            )
        return stock(module, *inputs, attention_mask, *args, **kwargs)

    return flash_attention


class AttentionLayer(nn.Module):
    """Stands for the caller of a function that is not told who calls it."""


def _called_by_name(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For the function of flash_callers.py, whose tensors have tokens before heads."""
    layer = AttentionLayer()

    def flash_attention(
        query_states: Tensor,
        key_states: Tensor,
        value_states: Tensor,
        attention_mask: Tensor | flash_callers.Forgotten | None,
        query_length: int,
        is_causal: bool,
        dropout: float = 0.0,
        position_ids: Tensor | None = None,
        softmax_scale: float | None = None,
        sliding_window: int | None = None,
        use_top_left_mask: bool = False,
        *,
        target_dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if isinstance(attention_mask, flash_callers.Forgotten):
            if _is_enabled():
                position_ids, sliding_window = attention_mask.position_ids, attention_mask.window
            attention_mask = attention_mask.mask
        given = query_states, key_states, value_states
        kwargs |= {"is_causal": is_causal, "dropout": dropout, "position_ids": position_ids}
        kwargs |= {"sliding_window": sliding_window}
        dtype = target_dtype if query_states.dtype == torch.float32 else None
        q, k, v = (each.transpose(1, 2).to(dtype or each.dtype) for each in given)
        others = {each: kwargs[each] for each in kwargs if each not in _PARAMETERS}
        others.pop("attn_implementation", None)
        has_package = _is_installed(NAMES[0])
        if _is_enabled() and not _is_left_to_stock(layer, (q, k, v), others, has_package):
            kwargs |= {"scaling": softmax_scale}
            return flash_forward(layer, (q, k, v), attention_mask, **kwargs).contiguous()
        kwargs |= {"softmax_scale": softmax_scale, "use_top_left_mask": use_top_left_mask}
        return stock(*given, attention_mask, query_length, target_dtype=target_dtype, **kwargs)

    return flash_attention


def _is_left_to_stock(
    module: nn.Module, inputs: tuple[Tensor, ...], others: dict[str, Any], has_package: bool
) -> bool:
    if step := _replaced_step():
        keywords.warn(f"tilewave leaves flash attention alone: another library replaced {step}")
        _count("flash attention patched", inputs[0].is_cuda)
        return True
    if unsupported := keywords.why_unsupported(module, None, others):
        if not has_package:
            raise NotImplementedError(f"tilewave does not support {unsupported}")
        keywords.warn(f"tilewave leaves calls with {unsupported} to FlashAttention")
        _count("unknown keyword", inputs[0].is_cuda)
        return True
    query, _, value = inputs
    is_narrow = max(query.size(-1), value.size(-1)) <= 512
    if not has_package or (is_narrow and _has_kernels(query.device)):
        return False
    # A call with no rows has the library count the reason, or refuse in strict mode.
    none = query.detach()[:0]
    tilewave.attention(none, none, none.new_empty(*none.shape[:3], value.size(-1)))
    return True


@constant_in_a_trace
def _count(reason: str, on_cuda: bool) -> None:
    ops._count_hand_back(reason, False, on_cuda)


def _is_enabled() -> bool:
    """In a recomputation, as in its forward pass. Dynamo traces again when it changes."""
    return _setting(torch.compiler.is_compiling())


@constant_in_a_trace
def _setting(is_traced: bool) -> bool:
    if is_traced:
        note_switched_trace()
    is_enabled: bool = ops._is_enabled()
    return is_enabled


@constant_in_a_trace
def _needs_ours(name: str, config: type) -> bool:
    return (name, config) in _only_ours


@constant_in_a_trace
def _replaced_step() -> str | None:
    return private.replaced_flash_step()


@constant_in_a_trace
def _is_installed(name: str) -> bool:
    return _finds_package(name)


@cache
def _finds_package(name: str) -> bool:
    from transformers import utils

    return bool(getattr(utils, f"is_flash_attn_{name[-1]}_available")())


@constant_in_a_trace
def _has_kernels(device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == _device.HOPPER
    return is_hopper and not build.lack()
