"""The direct function. Checks, autocast and the choice of kernel are in the compiled operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewave._internals.attention import builtin_of
from tilewave._library import ops
from tilewave._ops.scalars import check_scalars, unboxed
from tilewave._ops.subclasses import PLAIN, overrides_nothing

_operator: Callable[..., Tensor] = ops.scaled_dot_product_attention.default
_eager_operator: Callable[..., Tensor] = builtin_of(_operator)


def _fits_lower_right(query: Tensor, key: Tensor, value: Tensor, bias: Any, grouped: bool) -> bool:
    """Whether the operator takes this call with a `causal_lower_right` as it is."""
    return (
        all(overrides_nothing(t) and t.is_cuda and t.dim() == 4 for t in (query, key, value))
        and (query.size(2), key.size(2)) == (bias.seq_len_q, bias.seq_len_kv)
        and key.shape[:2] == value.shape[:2]
        and key.size(0) == query.size(0)
        and (grouped or key.size(1) == query.size(1))
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on tilewave's kernels.

    The kernels take dense float16, bfloat16 and float32 tensors on a Hopper GPU, of any rank and
    with any mask and dropout, at head dims up to 512 (128 in float32). The result is dense, with
    its dimensions in the order of `query`'s. Any other call goes to PyTorch, and `stats()` counts
    it with its reason. `enable()` is not needed.

    Raises:
        ValueError: if shapes, dtypes or devices do not fit together, a scalar has the wrong type,
            or `dropout_p` is not 0 to 1.
        RuntimeError: if TILEWAVE_STRICT=1 and a call on CUDA tensors would go to PyTorch.
    """
    if torch.compiler.is_compiling():
        dropout_p, is_causal, scale, enable_gqa = unboxed(dropout_p, is_causal, scale, enable_gqa)
        operator = _operator
    else:
        operator = _eager_operator
    try:
        if (
            type(query) in PLAIN
            and type(key) in PLAIN
            and type(value) in PLAIN
            and (attn_mask is None or type(attn_mask) in PLAIN)
        ):
            return operator(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

        # Classes are told by name, since importing them would slow down `import tilewave`.
        reason = "tensor subclass"
        if type(attn_mask).__name__ == "CausalBias":
            if is_causal:
                raise ValueError("scaled_dot_product_attention: a CausalBias needs is_causal=False")
            bias: Any = attn_mask
            if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
                attn_mask, is_causal = None, True
            elif bias.seq_len_q == 1 and query.shape[-2:-1] == (1,):
                attn_mask = None  # The last query sees every key.
            elif _fits_lower_right(query, key, value, bias, enable_gqa):
                return _operator(query, key, value, None, dropout_p, True, scale, enable_gqa, True)
            else:
                reason = "bottom-right causal mask"

        tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        if all(overrides_nothing(t) for t in tensors):
            return _operator(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

        if type(query).__name__ == "DTensor":
            from tilewave._ops.sharded import attend_locally, is_local

            if is_local(query, key, value, attn_mask, enable_gqa):
                return attend_locally(
                    lambda *local: _operator(*local, dropout_p, is_causal, scale, enable_gqa),
                    (query, key, value, attn_mask),
                )
    except RuntimeError:
        check_scalars(
            "scaled_dot_product_attention",
            dropout_p=dropout_p,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
        )
        raise

    # Other subclasses know PyTorch's function, and not ours.
    if not torch.compiler.is_compiling() and all(
        isinstance(t, Tensor) for t in (query, key, value)
    ):
        ops._count_subclass_call("nested tensor" if query.is_nested else reason, query.is_cuda)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
