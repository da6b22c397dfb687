"""`tilewave.gemm`. Checks, autocast, autograd and the choice of kernel are in the operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewave._library import ops
from tilewave._ops.scalars import check_scalars, unboxed

_operator: Callable[..., Tensor] = ops.gemm.default


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    add_to: Tensor | None = None,
    free_sms: int = 0,
) -> Tensor:
    """`a @ b + bias` on tilewave's kernel, with autograd and autocast.

    The kernel takes float16 and bfloat16 on a Hopper GPU, sums in float32, and reads operands that
    are stored by rows or by columns where they lie. Any other call goes to PyTorch, and `stats()`
    counts it.

    Args:
        a: [..., k], with at least two dims.
        b: [k, n], such as a linear layer's `weight.T`.
        bias: [n].
        out_dtype: that of the inputs, or `torch.float32` for the sums as they are.
        add_to: [m, n], of either of those dtypes. The product of a 2-D `a` is added to it in place,
            and it is returned. This has no gradient, and takes neither `bias` nor `out_dtype`.
        free_sms: how many SMs to leave to other streams' kernels, in backward too.

    Raises:
        ValueError: if shapes, dtypes or devices do not fit together, or `free_sms` is no int.
        RuntimeError: if TILEWAVE_STRICT=1 and a call on CUDA tensors would go to PyTorch.
    """
    if torch.compiler.is_compiling():
        (free_sms,) = unboxed(free_sms)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise ValueError(f"gemm: out_dtype is {out_dtype!r}, but must be a torch.dtype or None")
    try:
        if add_to is not None:
            if not isinstance(add_to, Tensor):
                raise ValueError(f"gemm: add_to is a {type(add_to).__name__}, but must be a tensor")
            if bias is not None or out_dtype is not None:
                raise ValueError("gemm: add_to cannot go with bias or out_dtype")
            ops._add_gemm.default(add_to, a, b, free_sms)
            return add_to
        if isinstance(a, Tensor) and a.dim() > 2:
            out = _operator(a.flatten(0, -2), b, bias, free_sms, out_dtype)
            return out.view(*a.shape[:-1], out.shape[1])
        return _operator(a, b, bias, free_sms, out_dtype)
    except RuntimeError:
        check_scalars("gemm", free_sms=free_sms)
        raise
