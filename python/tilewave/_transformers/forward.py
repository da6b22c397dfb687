"""The attention function that a model calls."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewave
from tilewave._transformers import keywords, lengths, packed
from tilewave._transformers.lengths import PREFIX
from tilewave._transformers.mask import Mask
from tilewave._transformers.packing import ids_from_lengths, sequences_of
from tilewave._transformers.window_mask import WindowMask


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The entry of `AttentionInterface`: from [batch, heads, tokens, dim] to tokens before heads.

    As in eager attention, the mask alone sets the window and causality. `is_causal` stands in for a
    mask that is None.
    """
    lengths.raise_if_any_were_wrong()
    if unsupported := keywords.why_unsupported(module, attention_mask, kwargs):
        raise NotImplementedError(f"{PREFIX} does not support {unsupported}")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if query.size(0) != key.size(0):  # Learned queries, which the batch shares.
        query = query.expand(key.size(0), -1, -1, -1)
    batch, _, q_len, _ = query.shape
    mask = _as_mask(attention_mask, query, key, is_causal)

    ids_q = ids_k = None
    if cu_seq_lens_q is not None:
        _check_packed(mask)
        is_shared = cu_seq_lens_k is cu_seq_lens_q
        cu_seq_lens_q = _checked_once(mask, "q", cu_seq_lens_q, kwargs)
        if cu_seq_lens_k is None or is_shared:
            cu_seq_lens_k = cu_seq_lens_q
        else:
            cu_seq_lens_k = _checked_once(mask, "k", cu_seq_lens_k, kwargs)
    else:
        if position_ids is not None and not is_causal and is_cross_attention(module):
            position_ids = None  # They are the decoder's, and say nothing of the keys.
        ids_q, cu_seq_lens_q = sequences_of(mask, position_ids, is_causal)
        ids_k, cu_seq_lens_k = ids_q, cu_seq_lens_q

    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
        "deterministic": bool(kwargs.get("deterministic")),
    }
    dense = None
    if isinstance(pattern := mask.padded_pattern(), Tensor):
        dense = pattern.to(query.device)
    else:
        left, right = pattern.left, pattern.right
        options.update(causal=right == 0, window=(left, right))
        if mask.diagonal != 0:
            options.update(align="bottom_right")
        if right == 0 and (keys := mask.diagonal + q_len) < key.size(2):
            key, value = key[:, :, :keys], value[:, :, :keys]
            position_bias = None if position_bias is None else position_bias[..., :keys]

    given: tuple[Tensor, ...] = ()
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        if dense is None and position_bias is None:
            out = _attend_packed((query, key, value), cu_seq_lens_q, cu_seq_lens_k, options)
            return out.contiguous(), None
        if ids_q is None:
            given = cu_seq_lens_q, cu_seq_lens_k
            ids_q, ids_k = (ids_from_lengths(each, batch, q_len) for each in given)

    if ids_q is not None and ids_k is not None:
        if dense is None and position_bias is None and q_len == key.size(2) == ids_q.size(1):
            return packed.attend_by_ids((query, key, value), ids_q, options).contiguous(), None
        apart = partial(_kept_apart, dense, ids_q, ids_k, key.device)
        dense = apart() if given else mask.once(f"apart on {key.device}", apart, ids_q)
    if position_bias is not None:
        dense = _both(dense, position_bias)
    if dense is not None and dense.dtype not in (torch.bool, torch.float32, query.dtype):
        dense = dense.float()
    out = tilewave.attention(query, key, value, mask=dense, **options)
    return lengths.nan_if_wrong(out.transpose(1, 2), *given).contiguous(), None


def is_cross_attention(module: torch.nn.Module) -> bool:
    """For a layer that is not causal. Models have no one way to say it."""
    return (
        "Cross" in type(module).__name__
        or getattr(module, "is_cross_attention", False)
        or getattr(module, "is_decoder", False)
    )


def _check_packed(mask: Mask) -> None:
    batch, _, q_len, kv_len = mask.shape
    if q_len != kv_len:
        raise ValueError(
            f"{PREFIX}: `cu_seq_lens_q` needs as many keys as queries, got {kv_len} and {q_len}"
        )
    if mask.has_padding() and batch > 1:  # The lengths might count the pads, or might not.
        raise ValueError(
            f"{PREFIX}: `cu_seq_lens_q` cannot go with a batch of padded rows. Under "
            "torch.compile or in a CUDA graph, even an `attention_mask` of all ones counts as "
            "padding, so pass none"
        )


def _checked_once(mask: Mask, side: str, given: Tensor, kwargs: dict[str, Any]) -> Tensor:
    name, longest = f"cu_seq_lens_{side}", kwargs.get(f"max_length_{side}")
    batch, _, q_len, _ = mask.shape
    return mask.once(name, lambda: lengths.checked(name, given, longest, batch, q_len), given)


def _attend_packed(
    inputs: packed.Inputs, starts_q: Tensor, starts_k: Tensor, options: dict[str, Any]
) -> Tensor:
    try:
        return packed.attend_by_lengths(inputs, starts_q, starts_k, options)
    except ValueError:
        # The fallback reads the lengths, and would blame the -1 that the check left there.
        lengths.raise_if_any_were_wrong()
        raise


def _as_mask(given: Mask | Tensor | None, query: Tensor, key: Tensor, is_causal: bool) -> Mask:
    batch, q_len, kv_len = query.size(0), query.size(2), key.size(2)
    if isinstance(given, Mask):
        rows, _, queries, keys = given.shape
        if rows == batch and queries == q_len and keys == kv_len:
            return given
        if (queries != q_len and queries != 1) or (keys != kv_len and keys != 1):
            raise ValueError(
                f"{PREFIX}: the model made a mask of {list(given.shape)}, but attends with "
                f"{q_len} queries to {kv_len} keys"
            )
        given = given.visible()
    # Without a mask, causality is that of "sdpa": top left, and none for a step of decoding.
    window = WindowMask(right=0) if is_causal and q_len > 1 else WindowMask()
    pattern = window if given is None else given
    # No other layer shares this mask, so a wait would be one for each layer.
    shape, is_plain = (batch, 1, q_len, kv_len), given is None
    return Mask(shape, query.dtype, query.device, pattern, may_be_packed=is_plain, may_wait=False)


def _kept_apart(dense: Tensor | None, ids_q: Tensor, ids_k: Tensor, device: torch.device) -> Tensor:
    """`dense`, with the keys of other sequences hidden."""
    ids_q, ids_k = ids_q.to(device), ids_k.to(device)
    return _both(dense, ids_q[:, None, :, None] == ids_k[:, None, None, :])


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    """Two masks as one. Each is boolean or additive."""
    if first is None:
        return second
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -math.inf)
    return first.where(second, -math.inf) if second.dtype == torch.bool else first + second
