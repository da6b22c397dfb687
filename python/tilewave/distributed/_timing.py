"""Times calls that all ranks make together."""

# PyTorch has no annotations for its events.
# mypy: allow-untyped-calls

import statistics
from collections.abc import Callable, Iterable, Sequence

import torch

from tilewave._internals.timing import gpu_sleep
from tilewave.distributed._link import Link

# Long enough for the events' own cost not to matter.
_TURN_NS = 2_000_000
_MOST_CALLS = 16
_CYCLES_TO_QUEUE_A_CALL = 200_000


def calls_per_turn(ns: float) -> int:
    """For a call that takes about this long. The figure must be the same on every rank."""
    return max(1, min(_MOST_CALLS, int(_TURN_NS / max(ns, 1))))


def race(
    link: Link,
    contenders: Sequence[Callable[[], object]],
    *,
    rounds: int,
    calls: int,
    is_queued: bool = False,
) -> list[int]:
    """Each contender's time for a call in ns: the median on the rank where it is longest.

    They take turns in rotating order, since a card slows as it heats.
    """
    samples: list[list[float]] = [[] for _ in contenders]
    for shift in range(rounds):
        for turn in range(len(contenders)):
            index = (turn + shift) % len(contenders)
            samples[index].append(turn_ns(link, contenders[index], calls, is_queued))
    return slowest_medians(link, samples)


def turn_ns(link: Link, call: Callable[[], object], calls: int, is_queued: bool = False) -> float:
    """The time of one of `calls` calls in a row, after one that only lines the ranks up.

    They start on an idle device, so a host that cannot keep up is counted; with `is_queued`, the
    device is held back until they are queued.
    """
    stream = torch.cuda.current_stream(link.device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if is_queued:
        gpu_sleep(_CYCLES_TO_QUEUE_A_CALL * (calls + 1))
    call()
    start.record(stream)
    for _ in range(calls):
        call()
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end) * 1e6 / calls)


def slowest_medians(link: Link, samples: Iterable[list[float]]) -> list[int]:
    """Each contender's median, on the rank where it is longest."""
    link.check()  # An aborted collective is very fast.
    medians = [max(1, round(statistics.median(times))) for times in samples]
    return [max(by_rank) for by_rank in zip(*link.group.exchange(medians), strict=True)]
