"""From a padded batch to packed sequences and back, under FlashAttention's names.

Gradients flow through all of them. The two that unpad wait for the device, since the size of their
result depends on the mask.
"""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` that `indices` lists."""
    _check_indices(indices)
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` that `indices` lists, and `input`."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, which are `values` at `indices` and 0 elsewhere."""
    _check_indices(indices)
    if values.shape[:1] != indices.shape:
        raise ValueError(
            f"flash_attn: each of the {indices.size(0)} indices needs one row, "
            f"got a tensor of {list(values.shape)}"
        )
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: [tokens, ...] becomes [batch, seqlen, ...], with 0 at the pads."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `hidden_states`, [batch, seqlen, ...], at which either mask is 1.

    Returns them, their indices among the batch * seqlen tokens, `cu_seqlens`, `max_seqlen`, and
    how many tokens of each row `attention_mask` alone marks.
    """
    is_kept = is_used = _as_bool("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        is_kept = is_used | _as_bool("unused_mask", unused_mask, hidden_states)
    return *_pack(hidden_states, is_kept, is_kept.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, for rows of several sequences and then pads.

    A row of `attention_mask_in_length`, [batch, seqlen], lists its sequences' lengths among zeros.
    """
    lengths = attention_mask_in_length
    _check_shape("attention_mask_in_length", lengths, hidden_states)
    seqlen, totals = lengths.size(1), lengths.sum(1, keepdim=True)
    if not torch.compiler.is_compiling() and ((lengths < 0) | (totals > seqlen)).any():
        raise ValueError(
            "flash_attn: the lengths in a row of attention_mask_in_length must not be negative, "
            f"nor add up to more than seqlen ({seqlen})"
        )
    is_kept = torch.arange(seqlen, device=lengths.device) < totals
    return _pack(hidden_states, is_kept, lengths[lengths != 0])


def _pack(states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    (indices,) = is_kept.flatten().nonzero(as_tuple=True)
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    tokens = index_first_axis(states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max().item())


def _as_bool(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    _check_shape(name, mask, hidden_states)
    marks = mask.bool()
    # An additive mask would keep just the pads, and one of document numbers would join documents.
    if mask.dtype != torch.bool and not torch.compiler.is_compiling() and (mask != marks).any():
        raise ValueError(f"flash_attn: {name} must hold only 0 and 1")
    return marks


def _check_shape(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.dim() != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"flash_attn: {name} must be [batch, seqlen] and hidden_states [batch, seqlen, ...], "
            f"got {list(mask.shape)} and {list(hidden_states.shape)}"
        )


def _check_indices(indices: Tensor) -> None:
    if indices.dim() != 1 or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            "flash_attn: indices must be a vector of int32 or int64, "
            f"got {indices.dtype} {list(indices.shape)}"
        )
