"""What `transformers` has FlashAttention compute, on our kernels.

Unlike under "tilewave", the mask says only which tokens are pads. The layer gives the window and
causality, which are aligned to the bottom right and do not count pads.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

import tilewave
from tilewave._internals.attention import version_of
from tilewave._transformers import packed
from tilewave._transformers.forward import is_cross_attention
from tilewave._transformers.mask import can_read

# For each tensor of position ids, its version and its starts, so that the layers share one wait.
known_starts = WeakTensorKeyDictionary()


def flash_forward(
    module: nn.Module,
    inputs: packed.Inputs,
    attention_mask: Tensor | None,
    /,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **kwargs: Any,
) -> Tensor:
    """From [batch, heads, tokens, dim] to tokens before heads."""
    if is_causal is None:
        is_causal = bool(module.is_causal)
    if deterministic is None:
        deterministic = os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"
    options: dict[str, Any] = {
        "causal": is_causal,
        "window": _window(sliding_window),
        "align": "bottom_right",
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
        "deterministic": deterministic,
    }
    inputs = _in_the_layers_dtype(module, inputs)
    batch, _, q_len, _ = inputs[0].shape
    is_one_row = batch == 1 and 1 < q_len == inputs[1].size(2)
    if position_ids is not None and not (is_one_row and position_ids.shape == (1, q_len)):
        position_ids = None
    lengths = None
    if cu_seq_lens_q is not None:
        lengths = cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k

    if attention_mask is not None:
        return _attend_padded(module, inputs, attention_mask, lengths, position_ids, options)
    if lengths is not None:
        return packed.attend_by_lengths(inputs, *lengths, options)
    if position_ids is not None:
        if not can_read(position_ids):
            return packed.attend_by_ids(inputs, _ids(position_ids), options)
        if len(starts := _starts(position_ids)) > 2:
            return packed.attend_by_lengths(inputs, starts, starts, options)
    return _attend(inputs, options)


def _attend(inputs: packed.Inputs, options: dict[str, Any]) -> Tensor:
    out: Tensor = tilewave.attention(*inputs, **options)
    return out.transpose(1, 2)


def _window(size: int | tuple[int, int] | None) -> tuple[int | None, int | None] | None:
    if size is None:
        return None
    left, right = size if isinstance(size, tuple) else (size - 1, size - 1)
    return None if left < 0 else left, None if right < 0 else right


def _in_the_layers_dtype(module: nn.Module, inputs: packed.Inputs) -> packed.Inputs:
    """A float32 norm in a 16-bit model, as peft leaves them, makes the queries float32."""
    from transformers.integrations.flash_attention import get_target_dtype

    q, k, v = inputs
    if q.dtype != torch.float32 or not any(isinstance(m, nn.Linear) for m in module.modules()):
        return inputs
    dtype = get_target_dtype(q, module)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _attend_padded(
    module: nn.Module,
    inputs: packed.Inputs,
    mask: Tensor,
    lengths: tuple[Tensor, Tensor] | None,
    position_ids: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    query, key, value = inputs
    batch, _, q_len, _ = query.shape
    if mask.dim() != 2 or mask.size(0) != batch or mask.size(1) > key.size(2):
        raise ValueError(
            f"tilewave: flash attention's `attention_mask` must be [batch, keys], but it is "
            f"{list(mask.shape)} for {batch} rows of {key.size(2)} keys"
        )
    is_key, kv_len = mask.to(query.device, torch.bool), mask.size(1)
    if kv_len < key.size(2):  # The rest of a static cache is empty.
        inputs, lengths, position_ids = (
            (query, key[:, :, :kv_len], value[:, :, :kv_len]),
            None,
            None,
        )
    if q_len == 1 and options["window"] is None and lengths is None:
        # A step of decoding need not copy the cache.
        return _attend(inputs, options | {"causal": False, "mask": is_key[:, None, None]})
    if q_len == 1 or not (
        options["causal"] or (q_len == kv_len and not is_cross_attention(module))
    ):
        is_query = is_key.new_ones(batch, q_len)
    elif q_len > kv_len:
        raise ValueError(f"tilewave: `attention_mask` has {kv_len} tokens for {q_len} queries")
    else:
        is_query = is_key if q_len == kv_len else is_key[:, -q_len:]

    def attend(row: packed.Inputs, starts_q: Tensor, starts_k: Tensor) -> Tensor:
        # A mask of all ones counts as none, and one that could be read has been dropped by now.
        if lengths is not None and not can_read(mask):
            starts_q = _either(is_key.all(), lengths[0], starts_q)
            starts_k = _either(is_key.all(), lengths[1], starts_k)
        elif position_ids is not None and is_query is is_key and not can_read(mask):
            is_pad = torch.arange(q_len, device=query.device) >= starts_q[1]
            ids = _ids(position_ids).to(query.device).where(is_key.all(), is_pad.long())
            return packed.attend_by_ids(row, ids, options).masked_fill(is_pad[:, None, None], 0)
        return packed.attend_by_lengths(row, starts_q, starts_k, options)

    return packed.attend_without_pads(inputs, is_query, is_key, attend)


def _either(condition: Tensor, starts: Tensor, others: Tensor) -> Tensor:
    """Each gets as many entries as both have, by repeating its last."""
    starts = starts.to(others)
    longer = torch.cat([starts, starts[-1:].expand(others.size(0))])
    return longer.where(condition, torch.cat([others, others[-1:].expand(starts.size(0))]))


def _is_lowest(position_ids: Tensor) -> Tensor:
    return position_ids == position_ids.min()


def _ids(position_ids: Tensor) -> Tensor:
    return _is_lowest(position_ids).cumsum(dim=1)


def _starts(position_ids: Tensor) -> Tensor:
    version, starts = known_starts.get(position_ids, (None, None))  # type: ignore[no-untyped-call]
    if version != version_of(position_ids):
        is_entry = F.pad(_is_lowest(position_ids)[0, 1:], (1, 1), value=True)
        starts = is_entry.nonzero().flatten().int()
        known_starts[position_ids] = version_of(position_ids), starts
    result: Tensor = starts
    return result
