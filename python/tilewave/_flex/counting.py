"""Tells the FLOP meter of the FlexAttention calls that PyTorch runs, which no operator shows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewave._flex.mask import BlockList, BlockMask
from tilewave._meter.native import Recorder

_Pairs: Any = torch.classes.tilewave.BlockMaskPairs
# To pick out the partial blocks would take a wait for the GPU, so `mask_mod` runs on all pairs.
_PAIRS_AT_ONCE = 1 << 24


def record(
    inputs: Sequence[Tensor],
    mask: BlockMask | None,
    *,
    is_masked: bool,
    is_backward: bool,
    is_fused: bool,
    identity: tuple[list[Tensor], str] = ([], ""),
) -> None:
    """Calls with the same `identity` share a count. A `mask` that is unknown gives a bound."""
    q, k, _ = inputs
    pairs = _Pairs(identity[0], f"{identity[1]} {q.shape[:3]} {k.size(2)}")
    if mask is not None and q.numel() and k.numel() and pairs.is_wanted(q):
        with torch.no_grad():
            pairs.set(_visible_pairs(mask, q, k, follows_lists=is_fused))
    pairs.record(inputs, is_backward, is_masked, is_fused)


def _visible_pairs(mask: BlockMask, q: Tensor, k: Tensor, *, follows_lists: bool) -> Tensor:
    """PyTorch's unfused FlexAttention ignores the lists."""

    def up_to(end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=q.device)

    batches, heads = mask.leading_sizes(q)
    planes, queries, keys = up_to(batches * heads), up_to(q.size(2)), up_to(k.size(2))
    batch, head = planes // heads, planes % heads
    rows, columns = queries // mask.block[0], keys // mask.block[1]

    def listed(each: BlockList) -> Tensor:
        """[planes, rows of blocks, keys]"""
        matrix = each.as_matrix(-(-len(keys) // mask.block[1]))
        return matrix[batch % matrix.size(0), head % matrix.size(1)].index_select(2, columns)

    partial, counts = listed(mask.partial), []
    if not follows_lists:
        partial.fill_(True)
    elif mask.full is not None:
        counts.append(listed(mask.full).sum(2).index_select(1, rows).sum())
    at_once = max(_PAIRS_AT_ONCE // (len(planes) * len(keys)), 1)
    for first in range(0, len(queries), at_once):
        some, their_rows = queries[first : first + at_once], rows[first : first + at_once]
        visible = mask.rule(
            batch.view(-1, 1, 1),
            head.view(-1, 1, 1),
            some.view(1, -1, 1).expand(len(planes), -1, -1),
            keys.expand(len(planes), 1, -1),
        )
        counts.append(Recorder.count_true(visible.bool() & partial.index_select(1, their_rows)))
    return torch.stack(counts).sum() * (q.size(0) * q.size(1) // len(planes))
