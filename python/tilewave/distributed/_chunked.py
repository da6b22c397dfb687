"""Overlap without tilewave's GEMM: PyTorch's product for each band, and the process group's own
asynchronous collective. It needs no communicator, and takes any GPU, dtype and backend.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tilewave.distributed._call import Call, Result
from tilewave.distributed._model import Plan
from tilewave.distributed._plain import own_bias, swap_blocks

_MOST_BANDS = 16
# cuBLAS's tiles have at most so many rows, or twice as many.
_ROWS_APART = 128


def even_plan(call: Call, ranks: int, bands: int) -> Plan:
    """Bands of about equal size: `bands` of them, or as many as the rows allow."""
    bands = min(bands, _MOST_BANDS)
    if call.send_rows is not None:  # Each share is cut in these proportions.
        return Plan(0, tuple(range(1, bands + 1)))
    length = len(call.a) // (ranks if call.collective in ("reduce_scatter", "all_to_all") else 1)
    unit = _ROWS_APART * (2 if call.collective == "all_reduce" else 1)
    units = -(-length // unit)
    bands = min(bands, units)
    return Plan(0, tuple(min(length, units * (b + 1) // bands * unit) for b in range(bands)))


def cut(length: int, ends: Sequence[int]) -> list[slice]:
    """Each band's part of a share of `length` rows, in the proportions of `ends`."""
    return [slice(*pair) for pair in pairwise(end * length // ends[-1] for end in (0, *ends))]


def in_row_order(staged: Tensor, ends: Sequence[int], ranks: int, outer: int) -> Tensor:
    """Gathered rows as [outer, ranks, inner], from bands that each lie as [ranks, its rows]."""
    if ranks == 1 or (len(ends) == 1 and outer == 1):
        return staged
    ordered, inner = staged.new_empty(staged.shape), ends[-1] // outer
    target = torch.unflatten(ordered, 0, (outer, ranks, inner))
    for begin, end in pairwise((0, *ends)):
        band = torch.unflatten(staged[ranks * begin : ranks * end], 0, (ranks, -1))
        for index in range(begin // inner, -(-end // inner)):
            start = index * inner
            low, high = max(begin, start), min(end, start + inner)
            target[index, :, low - start : high - start] = band[:, low - begin : high - begin]
    return ordered


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """With an `a` of [ranks, rows, k], one launch takes every rank's rows where they lie."""
    if a.ndim == 2:
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    b = b.expand(len(a), *b.shape)
    return torch.bmm(a, b, out=out) if bias is None else torch.baddbmm(bias, a, b, out=out)


def _all_reduce(group: ProcessGroup, call: Call, ends: Sequence[int]) -> Result:
    out, bias = call.a.new_empty((len(call.a), call.b.shape[1])), own_bias(group, call)
    started = [
        dist.all_reduce(
            _multiply(call.a[rows], call.b, bias, out[rows]), group=group, async_op=True
        )
        for rows in cut(len(out), ends)
    ]
    for work in started:
        work.wait()
    return Result(out, None)


def _reduce_scatter(group: ProcessGroup, call: Call, ends: Sequence[int]) -> Result:
    a = call.a if call.outer == 1 else swap_blocks(call.a, call.outer, group.size())
    shares, bias = torch.unflatten(a, 0, (group.size(), -1)), own_bias(group, call)
    out, started = a.new_empty((shares.shape[1], call.b.shape[1])), []
    for rows in cut(len(out), ends):
        band = _multiply(shares[:, rows], call.b, bias).flatten(0, 1)
        started.append(dist.reduce_scatter_tensor(out[rows], band, group=group, async_op=True))
    for work in started:
        work.wait()
    return Result(out, None)


def _all_gather(group: ProcessGroup, call: Call, ends: Sequence[int]) -> Result:
    ranks, share = group.size(), call.a.contiguous()
    staged = share.new_empty((ranks * len(share), share.shape[1]))
    out = share.new_empty((len(staged), call.b.shape[1]))
    started = []
    for rows in cut(len(share), ends):
        band = staged[ranks * rows.start : ranks * rows.stop]
        work = dist.all_gather_into_tensor(band, share[rows], group=group, async_op=True)
        started.append((work, torch.unflatten(band, 0, (ranks, -1)), rows))
    for work, band, rows in started:
        work.wait()
        _multiply(band, call.b, call.bias, torch.unflatten(out, 0, (ranks, -1))[:, rows])
    gathered = in_row_order(staged, ends, ranks, call.outer) if call.keep_gathered else None
    return Result(swap_blocks(out, ranks, call.outer), gathered)


def _all_to_all(group: ProcessGroup, call: Call, ends: Sequence[int]) -> Result:
    even = (len(call.a) // group.size(),) * group.size()
    sent, received = call.send_rows or even, call.receive_rows or even
    shares = [call.a[begin:end] for begin, end in pairwise(accumulate(sent, initial=0))]
    outgoing = [[share[rows] for rows in cut(len(share), ends)] for share in shares]
    incoming = [[rows.stop - rows.start for rows in cut(length, ends)] for length in received]
    started, arrivals = [], []
    for parts, sizes in zip(zip(*outgoing, strict=True), zip(*incoming, strict=True), strict=True):
        band = _multiply(torch.cat(parts), call.b, call.bias)
        arrived = band.new_empty((sum(sizes), band.shape[1]))
        splits = list(sizes), [len(part) for part in parts]
        started.append(dist.all_to_all_single(arrived, band, *splits, group=group, async_op=True))
        arrivals.append(arrived.split_with_sizes(sizes))
    for work in started:
        work.wait()
    return Result(torch.cat([part for peer in zip(*arrivals, strict=True) for part in peer]), None)


_RUN = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
}


def run(group: ProcessGroup, call: Call, plan: Plan) -> Result:
    return _RUN[call.collective](group, call, plan.band_ends)
