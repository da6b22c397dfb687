"""Calls `tilewave.attention` with FlashAttention's rules for wide windows, autocast and `lse`."""

import math
from typing import Any

import torch
from torch import Tensor

import tilewave
from tilewave._ops.scalars import check_scalars

# The output, and what `return_attn_probs` adds to it.
_Results = tuple[Tensor, tuple[Tensor, ...]]


def attend_dense(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], return_attn_probs: bool
) -> _Results:
    if _has_right_limit(options) and _lifts_limit(options, q.size(1), k.size(1)):
        options = _without_right_limit(options)
    out, rest = _attend(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options, return_attn_probs
    )
    return out.transpose(1, 2), rest


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    return_attn_probs: bool,
    max_q: int | Tensor | None,
    max_k: int | Tensor | None,
) -> _Results:
    if _has_right_limit(options) and options["cu_seqlens_k"] is not options["cu_seqlens_q"]:
        is_lifted = _lifts_packed_limit(options, max_q, max_k)
        if isinstance(is_lifted, Tensor):
            return _attend_both_ways(q, k, v, options, return_attn_probs, is_lifted)
        if is_lifted:
            options = _without_right_limit(options)
    return _attend(q, k, v, options, return_attn_probs)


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
) -> _Results:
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
) -> _Results:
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
