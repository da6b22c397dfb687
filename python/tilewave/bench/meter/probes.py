"""The costs that a training step's time would not show."""

# PyTorch has no annotations for its events.
# mypy: allow-untyped-calls

import gc
import os
import timeit
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import tilewave
from tilewave._internals.timing import gpu_sleep
from tilewave.bench.turns import take_turns

_HALF_A_SECOND_IN_CYCLES = 1_000_000_000


class ProductTime(NamedTuple):
    """The host's time for a tiny matrix product, in units of an operator that no meter watches.

    The ratio holds still while the speed of the machine drifts.
    """

    ratio: float
    unit_seconds: float

    @classmethod
    def measure(cls) -> "ProductTime":
        """Take it now."""
        tiny, calls = torch.ones(1, 1), 1000
        product = timeit.Timer(lambda: torch.mm(tiny, tiny))
        unit = timeit.Timer(lambda: torch.mul(tiny, tiny))
        turns = {timer: partial(timer.timeit, calls) for timer in (product, unit)}
        pairs = list(zip(*take_turns(turns, rounds=200, seed="product").values(), strict=True))
        return cls(median(a / b for a, b in pairs), median(b for _, b in pairs) / calls)

    def ns_over(self, other: "ProductTime") -> float:
        """How much longer the product takes than it did."""
        return (self.ratio - other.ratio) * self.unit_seconds * 1e9


class _TinyTraining:
    def __init__(self, device: str) -> None:
        self.model = torch.nn.Linear(8, 8, device=device)
        self._batch = torch.ones(8, 8, device=device)

    def step(self, meter: tilewave.FlopMeter) -> None:
        self.model(self._batch).sum().backward()
        meter.step()


def waits_for_gpu() -> bool:
    """Whether metered steps block while the GPU is busy with earlier work."""
    training = _TinyTraining("cuda")
    with tilewave.FlopMeter(training.model) as meter:
        for _ in range(2):  # Loading a kernel may wait, and the second step is the first to add.
            training.step(meter)
        gpu_sleep(_HALF_A_SECOND_IN_CYCLES)
        busy = torch.cuda.Event()
        busy.record()
        for _ in range(10):
            training.step(meter)
            meter.last_step()
        return bool(busy.query())


def memory_growth_bytes(device: str, steps: int) -> int:
    """The growth of resident memory over `steps` steps, after a tenth as many to warm up."""
    training = _TinyTraining(device)
    with tilewave.FlopMeter(training.model) as meter:
        for _ in range(steps // 10):
            training.step(meter)
        before = _resident_bytes()
        for _ in range(steps):
            training.step(meter)
        return _resident_bytes() - before


def _resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
