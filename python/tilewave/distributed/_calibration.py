"""What the planner's model is fed: the link's curves, and the times of the two GEMMs."""

from functools import partial

import torch
from torch import Tensor

from tilewave._library import ops
from tilewave.distributed._call import Call, Collective
from tilewave.distributed._link import Link
from tilewave.distributed._model import Curves, Shape
from tilewave.distributed._timing import calls_per_turn, race

# NCCL rounds its channels for sends up to a power of two. 0 is no cap.
_CAPS = (0, 4, 8, 16)
_COLUMNS = 1024
_SMALLEST_BYTES = 256 << 10
# Links are at their full bandwidth by this size, and a slow one by this time.
_LARGEST_BYTES = 128 << 20
_LONGEST_NS = 10_000_000
_FLOPS_PER_NS = 700_000


def rough_gemm_ns(shape: Shape) -> int:
    return 2 * shape.m * shape.n * shape.k // _FLOPS_PER_NS


def measure_curves(link: Link, collective: Collective) -> Curves:
    """The collective's time by size, under each cap."""
    curves: Curves = {cap: [] for cap in _CAPS}
    ranks = link.group.size
    rows = ranks * max(1, _SMALLEST_BYTES // (2 * _COLUMNS * ranks))
    slowest = _LONGEST_NS // 10
    while len(curves[0]) < 2 or (rows * _COLUMNS * 2 <= _LARGEST_BYTES and slowest < _LONGEST_NS):
        times = _time_transfers(link, collective, rows, calls_per_turn(2 * slowest))
        for cap, ns in zip(_CAPS, times, strict=True):
            curves[cap].append((rows * _COLUMNS * 2, ns))
        slowest = max(times)
        rows *= 2
    return curves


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
    words = torch.zeros(32, dtype=torch.int32, device=a.device)
    cublas, ours = race(
        link,
        [lambda: torch.mm(a, b), lambda: ops._signalling_gemm(a, b, [shape.m], words)],
        rounds=rounds,
        calls=calls_per_turn(rough_gemm_ns(shape)),
        is_queued=True,
    )
    return cublas, ours
