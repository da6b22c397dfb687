"""`tilewave.gemm`. Checks, autocast, autograd and the choice of kernel are in the operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewave._library import ops
from tilewave._ops.scalars import check_scalars, unboxed

_operator: Callable[..., Tensor] = ops.gemm.default


def gemm(a: Tensor, b: Tensor, bias: Tensor | None = None, *, free_sms: int = 0) -> Tensor:
    """`a @ b + bias` on tilewave's kernel, with autograd and autocast.

    The kernel takes float16 and bfloat16 on a Hopper GPU, sums in float32, and reads operands that
    are stored by rows or by columns where they lie. Any other call goes to PyTorch, and `stats()`
    counts it.

    Args:
        a: [..., k], with at least two dims.
        b: [k, n], such as a linear layer's `weight.T`.
        bias: [n].
        free_sms: how many SMs to leave to other streams' kernels, in backward too.

    Raises:
        ValueError: if shapes, dtypes or devices do not fit together, or `free_sms` is no int.
        RuntimeError: if TILEWAVE_STRICT=1 and a call on CUDA tensors would go to PyTorch.
    """
    if torch.compiler.is_compiling():
        (free_sms,) = unboxed(free_sms)
    try:
        if isinstance(a, Tensor) and a.dim() > 2:
            out = _operator(a.flatten(0, -2), b, bias, free_sms)
            return out.view(*a.shape[:-1], out.shape[1])
        return _operator(a, b, bias, free_sms)
    except RuntimeError:
        check_scalars("gemm", free_sms=free_sms)
        raise
