"""The attention function that a model calls."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

import tilewave
from tilewave._transformers.band import Band
from tilewave._transformers.mask import Mask, can_read
from tilewave._transformers.packing import ids_from_lengths, sequences_of

_PREFIX = 'attn_implementation="tilewave"'

# Models pass on all the keyword arguments that they were given, so unknown ones must be ignored.
# These would change the result.
_REFUSED = {
    "cache": "a paged cache",
    "block_table": "a paged cache",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "a sink for each query",
    "head_mask": "a mask over heads",
}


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
    _check_supported(kwargs)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if query.size(0) != key.size(0):  # Learned queries, which the batch shares.
        query = query.expand(key.size(0), -1, -1, -1)
    batch, _, q_len, _ = query.shape
    mask = _as_mask(attention_mask, query, key, is_causal)

    ids_q = ids_k = None
    if cu_seq_lens_q is not None:
        _check_packed(mask)
        cu_seq_lens_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        _check_cover("cu_seq_lens_q", cu_seq_lens_q, kwargs.get("max_length_q"), batch, q_len)
        if cu_seq_lens_k is not cu_seq_lens_q:
            _check_cover("cu_seq_lens_k", cu_seq_lens_k, kwargs.get("max_length_k"), batch, q_len)
    else:
        ids_q, cu_seq_lens_q = sequences_of(mask, position_ids if is_causal else None)
        ids_k, cu_seq_lens_k = ids_q, cu_seq_lens_q

    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
        "deterministic": bool(kwargs.get("deterministic")),
    }
    dense = None
    if isinstance(mask.pattern, Tensor):
        dense = mask.pattern.to(query.device)
    else:
        left, right = mask.pattern.left, mask.pattern.right
        options.update(causal=right == 0, window=(left, right))
        if mask.diagonal != 0:
            options.update(align="bottom_right")
        if right == 0 and (keys := mask.diagonal + q_len) < key.size(2):
            key, value = key[:, :, :keys], value[:, :, :keys]
            position_bias = None if position_bias is None else position_bias[..., :keys]

    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        if dense is None and position_bias is None:
            q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (query, key, value))
            for name, lengths in (("cu_seqlens_q", cu_seq_lens_q), ("cu_seqlens_k", cu_seq_lens_k)):
                options[name] = lengths if lengths.is_cpu else lengths.to(query.device)
            out = tilewave.attention(q, k, v, **options)
            return out.unflatten(0, (batch, q_len)).contiguous(), None
        if ids_q is None:
            ids_q = ids_from_lengths(cu_seq_lens_q, batch, q_len)
            ids_k = ids_from_lengths(cu_seq_lens_k, batch, q_len)

    if ids_q is not None and ids_k is not None:
        ids_q, ids_k = ids_q.to(query.device), ids_k.to(query.device)
        dense = _both(dense, ids_q[:, None, :, None] == ids_k[:, None, None, :])
    if position_bias is not None:
        dense = _both(dense, position_bias)
    if dense is not None and dense.dtype not in (torch.bool, torch.float32, query.dtype):
        dense = dense.float()
    out = tilewave.attention(query, key, value, mask=dense, **options)
    return out.transpose(1, 2).contiguous(), None


def _check_supported(kwargs: dict[str, Any]) -> None:
    for name, feature in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"{_PREFIX} does not support `{name}` ({feature})")
    if kwargs.get("output_attentions"):
        warnings.warn(
            f'{_PREFIX} returns no weights for `output_attentions=True`; use "eager"', stacklevel=3
        )


def _check_packed(mask: Mask) -> None:
    batch, _, q_len, kv_len = mask.shape
    if q_len != kv_len:
        raise ValueError(
            f"{_PREFIX}: `cu_seq_lens_q` needs as many keys as queries, got {kv_len} and {q_len}"
        )
    if mask.has_padding and batch > 1:  # The lengths might count the pads, or might not.
        raise ValueError(
            f"{_PREFIX}: `cu_seq_lens_q` cannot go with a batch of padded rows. Under "
            "torch.compile or in a CUDA graph, even an `attention_mask` of all ones counts as "
            "padding, so pass none"
        )


def _check_cover(name: str, lengths: object, longest: object, batch: int, length: int) -> None:
    """Refuses lengths that leave tokens out, as far as the host can tell without a wait."""
    if not isinstance(lengths, Tensor) or lengths.dim() != 1:
        got = list(lengths.shape) if isinstance(lengths, Tensor) else type(lengths).__name__
        raise ValueError(f"{_PREFIX}: `{name}` must be a 1-D tensor, got {got}")
    sequences, tokens = lengths.size(0) - 1, batch * length
    if sequences < batch:
        problem = f"has {lengths.size(0)} entries for {batch} rows"
    elif torch.compiler.is_compiling():
        return
    elif lengths.is_cpu and can_read(lengths):
        entries = lengths.tolist()
        if entries[0] == 0 and entries[-1] == tokens:
            return
        problem = f"runs from {entries[0]} to {entries[-1]}"
    elif type(longest) is int and 0 < sequences * longest < tokens:
        problem = f"has {sequences} sequences of at most {longest} tokens"
    else:
        return
    raise ValueError(
        f"{_PREFIX}: `{name}` {problem}, but must run from 0 to {tokens}, over every row and any "
        "pads, with a sequence or more for each row"
    )


def _as_mask(given: Mask | Tensor | None, query: Tensor, key: Tensor, is_causal: bool) -> Mask:
    batch, q_len, kv_len = query.size(0), query.size(2), key.size(2)
    if isinstance(given, Mask):
        rows, _, queries, keys = given.shape
        if rows == batch and queries == q_len and keys == kv_len:
            return given
        if (queries != q_len and queries != 1) or (keys != kv_len and keys != 1):
            raise ValueError(
                f"{_PREFIX}: the model made a mask of {list(given.shape)}, but attends with "
                f"{q_len} queries to {kv_len} keys"
            )
        given = given.visible()
    # Without a mask, causality is that of "sdpa": top left, and none for a step of decoding.
    band = Band(right=0) if is_causal and q_len > 1 else Band()
    pattern = band if given is None else given
    return Mask((batch, 1, q_len, kv_len), query.dtype, query.device, pattern)


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    """Two masks as one. Each is boolean or additive."""
    if first is None:
        return second
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -math.inf)
    return first.where(second, -math.inf) if second.dtype == torch.bool else first + second
