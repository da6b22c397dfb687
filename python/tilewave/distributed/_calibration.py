"""What the planner's model is fed: the link's curves, and the times of the two GEMMs."""

from functools import partial

import torch
from torch import Tensor

from tilewave._library import ops
from tilewave.distributed._call import Call, Collective
from tilewave.distributed._link import Link
from tilewave.distributed._model import Curve, Curves, Shape
from tilewave.distributed._timing import calls_per_turn, race

# NCCL rounds its channels for sends up to a power of two. 0 is no cap.
_CAPS = (0, 2, 4, 8, 16)
_COLUMNS = 1024
_SMALLEST_BYTES = 256 << 10
# Links are at their full bandwidth by this size, and a slow one by this time.
_LARGEST_BYTES = 128 << 20
_LONGEST_NS = 10_000_000
# A product of a matrix of these sizes with its transpose outlasts a transfer of that time. It
# has many waves, since the idle SMs of a last one would hide the drag.
_DRAGGED_SIZES, _DRAGGING_NS = (8192, 4096), 400_000
_MOST_DRAG = 90
_FLOPS_PER_NS = 700_000


def rough_gemm_ns(shape: Shape) -> int:
    return 2 * shape.m * shape.n * shape.k // _FLOPS_PER_NS


def measure_curves(link: Link, collective: Collective) -> Curves:
    """The collective's time by size, and its drag on a product, under each cap."""
    points: dict[int, list[list[int]]] = {cap: [] for cap in _CAPS}
    ranks = link.group.size
    rows = ranks * max(1, _SMALLEST_BYTES // (2 * _COLUMNS * ranks))
    slowest = _LONGEST_NS // 10
    while len(points[0]) < 2 or (rows * _COLUMNS * 2 <= _LARGEST_BYTES and slowest < _LONGEST_NS):
        times = _time_transfers(link, collective, rows, calls_per_turn(2 * slowest))
        for cap, ns in zip(_CAPS, times, strict=True):
            points[cap].append([rows * _COLUMNS * 2, ns])
        slowest = max(times)
        rows *= 2
    return {cap: Curve(points[cap], _drag(link, collective, cap, points[cap])) for cap in _CAPS}


def _drag(link: Link, collective: Collective, cap: int, points: list[list[int]]) -> int:
    size, ns = max((point for point in points if point[1] <= _DRAGGING_NS), default=points[0])
    if cap == 0:  # It never runs beside a product.
        return 0
    zeros = partial(torch.zeros, dtype=torch.bfloat16, device=link.device)
    a, transfer = (
        zeros(_DRAGGED_SIZES),
        link.transfer(collective, zeros(size // (2 * _COLUMNS), _COLUMNS)),
    )
    multiply = partial(ops._banded_gemm, a, a.T, [len(a)], None, cap)
    together = partial(link.side_by_side, multiply, partial(transfer, cap))
    alone, dragged = race(link, [multiply, together], rounds=5, calls=1, is_queued=True)
    return max(0, min(_MOST_DRAG, 100 * (dragged - alone) // ns))


def _time_transfers(link: Link, collective: Collective, rows: int, calls: int) -> list[int]:
    buffer = torch.zeros(rows, _COLUMNS, dtype=torch.bfloat16, device=link.device)
    transfer = link.transfer(collective, buffer)
    transfers = [partial(transfer, cap) for cap in _CAPS]
    return race(link, transfers, rounds=3, calls=calls, is_queued=True)


def _whole_operand(call: Call, shape: Shape) -> Tensor:
    """The call's `a`, or if it has other rows than `shape`, random ones: zeros run faster."""
    a = call.a
    if len(a) == shape.m:
        return a
    generator = torch.Generator(a.device).manual_seed(0)
    return torch.randn(shape.m, shape.k, generator=generator, dtype=a.dtype, device=a.device)


def measure_gemms(link: Link, call: Call, shape: Shape, rounds: int = 3) -> tuple[int, int]:
    """The times of cuBLAS and of our kernel."""
    a, b = _whole_operand(call, shape), call.b
    cublas, ours = race(
        link,
        [lambda: torch.mm(a, b), lambda: ops._banded_gemm(a, b, [shape.m])],
        rounds=rounds,
        calls=calls_per_turn(rough_gemm_ns(shape)),
        is_queued=True,
    )
    return cublas, ours
