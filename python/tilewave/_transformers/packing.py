"""Finds the sequences of a padding-free batch, whose rows count as laid end to end."""

import torch
from torch import Tensor

from tilewave._transformers.band import Band
from tilewave._transformers.mask import Mask, can_read


def sequences_of(mask: Mask, position_ids: object) -> tuple[Tensor | None, Tensor | None]:
    """The sequence id of each token, and the cumulative lengths if the host can find them.

    Both are None if each row is one sequence. The layers that share `mask` share one host wait.
    """
    if isinstance(mask.pattern, Band) and mask.pattern.sequence_ids is not None:
        source, are_ids = mask.pattern.sequence_ids, True
    elif _may_restart(mask, position_ids):
        # The mask functions are not shown the position ids if there is a cache, or by some models.
        assert isinstance(position_ids, Tensor)
        source, are_ids = position_ids, False
    else:
        return None, None

    if not can_read(source):
        return _ids(source, are_ids), None
    version = 0 if source.is_inference() else source._version
    memo = mask.memo.get("sequences")
    if memo is None or memo[0] is not source or memo[1] != version:
        ids = _ids(source, are_ids).expand(mask.shape[0], -1)
        is_first = ids.diff(prepend=ids[:, :1] - 1).flatten() != 0
        cu_seqlens = torch.cat([is_first, is_first.new_ones(1)]).nonzero().flatten().int()
        is_packed = len(cu_seqlens) > len(ids) + 1
        memo = source, version, (ids, cu_seqlens) if is_packed else (None, None)
        mask.memo["sequences"] = memo
    sequences: tuple[Tensor | None, Tensor | None] = memo[2]
    return sequences


def _may_restart(mask: Mask, position_ids: object) -> bool:
    batch, _, q_len, kv_len = mask.shape
    return (
        mask.may_be_packed
        and isinstance(position_ids, Tensor)
        and position_ids.dim() == 2
        and (position_ids.size(0) == 1 or position_ids.size(0) == batch)
        and 1 < q_len == kv_len == position_ids.size(1)
    )


def _ids(source: Tensor, are_ids: bool) -> Tensor:
    if are_ids:
        return source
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
