"""FlexAttention's two passes, on the kernels. Its log-sum-exp is in base 2.

A mask's summary and the kernels' state are kept with the log-sum-exp, until a backward pass takes
them. One that finds neither, as after PyTorch's forward pass or an offload, evaluates the mask. So
does one of ring attention, which merges log-sum-exps and has a mask for each block of keys.
"""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tilewave._flex.mask import BlockMask
from tilewave._internals.attention import version_of
from tilewave._internals.flex import inductor_has_cuda_graphs
from tilewave._library import ops

_LN_2 = math.log(2)


class _Kept(NamedTuple):
    identity: tuple[Any, ...] = (None, None, None)
    mask: BlockMask | None = None  # So that no other mask gets the addresses in `identity`.
    summary: Tensor | None = None
    state: Tensor | None = None


_kept: WeakKeyDictionary[torch.UntypedStorage, _Kept] = WeakKeyDictionary()


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, summary: Tensor | None, scale: float, cap: float
) -> tuple[object, ...]:
    if k.size(0) != q.size(0):
        k, v = k.expand(q.size(0), -1, -1, -1), v.expand(q.size(0), -1, -1, -1)
    return q, k, v, summary, 0.0, False, scale, None, None, False, cap


def _identity(k: Tensor, lse: Tensor, mask: BlockMask | None) -> tuple[Any, ...]:
    """What a backward call shares with its own forward call."""
    return version_of(lse), k.size(2), mask and mask.identity()


def _refuse_a_refilled_mask(kept: _Kept, lse: Tensor, mask: BlockMask) -> None:
    """Autograd does so itself, except under saved-tensor hooks."""
    lse_version, _, before = kept.identity
    if kept.mask is None or lse_version != version_of(lse):
        return
    read = {each.data_ptr() for each in mask.parts if isinstance(each, Tensor)}
    for part, then, now in zip(kept.mask.parts, before, kept.mask.identity(), strict=True):
        if isinstance(part, Tensor) and then != now and part.data_ptr() in read:
            raise RuntimeError(
                f"flex_attention: a tensor of shape {list(part.shape)} that the mask is made of "
                "has been modified by an inplace operation since the forward pass. Change it "
                "after the backward pass, or give each call a tensor of its own"
            )


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask | None, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    summary = None if mask is None else mask.summary(q, k)
    out, lse, state = ops.attention.default(*_arguments(q, k, v, summary, scale, cap))
    lse.div_(_LN_2)
    # Nothing but outputs may stay in the memory pool of Inductor's graphs.
    if not inductor_has_cuda_graphs(q.device):
        _kept[lse.untyped_storage()] = _Kept(_identity(k, lse, mask), mask, summary, state)
    return out, lse


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    mask: BlockMask | None,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    kept = _kept.get(lse.untyped_storage(), _Kept())
    summary = None if mask is None else kept.summary
    if mask is not None and kept.identity != _identity(k, lse, mask):
        _refuse_a_refilled_mask(kept, lse, mask)
        summary = mask.summary(q, k)
    _kept.pop(lse.untyped_storage(), None)
    grad_q, grad_k, grad_v, _, _ = ops.attention_backward.default(
        torch.zeros_like(out) if grad_out is None else grad_out,
        None if grad_lse is None else grad_lse / _LN_2,
        out,
        lse * _LN_2,
        kept.state,
        False,
        *_arguments(q, k, v, summary, scale, cap),
    )
    if k.size(0) != q.size(0):
        grad_k, grad_v = grad_k.sum(0, keepdim=True), grad_v.sum(0, keepdim=True)
    return grad_q, grad_k, grad_v
