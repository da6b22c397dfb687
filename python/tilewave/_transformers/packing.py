"""Finds the sequences of a padding-free batch, whose rows count as laid end to end."""

import torch
from torch import Tensor

from tilewave._transformers.mask import Mask, can_read
from tilewave._transformers.window_mask import WindowMask


def sequences_of(
    mask: Mask, position_ids: object, is_causal: bool = True
) -> tuple[Tensor | None, Tensor | None]:
    """The sequence id of each token, and the cumulative lengths if the host can find them.

    Both are None if the host finds each row to be one sequence. The layers that share `mask` share
    one host wait, which also tells whether it has pads.
    """
    if isinstance(mask.pattern, WindowMask) and (ids := mask.pattern.sequence_ids) is not None:
        return mask.once("sequences", lambda: _with_lengths(mask, ids), ids)
    if not _may_restart(mask, position_ids):
        return None, None
    # The mask functions are not shown the position ids if there is a cache or an `attention_mask`,
    # or by some models.
    assert isinstance(position_ids, Tensor)

    def find() -> tuple[Tensor | None, Tensor | None]:
        ids = _ids(position_ids)
        if isinstance(mask.may_be_packed, Tensor):
            ids = ids * mask.may_be_packed.to(ids.device)
        # An encoder that has no `attention_mask` to inspect never makes the host wait.
        may_wait = mask.may_wait and (is_causal or mask.is_token is not None)
        return _with_lengths(mask, ids) if may_wait else (ids, None)

    return mask.once("sequences", find, position_ids)


def _with_lengths(mask: Mask, ids: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if not can_read(ids):
        return ids, None
    rows = ids.expand(mask.shape[0], -1)
    numbers = (rows.diff(prepend=rows[:, :1] - 1) != 0).flatten().cumsum(dim=0)  # From 1.
    if mask.is_token is None:
        count = int(numbers[-1])
    else:  # One number answers both questions.
        count = int(numbers[-1] * torch.as_tensor(mask.may_be_packed).to(ids.device))
        mask.memo["has_padding"] = count == 0
    if count <= len(rows):
        return None, None
    wanted = torch.arange(1, count + 2, device=ids.device)
    return ids, torch.searchsorted(numbers, wanted, out_int32=True)


def _may_restart(mask: Mask, position_ids: object) -> bool:
    batch, _, q_len, kv_len = mask.shape
    return (
        (isinstance(mask.may_be_packed, Tensor) or mask.may_be_packed)
        and isinstance(position_ids, Tensor)
        and position_ids.dim() == 2
        and (position_ids.size(0) == 1 or position_ids.size(0) == batch)
        and 1 < q_len == kv_len == position_ids.size(1)
    )


def _ids(source: Tensor) -> Tensor:
    # A restart is a fall to the lowest position. A jump forward may be a way to train on long
    # distances, and eager attention would attend across it here.
    is_lowest = source == source.amin(dim=1, keepdim=True)
    is_repeat = source.diff(prepend=source[:, :1] - 1) == 0
    # The lowest position twice is a sequence of one token, unless others repeat as well.
    shares_positions = (is_repeat & ~is_lowest).any(dim=1, keepdim=True)
    return (is_lowest & ~(is_repeat & shares_positions)).cumsum(dim=1)


def ids_from_lengths(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    """The sequence id of each token, as [batch, length]."""
    tokens = torch.arange(batch * length, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens.long(), tokens, right=True).view(batch, length)
