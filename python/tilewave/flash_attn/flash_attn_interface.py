"""The six functions, in a module of the name that FlashAttention has for them."""

from typing import Any

from torch import Tensor

from tilewave.flash_attn._arguments import (
    WindowSize,
    attention_options,
    check_layout,
    check_lengths,
    split,
)
from tilewave.flash_attn._calls import attend_dense, attend_packed

# `out`, or three tensors with `return_attn_probs`. A union would make every caller narrow it.
_Result = Any

_DENSE = ("batch", "seqlen")
_PACKED = ("tokens",)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Attention of `q`, `k` and `v`, each [batch, seqlen, heads, head_dim].

    `k` and `v` may have fewer heads than `q`, and another length. `lse` is [batch, heads, q_len].
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_layout(name, tensor, _DENSE)
    options = attention_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    out, rest = attend_dense(q, k, v, options, return_attn_probs)
    return (out, *rest) if return_attn_probs else out


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_func`, with `kv` as [batch, seqlen, 2, heads, head_dim]."""
    k, v = split("kv", kv, _DENSE)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_func`, with `qkv` as [batch, seqlen, 3, heads, head_dim]."""
    q, k, v = split("qkv", qkv, _DENSE)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> _Result:
    """Attention within packed sequences, of `q`, `k` and `v`, each [tokens, heads, head_dim].

    Sequence i has the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`. `max_seqlen_k` says
    which windows are no limit, and is never read from a device. `lse` is [heads, tokens].
    """
    if block_table is not None:
        raise NotImplementedError("flash_attn: tilewave has no paged cache, so no block_table")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_layout(name, tensor, _PACKED)
    check_lengths("q", cu_seqlens_q, max_seqlen_q)
    check_lengths("k", cu_seqlens_k, max_seqlen_k)
    options = attention_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    out, rest = attend_packed(q, k, v, options, return_attn_probs, max_seqlen_q, max_seqlen_k)
    return (out, *rest) if return_attn_probs else out


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_varlen_func`, with `kv` as [tokens, 2, heads, head_dim]."""
    k, v = split("kv", kv, _PACKED)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_varlen_func`, with `qkv` as [tokens, 3, heads, head_dim]."""
    q, k, v = split("qkv", qkv, _PACKED)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
