"""How a kernel is timed: in short bursts of calls, with a rest before each."""

import statistics
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from tilewave.bench.gpu import HEAD_START_SECONDS, Call, Gpu, Sample
from tilewave.bench.output import Json

REST_SECONDS = 0.025


class Bursts(NamedTuple):
    """In each of `rounds`, a call has a turn: a rest, the host's head start, and `calls` calls."""

    rounds: int = 5
    calls: int = 5
    rest_seconds: float = REST_SECONDS
    head_start_seconds: float = HEAD_START_SECONDS

    def turn(
        self,
        gpu: Gpu,
        call: Call,
        scope: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> list[Sample]:
        """The calls are made inside `scope()`."""
        gpu.rest(self.rest_seconds)
        with scope():
            return gpu.device_times(call, self.calls, self.head_start_seconds)


def timing(
    turns: Iterable[list[Sample]], average: Callable[[list[float]], float] = statistics.median
) -> Json:
    """The `ms` of the samples in which the host was ahead; or of all, and then `host_bound`."""
    samples = [sample for turn in turns for sample in turn]
    clean = [sample for sample in samples if sample.host_was_ahead]
    seconds = average([sample.seconds for sample in clean or samples])
    return {"ms": seconds * 1e3, "host_bound": not clean}
