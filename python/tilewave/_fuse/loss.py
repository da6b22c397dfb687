"""Cross-entropy, called directly or through the `loss_function` of a transformers model."""

from collections.abc import Callable
from functools import cache, partial, update_wrapper
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewave._fuse import deferred, tensors
from tilewave._fuse.functions import is_torchs_own
from tilewave._fuse.saving import needs_copy
from tilewave._fuse.tensors import is_plain, signature_of
from tilewave._internals.fuse import is_plain_eager
from tilewave._library import ops

STOCK_CROSS_ENTROPY = F.cross_entropy
_REDUCTIONS = "none", "sum", "mean"  # In the order of the core's Reduction.
_DEFAULTS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


class _HandBack(Exception):
    pass


def _float32_loss(
    input: Any, target: Any, *, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Tensor:
    if not is_plain_eager():
        raise _HandBack(tensors.NOT_EAGER)
    if not (is_plain(input) and type(target) is Tensor):
        raise _HandBack(tensors.NOT_PLAIN)
    if reason := tensors.why_refused(signature_of(input)):
        raise _HandBack(reason)
    for name, value in others.items():
        if name not in _DEFAULTS or isinstance(value, Tensor) or value != _DEFAULTS[name]:
            raise _HandBack(f"it has `{name}`")
    if (
        input.dim() != 2
        or (target.dtype, target.device, target.shape)
        != (torch.int64, input.device, input.shape[:1])
        or reduction not in _REDUCTIONS
    ):
        raise _HandBack("it is not given one int64 label for each row")
    operator: Callable[..., tuple[Tensor, ...]] = ops._cross_entropy.default
    return operator(input, target, _REDUCTIONS.index(reduction), ignore_index, needs_copy())[0]


def cross_entropy(input: Any, target: Any, *args: Any, **kwargs: Any) -> Tensor:
    """In place of `F.cross_entropy`."""
    try:
        if args:
            raise _HandBack("it has `weight`")
        loss = _float32_loss(input, target, **kwargs)
    except _HandBack as reason:
        tensors.count_handed_back("cross_entropy", str(reason))
        return STOCK_CROSS_ENTROPY(input, target, *args, **kwargs)
    return loss if tensors.autocast_dtype() else loss.to(input.dtype)


class _Logits:
    """Notes `.float()` in place of copying. Any use but these few raises, since it is no tensor."""

    def __init__(self, logits: Tensor, dtype: torch.dtype) -> None:
        self.logits, self.dtype = logits, dtype
        self.device, self.shape = logits.device, logits.shape

    def float(self) -> "_Logits":
        return _Logits(self.logits, torch.float32)

    def view(self, *shape: int) -> "_Logits":
        return _Logits(self.logits.reshape(*shape), self.dtype)

    reshape = view

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        is_stock = function is STOCK_CROSS_ENTROPY and is_torchs_own(function)
        if not is_stock or args[0].dtype is not torch.float32:
            raise _HandBack("it is no cross-entropy in float32")
        return _float32_loss(args[0].logits, *args[1:], **kwargs)


def _loss_of_logits(
    function: Callable[..., Tensor], logits: Any, *args: Any, **kwargs: Any
) -> Tensor:
    if not torch.compiler.is_compiling() and type(logits) is not deferred.Logits:
        try:
            if not is_plain(logits):
                raise _HandBack(tensors.NOT_PLAIN)
            return function(_Logits(logits, logits.dtype), *args, **kwargs)
        except _HandBack as refusal:
            reason = str(refusal)
        except (AttributeError, TypeError):
            reason = "it does more to the logits than cross-entropy"
        tensors.count_handed_back(function.__name__, reason)
    return function(logits, *args, **kwargs)


@cache
def _on_logits(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    if next(iter(signature(function).parameters)) != "logits":
        return function
    return update_wrapper(partial(_loss_of_logits, function), function)


def fused_loss(function: Any) -> Any:
    """What a model's `loss_function` gives. transformers' own may run twice, as they are pure."""
    is_stock = getattr(function, "__module__", "") == "transformers.loss.loss_utils"
    return _on_logits(function) if is_stock and not hasattr(function, "__wrapped__") else function
