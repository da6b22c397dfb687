"""Tells the FLOP meter of the FlexAttention calls that PyTorch runs, which no operator shows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewave._flex.mask import BlockList, BlockMask

_Pairs: Any = torch.classes.tilewave.BlockMaskPairs
# To pick out the partial blocks would take a wait for the GPU, so `mask_mod` runs on all pairs.
_PAIRS_AT_ONCE = 1 << 25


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
    pairs = _Pairs(identity[0], f"{identity[1]} {q.shape[:3]} {k.size(2)}", q, is_backward)
    if mask is not None and q.numel() and k.numel() and pairs.is_wanted(q):
        with torch.no_grad():
            pairs.set(_visible_pairs(mask, q, k, follows_lists=is_fused))
    pairs.record(inputs, is_backward, is_masked, is_fused)


def _visible_pairs(mask: BlockMask, q: Tensor, k: Tensor, *, follows_lists: bool) -> Tensor:
    """PyTorch's unfused FlexAttention ignores the lists."""

    def up_to(end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=q.device)

    batches, heads = mask.leading_sizes(q)
    q_len, kv_len = q.size(2), k.size(2)
    planes, queries = up_to(batches * heads), up_to(q_len)
    keys = up_to(-(-kv_len // 8) * 8).clamp_(max=kv_len - 1)  # To fill whole words of flags.
    batch, head = planes // heads, planes % heads
    rows, columns = queries // mask.block[0], keys[:kv_len] // mask.block[1]

    def listed(each: BlockList) -> Tensor:
        """[planes, rows of blocks, keys]"""
        matrix = each.as_matrix(-(-kv_len // mask.block[1]))
        return matrix[batch % matrix.size(0), head % matrix.size(1)].index_select(2, columns)

    partial, counts = listed(mask.partial), []
    if not follows_lists:
        partial.fill_(True)
    elif mask.full is not None:
        counts.append(listed(mask.full).sum(2).index_select(1, rows).sum())
    places = batch.view(-1, 1, 1), head.view(-1, 1, 1)
    for first, end, group in _runs(q_len, mask.block[0], len(planes) * len(keys)):
        some = queries[first:end].view(1, -1, 1).expand(len(planes), -1, -1)
        visible = mask.rule(*places, some, keys.expand(len(planes), 1, -1)).bool()
        flags = visible.expand(len(planes), end - first, len(keys)).contiguous()
        # PyTorch would sum booleans by way of an int64 copy. These are added as a word's bytes.
        words = flags.view(-1).view(torch.int64).view(-1, group, len(keys) // 8)
        sums = words.sum(1).view(torch.uint8).view(len(planes), -1, len(keys))
        counts.append((sums[..., :kv_len] * partial.index_select(1, rows[first:end:group])).sum())
    return torch.stack(counts).sum() * (q.size(0) * q.size(1) // len(planes))


def _runs(q_len: int, block_rows: int, pairs_per_query: int) -> Iterator[tuple[int, int, int]]:
    """The start and end of each run of queries, and the size of the groups that it is summed in.

    A group lies in one row of blocks, and is too short for a byte to overflow.
    """
    most = max(_PAIRS_AT_ONCE // pairs_per_query, 1)
    group = math.gcd(block_rows, 128, 1 << (most.bit_length() - 1))
    most = most * min(group, 8) // 8  # The groups' sums are widened to int64.
    whole, at_once = q_len // group * group, max(most // group, 1) * group
    for first in range(0, whole, at_once):
        yield first, min(first + at_once, whole), group
    if whole < q_len:
        yield whole, q_len, q_len - whole
