"""What the planner's model is fed: the link's curves, and the times of the two GEMMs."""

from collections.abc import Callable, Sequence, Set
from functools import partial
from itertools import product

import torch
from torch import Tensor

from tilewave._library import ops
from tilewave.distributed._call import Call, Collective
from tilewave.distributed._link import Link
from tilewave.distributed._model import Curve, Curves, Shape
from tilewave.distributed._nccl import Use
from tilewave.distributed._room import allocate, reserve
from tilewave.distributed._timing import calls_per_turn, race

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


def measure_curves(link: Link, collective: Collective, caps: Sequence[int]) -> Curves:
    """The collective's time by size, and its drag on a product, under each cap and under none."""
    rows, k = _DRAGGED_SIZES
    tensor_bytes = max(3 * _LARGEST_BYTES, 2 * _LARGEST_BYTES + 2 * rows * (rows + k))
    ranks = link.group.size
    uncapped_bytes = link.communicators.settings.process_group_bytes(ranks, collective)
    reserve(link, tensor_bytes, {(cap, collective) for cap in caps}, uncapped_bytes)
    points: dict[int, list[list[int]]] = {cap: [] for cap in (0, *caps)}
    rows = _fewest_rows(ranks)
    slowest = _LONGEST_NS // 10
    while len(points[0]) < 2 or (rows * _COLUMNS * 2 <= _LARGEST_BYTES and slowest < _LONGEST_NS):
        times = _time_transfers(link, collective, list(points), rows, calls_per_turn(2 * slowest))
        for cap, ns in zip(points, times, strict=True):
            points[cap].append([rows * _COLUMNS * 2, ns])
        slowest = max(times)
        rows *= 2
    return {cap: Curve(points[cap], _drag(link, collective, cap, points[cap])) for cap in points}


def connect(link: Link, uses: Set[Use]) -> None:
    """Have NCCL take the memory for `uses` now. It connects an algorithm when a size needs it."""
    reserve(link, 3 * _LARGEST_BYTES, uses)
    sizes = [_fewest_rows(link.group.size)]
    while 2 * sizes[-1] * _COLUMNS * 2 <= _LARGEST_BYTES:
        sizes.append(2 * sizes[-1])
    for (cap, collective), rows in product(sorted(uses), sizes):
        _transfer(link, collective, rows)(cap)
    torch.cuda.empty_cache()


def _fewest_rows(ranks: int) -> int:
    return ranks * max(1, _SMALLEST_BYTES // (2 * _COLUMNS * ranks))


def _zeros(link: Link, rows: int, columns: int) -> Tensor:
    return torch.zeros(rows, columns, dtype=torch.bfloat16, device=link.device)


def _transfer(link: Link, collective: Collective, rows: int) -> Callable[[int], object]:
    return allocate(link, lambda: link.transfer(collective, _zeros(link, rows, _COLUMNS)))


def _drag(link: Link, collective: Collective, cap: int, points: list[list[int]]) -> int:
    size, ns = max((point for point in points if point[1] <= _DRAGGING_NS), default=points[0])
    if cap == 0:  # It never runs beside a product.
        return 0
    a = allocate(link, partial(_zeros, link, *_DRAGGED_SIZES))
    transfer = _transfer(link, collective, size // (2 * _COLUMNS))
    multiply = partial(ops._banded_gemm, a, a.T, [len(a)], None, cap)
    together = partial(link.side_by_side, multiply, partial(transfer, cap))
    alone, dragged = race(link, [multiply, together], rounds=5, calls=1, is_queued=True)
    return max(0, min(_MOST_DRAG, 100 * (dragged - alone) // ns))


def _time_transfers(
    link: Link, collective: Collective, caps: list[int], rows: int, calls: int
) -> list[int]:
    transfer = _transfer(link, collective, rows)
    transfers = [partial(transfer, cap) for cap in caps]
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
    a, b = allocate(link, partial(_whole_operand, call, shape)), call.b
    cublas, ours = race(
        link,
        [lambda: torch.mm(a, b), lambda: ops._banded_gemm(a, b, [shape.m])],
        rounds=rounds,
        calls=calls_per_turn(rough_gemm_ns(shape)),
        is_queued=True,
    )
    return cublas, ours
