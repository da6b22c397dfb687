"""FlexAttention's two passes, on the kernels. Its log-sum-exp is in base 2.

Like PyTorch's own, the backward pass evaluates the mask again. So nothing of it is kept, and either
pass may be PyTorch's.
"""

import math

import torch
from torch import Tensor

from tilewave._flex.mask import BlockMask
from tilewave._library import ops

_LN_2 = math.log(2)


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask | None, scale: float, cap: float
) -> tuple[object, ...]:
    if k.size(0) != q.size(0):
        k, v = k.expand(q.size(0), -1, -1, -1), v.expand(q.size(0), -1, -1, -1)
    summary = None if mask is None else mask.summary(q, k)
    return q, k, v, summary, 0.0, False, scale, None, None, False, cap


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask | None, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    out, lse, _ = ops.attention.default(*_arguments(q, k, v, mask, scale, cap))
    return out, lse.div_(_LN_2)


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
    grad_q, grad_k, grad_v, _, _ = ops.attention_backward.default(
        torch.zeros_like(out) if grad_out is None else grad_out,
        None if grad_lse is None else grad_lse / _LN_2,
        out,
        lse * _LN_2,
        None,
        False,
        *_arguments(q, k, v, mask, scale, cap),
    )
    if k.size(0) != q.size(0):
        grad_k, grad_v = grad_k.sum(0, keepdim=True), grad_v.sum(0, keepdim=True)
    return grad_q, grad_k, grad_v
