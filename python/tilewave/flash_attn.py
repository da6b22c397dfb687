"""FlashAttention-2's functions on tilewave's kernels: changing the import is the whole port.

Tensors have their tokens before their heads. `causal` and `window_size` are aligned to the bottom
right. A side of `window_size` has no limit if it is negative, or at least the number of keys.
`return_attn_probs=True` gives `(out, lse, placeholder)`, where `lse` is +inf for a query that sees
no key.

`alibi_slopes`, `block_table`, and `return_attn_probs` with dropout raise `NotImplementedError`.
"""

import math
from typing import Any

import torch
from torch import Tensor

import tilewave
from tilewave._ops.scalars import check_scalars, unboxed

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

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
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Attention of `q`, `k` and `v`, each [batch, seqlen, heads, head_dim].

    `k` and `v` may have fewer heads than `q`, and another length. `lse` is [batch, heads, q_len].
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_layout(name, tensor, _DENSE)
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    if _has_right_limit(options) and _lifts_limit(options, q.size(1), k.size(1)):
        options = _without_right_limit(options)
    out, rest = _attend(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options, return_attn_probs
    )
    out = out.transpose(1, 2)
    return (out, *rest) if return_attn_probs else out


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_func`, with `kv` as [batch, seqlen, 2, heads, head_dim]."""
    k, v = _split("kv", kv, _DENSE)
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
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_func`, with `qkv` as [batch, seqlen, 3, heads, head_dim]."""
    q, k, v = _split("qkv", qkv, _DENSE)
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
    window_size: tuple[int, int] | None = (-1, -1),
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
        _check_layout(name, tensor, _PACKED)
    _check_lengths("q", cu_seqlens_q, max_seqlen_q)
    _check_lengths("k", cu_seqlens_k, max_seqlen_k)
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    is_lifted: bool | Tensor = False
    if _has_right_limit(options) and cu_seqlens_k is not cu_seqlens_q:
        is_lifted = _lifts_packed_limit(options, max_seqlen_q, max_seqlen_k)
    if isinstance(is_lifted, Tensor):
        out, rest = _attend_both_ways(q, k, v, options, return_attn_probs, is_lifted)
    else:
        options = _without_right_limit(options) if is_lifted else options
        out, rest = _attend(q, k, v, options, return_attn_probs)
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
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_varlen_func`, with `kv` as [tokens, 2, heads, head_dim]."""
    k, v = _split("kv", kv, _PACKED)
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
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_varlen_func`, with `qkv` as [tokens, 3, heads, head_dim]."""
    q, k, v = _split("qkv", qkv, _PACKED)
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


def _wrong_layout(name: str, tensor: Tensor, leading: tuple[str, ...]) -> ValueError:
    layout = ", ".join([*leading, "heads", "head_dim"])
    return ValueError(f"flash_attn: {name} must be [{layout}], got {list(tensor.shape)}")


def _check_layout(name: str, tensor: Tensor, leading: tuple[str, ...]) -> None:
    if tensor.dim() != len(leading) + 2:
        raise _wrong_layout(name, tensor, leading)


def _split(name: str, stacked: Tensor, leading: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views of the parts of `stacked`, which has one for each letter of its name."""
    if stacked.dim() != len(leading) + 3 or stacked.size(-3) != len(name):
        raise _wrong_layout(name, stacked, (*leading, str(len(name))))
    return stacked.unbind(-3)


def _check_lengths(side: str, cu_seqlens: Tensor, max_seqlen: int | Tensor | None) -> None:
    if not isinstance(cu_seqlens, Tensor):
        raise ValueError(
            f"flash_attn: cu_seqlens_{side} must be a tensor, got {type(cu_seqlens).__name__}"
        )
    if max_seqlen is None:
        return
    # In a trace, a test of max_seqlen would be a guard on a number that changes with each batch.
    if torch.compiler.is_compiling() or (isinstance(max_seqlen, Tensor) and not max_seqlen.is_cpu):
        return
    least = 0
    if cu_seqlens.is_cpu and cu_seqlens.dim() == 1 and len(cu_seqlens) > 1:
        least = max(0, int(cu_seqlens.diff().max()))
    try:
        if max_seqlen < least:
            raise ValueError(
                f"flash_attn: max_seqlen_{side} must be at least {least}, got {int(max_seqlen)}"
            )
    except TypeError:
        check_scalars("flash_attn", **{f"max_seqlen_{side}": max_seqlen})
        raise


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> dict[str, Any]:
    """The same options, as `tilewave.attention` takes them."""
    if alibi_slopes is not None:
        raise NotImplementedError(
            "flash_attn: tilewave has no alibi_slopes; give tilewave.attention the bias as its mask"
        )
    if window_size is None:
        window_size = (-1, -1)
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"flash_attn: window_size must be (left, right), got {window_size}")
    if torch.compiler.is_compiling():
        dropout_p, softcap, left, right = unboxed(dropout_p, softcap, *window_size)
        window_size = (left, right)
    try:
        return {
            "causal": causal,
            "window": tuple(None if side is None or side < 0 else side for side in window_size),
            "align": "bottom_right",
            "scale": softmax_scale,
            "softcap": None if softcap is None or softcap <= 0 else softcap,
            "dropout_p": dropout_p,
            "deterministic": deterministic,
        }
    except (TypeError, RuntimeError):
        check_scalars("flash_attn", window_size=window_size, softcap=softcap)
        raise


def _has_right_limit(options: dict[str, Any]) -> bool:
    return options["window"][1] is not None and not options["causal"]


def _without_right_limit(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"window": (options["window"][0], None)}


def _lifts_limit(options: dict[str, Any], q_len: int, kv_len: int) -> bool:
    """Whether the window is as wide as the keys, and taking it literally would hide some.

    That happens only on the right, to a query whose diagonal lies before the first key.
    """
    # With `&`, a trace gets one guard, which holds wherever the window keeps its literal meaning.
    return bool((q_len > kv_len) & (options["window"][1] >= kv_len))


def _lifts_packed_limit(
    options: dict[str, Any], max_q: int | Tensor | None, max_k: int | Tensor | None
) -> bool | Tensor:
    """`_lifts_limit` for the longest sequences, as a tensor if the host cannot read it."""
    if max_k is None:
        starts = options["cu_seqlens_k"]
        if starts.dim() != 1 or starts.size(0) < 2:
            return False
        max_k = starts.diff().max()
    if isinstance(max_k, Tensor):
        is_wide: Tensor = max_k.long().reshape(()) <= options["window"][1]
        return is_wide if torch.compiler.is_compiling() or not max_k.is_cpu else bool(is_wide)
    if max_q is None or isinstance(max_q, Tensor):
        max_q = max_k + 1  # Any sequence may have more queries than keys.
    return _lifts_limit(options, max_q, max_k)


def _attend_both_ways(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    return_attn_probs: bool,
    is_lifted: Tensor,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`_attend` with and without the right limit, of which `is_lifted` picks one on the device."""
    results = []
    for each, is_picked in ((options, ~is_lifted), (_without_right_limit(options), is_lifted)):
        starts = each["cu_seqlens_q"]
        if starts.device == is_picked.device:  # The other call gets no queries, so it does no work.
            starts = starts * is_picked
        results.append(_attend(q, k, v, each | {"cu_seqlens_q": starts}, return_attn_probs))
    (out, rest), (lifted_out, lifted_rest) = results
    is_lifted = is_lifted.to(q.device, non_blocking=q.is_cuda)
    if return_attn_probs:
        rest = (lifted_rest[0].where(is_lifted, rest[0]), rest[1])
    return lifted_out.where(is_lifted, out), rest


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], return_attn_probs: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The output, and what `return_attn_probs` adds to it."""
    # Autocast does not reach FlashAttention, so inputs that it takes must keep their dtype.
    kind = "cuda" if q.is_cuda else "cpu"
    if (
        torch.is_autocast_enabled(kind)
        and q.dtype == k.dtype == v.dtype != torch.get_autocast_dtype(kind)
        and q.dtype in (torch.float16, torch.bfloat16)
    ):
        with torch.autocast(kind, enabled=False):
            return _attend(q, k, v, options, return_attn_probs)
    try:
        if not return_attn_probs:
            return tilewave.attention(q, k, v, **options), ()
        if options["dropout_p"] > 0:
            raise NotImplementedError(
                "flash_attn: tilewave never stores the weights, so return_attn_probs needs "
                "dropout_p=0"
            )
        out, lse = tilewave.attention(q, k, v, **options, return_lse=True)
    except (TypeError, ValueError):
        # Under FlashAttention's names, where they differ. `dropout_p` is compared above.
        check_scalars(
            "flash_attn",
            softmax_scale=options["scale"],
            window_size=options["window"],
            dropout_p=options["dropout_p"],
        )
        raise
    return out, (lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0))
