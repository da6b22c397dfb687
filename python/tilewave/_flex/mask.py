"""From a `BlockMask` to the kernels' summary. `mask_mod` runs only in the partial blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tilewave._internals.attention import version_of
from tilewave._internals.flex import inductor_has_cuda_graphs
from tilewave._library import ops

_SIDE = 64  # Of the kernels' blocks.
# An operator of `mask_mod` may take 32 KiB for each slot.
_SLOTS_AT_ONCE = 4096
# To evaluate so many takes less time than a wait for the GPU would.
_FEW_SLOTS = 1024

# By storage, which a checkpoint's detached tensors share: a list's state, and its counts' sum.
_totals: WeakKeyDictionary[torch.UntypedStorage, tuple[object, int]] = WeakKeyDictionary()


@dataclass
class BlockList:
    counts: Tensor  # [batch, heads, rows]
    columns: Tensor  # [batch, heads, rows, capacity]

    def total(self, is_lasting: bool) -> int:
        """It waits for the GPU, but only once for a list that `is_lasting` and has not changed."""
        counts = self.counts
        state = version_of(counts), counts.storage_offset(), counts.shape, counts.stride()
        known_state, total = _totals.get(counts.untyped_storage(), (None, 0))
        # A replay and inference mode both write with no change of version.
        is_watched = not (counts.is_inference() or inductor_has_cuda_graphs(counts.device))
        if known_state != state or not (is_lasting and is_watched):
            total = int(counts.sum())
            _totals[counts.untyped_storage()] = state, total
        return total

    def as_matrix(self, width: int) -> Tensor:
        """Whether each block is listed."""
        places = torch.arange(self.columns.size(3), device=self.columns.device)
        columns = self.columns.long().where(places < self.counts.unsqueeze(3), width)
        listed = columns.new_zeros((*self.counts.shape, width + 1), dtype=torch.bool)
        return listed.scatter_(3, columns.clamp_(0, width), True)


@dataclass
class BlockMask:
    partial: BlockList
    full: BlockList | None
    block: Sequence[int]  # Its queries and keys.
    # `mask_mod` for many slots. It takes their batches and heads, as [slots, 1, 1], their queries,
    # as [slots, 64, 1], and their keys, as [slots, 1, 64].
    rule: Callable[..., Tensor]
    reads: Sequence[bool]  # Whether that reads the batch, and the head.
    # False for lists that compiled code has just made, whose memory it may fill again unseen.
    is_lasting: bool = True
    origin: Sequence[object] = ()  # The code that `rule` runs, and the values that it captured.

    @property
    def lists(self) -> list[BlockList]:
        return [self.partial] if self.full is None else [self.partial, self.full]

    @property
    def parts(self) -> list[object]:
        tensors = [t for each in self.lists for t in (each.counts, each.columns)]
        return [*tensors, *self.block, *(self.origin or [self.rule])]

    def identity(self) -> list[object]:
        """It is equal only for masks that are made of the same memory, unchanged."""
        return [
            (each.data_ptr(), version_of(each), each.shape, each.stride())
            if isinstance(each, Tensor)
            else each
            for each in self.parts
        ]

    def leading_sizes(self, q: Tensor) -> list[int]:
        """The batch and the heads, or 1 where the mask is the same for all."""
        return [
            q.size(dim) if is_read or any(each.counts.size(dim) > 1 for each in self.lists) else 1
            for dim, is_read in enumerate(self.reads)
        ]

    def summary(self, q: Tensor, k: Tensor) -> Tensor:
        lists = self.lists
        sizes = *self.leading_sizes(q), q.size(2), k.size(2)
        is_aligned = not any(side % _SIDE for side in self.block)
        slots = self._slots(sizes, lists[:1] if is_aligned else lists)
        tensors = [t.int() for each in lists for t in (each.counts, each.columns)] + [None, None]
        assign: Callable[..., tuple[Tensor, Tensor]] = ops._assign_slots.default
        summary, scores = assign(*tensors[:4], sizes, self.block, slots)
        for first in range(0, slots, _SLOTS_AT_ONCE):
            count = min(_SLOTS_AT_ONCE, slots - first)
            own = scores.narrow(0, first, count).unsqueeze(2)
            queries, keys, batch, head, _ = own.split_with_sizes([_SIDE, _SIDE, 1, 1, 1], 1)
            places = batch, head, queries, keys.mT
            visible = self.rule(*places).bool()
            if not is_aligned:
                listed = [self._is_listed(each, *places, k.size(2)) for each in lists]
                visible = (visible & listed[0]) | (False if self.full is None else listed[1])
            visible = visible.expand(count, _SIDE, _SIDE).unsqueeze(1)
            ops._summarise_slots.default(visible, first, scores, summary)
        return summary

    def _slots(self, sizes: Sequence[int], lists: list[BlockList]) -> int:
        """At least as many as there are blocks of ours that these lists' blocks overlap."""
        every = sizes[0] * sizes[1] * math.prod(-(-size // _SIDE) for size in sizes[2:])
        is_captured = self.partial.counts.is_cuda and torch.cuda.is_current_stream_capturing()
        if every <= _FEW_SLOTS or is_captured:
            return every
        overlapped = math.prod(-(-side // _SIDE) + (side % _SIDE > 0) for side in self.block)
        listed = 0
        for each in lists:
            repeats = math.prod(-(-sizes[dim] // max(each.counts.size(dim), 1)) for dim in (0, 1))
            listed += repeats * each.total(self.is_lasting)
        return min(every, overlapped * listed)

    def _is_listed(
        self, each: BlockList, batch: Tensor, head: Tensor, query: Tensor, key: Tensor, length: int
    ) -> Tensor:
        matrix = each.as_matrix(-(-length // self.block[1]))
        rows, columns = query // self.block[0], key // self.block[1]
        return matrix[batch % matrix.size(0), head % matrix.size(1), rows, columns]
