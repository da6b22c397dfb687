"""Linear layers: an odd vocabulary, float32 weights under autocast, and an input that is shared."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewave._fuse import deferred, tensors
from tilewave._fuse.functions import is_torchs_own
from tilewave._fuse.tensors import PLAIN
from tilewave._internals.attention import version_of
from tilewave._internals.fuse import has_only_bare_leaves, is_plain_eager
from tilewave._library import ops

STOCK_LINEAR, STOCK_FORWARD = F.linear, nn.Linear.forward

# Below these, the launches of the head's dozen products cost more than the slow kernel does.
_MIN_VOCABULARY = 1024
_MIN_LOGITS = 2**23


# The linear layers of an attention, which are projections in 16 bits too, by their ids.
attention_layers: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def is_stock_forward(forward: object) -> bool:
    return forward is STOCK_FORWARD and is_torchs_own(forward)


def kind_of(module: nn.Module, forward: object) -> str | None:
    """What `linear` may make of a module whose `forward` names it."""
    weights = [each for each in module.parameters() if each.dim() == 2]
    if any(map(_is_odd_head, weights)):
        return "head"
    is_wide = any(each.dtype is torch.float32 for each in weights)
    return "float32 projection" if is_wide and is_stock_forward(forward) else None


def _is_odd_head(weight: Tensor) -> bool:
    vocabulary, width = weight.shape
    return vocabulary >= _MIN_VOCABULARY and vocabulary % 8 != 0 and width % 8 == 0 and width > 0


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    """In place of `F.linear`."""
    if is_plain_eager():
        return _linear_in_eager(input, weight, bias)
    return STOCK_LINEAR(input, weight, bias)


def _linear_in_eager(input: Any, weight: Any, bias: Any, in_attention: bool = False) -> Tensor:
    if not (
        type(input) in PLAIN
        and type(weight) in PLAIN
        and (bias is None or type(bias) in PLAIN)
        and tensors.has_kernels(input.device)
        and not weight.is_nested
    ):
        return STOCK_LINEAR(input, weight, bias)
    shape = weight.shape
    if len(shape) == 2 and shape[0] % 8 and is_large_odd_head(input, weight, bias):
        logits: Tensor = ops._head.default(input.reshape(-1, shape[1]), weight, bias)
        return logits.view(*input.shape[:-1], shape[0])
    if weight.dtype is torch.float32:
        dtype = tensors.autocast_dtype()
    else:
        dtype = weight.dtype if in_attention and _is_narrow(input, weight, bias) else None
    if dtype and torch.is_grad_enabled():
        return _project(input, weight, bias, dtype)
    return STOCK_LINEAR(input, weight, bias)


def _is_narrow(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the input needs a gradient, and all is in the weight's 16 bits."""
    dtype = weight.dtype
    return (
        input.requires_grad
        and dtype in (torch.bfloat16, torch.float16)
        and input.dtype is dtype
        and (bias is None or bias.dtype is dtype)
        and tensors.autocast_dtype() in (None, dtype)
    )


def linear_route(layer: nn.Linear, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """That of `nn.Linear`, which is called too often to run a copy of its `forward`."""
    if len(args) != 1 or kwargs or F.linear is not STOCK_LINEAR:
        return STOCK_FORWARD(layer, *args, **kwargs)
    if layer is deferred.step.head:
        logits = deferred.defer(layer, args[0], _linear_in_eager)
        if logits is not None:
            return logits
    return _linear_in_eager(args[0], layer.weight, layer.bias, id(layer) in attention_layers)


def is_large_odd_head(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """And a valid one, of 16-bit operands."""
    given = (input, weight) if bias is None else (input, weight, bias)
    if not (_is_odd_head(weight) and all(map(tensors.is_plain, given))):
        return False
    (vocabulary, width), autocast = weight.shape, tensors.autocast_dtype()
    dtypes = {autocast if autocast and t.dtype in tensors.DTYPES else t.dtype for t in given}
    return (
        dtypes in ({torch.bfloat16}, {torch.float16})
        and input.size(-1) == width
        and input.numel() // width * vocabulary >= _MIN_LOGITS
        and (bias is None or bias.shape == (vocabulary,))
    )


_NO_INPUT = None, None, None, None


class _Sharing(threading.local):
    is_allowed = False
    # The last projection's input, that input's state, its alias, and its 16-bit copy.
    last: tuple[Any, ...] = _NO_INPUT


_sharing = _Sharing()


def _project(input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    operator: Callable[..., tuple[Tensor, Tensor]] = ops._projection.default
    if not _sharing.is_allowed or input.is_nested or input.layout is not torch.strided:
        return operator(input, None, weight, bias, dtype, False)[0]
    last, last_state, alias, narrow = _sharing.last
    state = version_of(input), input.requires_grad, dtype
    if last is not input or last_state != state:
        alias, narrow = input[...], None
    out, narrow = operator(alias, narrow, weight, bias, dtype, True)
    _sharing.last = input, state, alias, narrow
    return out


def sharing_inputs(module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `run`, in which the projections of one input share its cast and its gradient.

    `run` is the module's code, and is known to change no tensor behind autograd's back. A hook or
    a wrapper might, so the children must be bare leaves.
    """
    before = _sharing.is_allowed, _sharing.last
    _sharing.is_allowed, _sharing.last = has_only_bare_leaves(module, _is_known), _NO_INPUT
    try:
        return run(*args, **kwargs)
    finally:
        _sharing.is_allowed, _sharing.last = before


def _is_known(kind: type) -> bool:
    return kind.__module__.startswith(("torch.nn.", "transformers."))
