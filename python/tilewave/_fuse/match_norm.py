"""Recognises RMSNorm and LayerNorm."""

from collections.abc import Callable
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor

from tilewave._fuse import symbols
from tilewave._fuse.saving import needs_copy, to_save
from tilewave._fuse.symbols import Symbol, agree, is_alias, is_copied, operators_of, sources_of
from tilewave._fuse.tensors import has_rows
from tilewave._library import ops

# Takes the module and the tensors that the trace's sources stood for, and ignores the rest.
Run = Callable[..., Any]


def match_norm(out: Symbol) -> Run | None:
    sources, used = out.run.sources, sources_of(out)
    rows = [at for at in used if sources[at].hidden]
    vectors = [at for at in used if not sources[at].hidden]
    allowed = symbols.ARITHMETIC | symbols.REDUCTIONS | {"layout"}
    if len(rows) != 1 or len(vectors) > 2 or not allowed.issuperset(operators_of(out)):
        return None
    x = sources[rows[0]]
    if any(sources[at].numbers.shape != x.numbers.shape[-1:] for at in vectors):
        return None

    candidates = sorted({0.0, *(each for each in out.run.constants if 0 <= each <= 1)})
    for centers, eps in product((False, True), candidates):
        normed = x.numbers - x.numbers.mean(-1, keepdim=True) if centers else x.numbers
        normed = normed * (normed.square().mean(-1, keepdim=True) + eps).rsqrt()
        for order, offset in product(permutations(vectors), (0.0, 1.0)):
            weight, bias = (*order, None, None)[:2]
            expected = normed if weight is None else normed * (sources[weight].numbers + offset)
            expected = expected if bias is None else expected + sources[bias].numbers
            if (centers or bias is None) and agree(out.numbers, expected):
                rounds = weight is not None and any(
                    each.dtype is x.dtype is not torch.float32 and agree(each.numbers, normed)
                    for each in out.lineage.values()
                )
                options = (
                    float(eps),
                    centers,
                    offset,
                    rounds,
                    out.dtype,
                    out.numbers.is_contiguous(),
                )
                return _run(rows[0], weight, bias, options, *_what_is_copied(out, x, weight))
    return None


def _what_is_copied(out: Symbol, x: Symbol, weight: int | None) -> tuple[bool, bool]:
    """Whether the model's code saves copies of x and of the weight, in place of themselves."""
    if operators_of(out) == ["layer_norm"]:  # Only autocast copies, to widen.
        widens_weight = weight is not None and out.run.sources[weight].dtype is not out.dtype
        return x.dtype is not out.dtype, widens_weight
    squares_x = x.dtype is torch.float32 and any(
        each.made_by == "pow"
        and all(part is each or is_alias(part, x) for part in each.lineage.values())
        for each in out.lineage.values()
    )
    return not squares_x, weight is not None and is_copied(weight, out)


def _run(
    x: int,
    weight: int | None,
    bias: int | None,
    options: tuple[Any, ...],
    copies_x: bool,
    copies_weight: bool,
) -> Run:
    norm = ops._norm.default

    def run(module: Any, tensors: list[Tensor], *_: object) -> Any:
        rows = tensors[x]
        if not has_rows(rows):
            return NotImplemented
        gain = None
        if weight is not None:
            gain = to_save(tensors[weight]) if copies_weight else tensors[weight]
        # For the weight's gradient alone, no model's code saves x.
        copies = (copies_x or not rows.requires_grad) and needs_copy()
        return norm(rows, gain, None if bias is None else tensors[bias], *options, copies)[0]

    return run
