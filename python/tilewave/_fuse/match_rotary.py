"""Recognises rotary embeddings, of one tensor or of several."""

from dataclasses import dataclass
from itertools import combinations, permutations, product
from typing import Any

import torch
from torch import Tensor

from tilewave._fuse.saving import to_save
from tilewave._fuse.symbols import Symbol, agree, is_copied, operators_of, sources_of
from tilewave._fuse.tensors import has_rows
from tilewave._library import ops

_ALLOWED = {"add", "sub", "mul", "neg", "copy", "chunk", "layout"}


@dataclass
class Turn:
    """One result. `x`, `cos` and `sin` are places among the tensors of the call."""

    x: int
    cos: int
    sin: int
    new_dims: tuple[int, ...]  # Where the tables are unsqueezed.
    columns: int | None  # How much of the tables is read, if not all.
    is_reversed: bool  # It turns the other way.
    copies_tables: bool
    options: tuple[Any, ...]
    _fitting_shapes: tuple[torch.Size, ...] = ()  # Of the last x and table that did.

    def fits(self, tensors: list[Tensor]) -> bool:
        """The trace knew no sizes but the widths, and not which tensors need a gradient."""
        x, cos, sin = tensors[self.x], tensors[self.cos], tensors[self.sin]
        shapes = x.shape, cos.shape
        if sin.shape != shapes[1] or sin.dtype is not cos.dtype or not has_rows(x):
            return False
        if cos.requires_grad or sin.requires_grad:
            return False
        if shapes != self._fitting_shapes:
            if not self._broadcasts(*shapes):
                return False
            self._fitting_shapes = shapes
        return True

    def _broadcasts(self, shape: torch.Size, table_shape: torch.Size) -> bool:
        table = list(table_shape[:-1])
        for dim in self.new_dims:
            table.insert(dim, 1)
        for size, wanted in zip(table, shape, strict=False):
            if size != wanted and size != 1:
                return False
        return len(table) < 2 or 1 in table[-2:]

    def __call__(self, tensors: list[Tensor]) -> Any:
        cos, sin = tensors[self.cos], tensors[self.sin]
        if self.columns is not None:
            cos, sin = cos[..., : self.columns], sin[..., : self.columns]
        if self.copies_tables:
            cos, sin = to_save(cos), to_save(sin)
        sin = -sin if self.is_reversed else sin
        return ops._rotary.default(tensors[self.x], cos, sin, self.new_dims, *self.options)


def match_rotary(out: Symbol) -> Turn | None:
    used = sources_of(out)
    if len(used) != 3 or out.numbers.dim() > 4 or not _ALLOWED.issuperset(operators_of(out)):
        return None
    products = [each for each in out.lineage.values() if each.made_by == "mul"]
    rounds = out.dtype is not torch.float32 and all(each.dtype is out.dtype for each in products)
    for places in permutations(used):
        x, cos, sin = (out.run.sources[at].numbers for at in places)
        if x.shape != out.numbers.shape or cos.shape != sin.shape or cos.dim() > x.dim():
            continue
        width = cos.size(-1)
        for is_reversed, new_dims, interleaved, (turned, columns) in product(
            (False, True),
            combinations(range(x.dim() - 1), x.dim() - cos.dim()),
            (False, True),
            ((width, None), (2 * width, None), (width, width // 2)),
        ):
            if turned % 2 or turned > x.size(-1):
                continue
            tables = [table[..., :columns] for table in (cos, -sin if is_reversed else sin)]
            for dim in new_dims:
                tables = [table.unsqueeze(dim) for table in tables]
            if agree(out.numbers, _turned(x, tables, turned, interleaved)):
                options = turned, interleaved, rounds, out.dtype, out.numbers.is_contiguous()
                copies = any(is_copied(table, out) for table in places[1:])
                return Turn(
                    places[0], places[1], places[2], new_dims, columns, is_reversed, copies, options
                )
    return None


def _turned(x: Tensor, tables: list[Tensor], turned: int, interleaved: bool) -> Tensor:
    half = turned // 2
    first, second = (
        (slice(0, turned, 2), slice(1, turned, 2))
        if interleaved
        else (slice(0, half), slice(half, turned))
    )
    (cos_1, cos_2), (sin_1, sin_2) = (
        (table, table) if table.size(-1) == half else (table[..., first], table[..., second])
        for table in tables
    )
    out = x.clone()
    out[..., first] = x[..., first] * cos_1 - x[..., second] * sin_1
    out[..., second] = x[..., second] * cos_2 + x[..., first] * sin_2
    return out
