"""Finds the steps that took far longer than their neighbours, in memory that does not grow."""

import copy
from itertools import compress
from statistics import median_low

_WINDOW, _FEWEST = 64, 3  # The steps that one is compared with.
# A stalled step is late by more than both of these: a share of its usual time, and seconds.
_LATE_SHARE, _LATE_SECONDS = 0.5, 0.01
# A delay that comes at every nth step, as with gradient accumulation, is part of the work.
_PERIODS = range(2, 17)


def _is_late(seconds: float, usual: float) -> bool:
    return seconds - usual > max(_LATE_SHARE * usual, _LATE_SECONDS)


class Stalls:
    def __init__(self) -> None:
        self._count, self._seconds = 0, 0.0
        self._recent: list[tuple[float, int]] = []

    def copy(self) -> "Stalls":
        twin = copy.copy(self)
        twin._recent = self._recent.copy()
        return twin

    def add(self, seconds: float, flops: int) -> None:
        self._recent.append((seconds, flops))
        if len(self._recent) == _WINDOW:
            self._count, self._seconds = self._with(_WINDOW // 2)
            del self._recent[: _WINDOW // 2]

    def found(self) -> tuple[int, float]:
        """How many steps stalled, and the seconds by which they were late."""
        return self._with(len(self._recent)) if len(self._recent) >= _FEWEST else (0, 0.0)

    def _with(self, oldest: int) -> tuple[int, float]:
        """The sums so far, with so many of the recent steps."""
        times, works = zip(*self._recent, strict=True)
        typical_seconds, typical_flops = median_low(times), max(median_low(works), 1)
        # A longer batch may take longer. A shorter one need not be faster.
        usual = [typical_seconds * max(flops / typical_flops, 1) for flops in works]
        late = list(map(_is_late, times, usual))
        count, lost = self._count, self._seconds
        for step in compress(range(oldest), late):
            phases = (slice(step % period, None, period) for period in _PERIODS)
            routine = (times[at] for at in phases if len(late[at]) >= _FEWEST and all(late[at]))
            expected = max(median_low(next(routine, [0])), usual[step])
            if _is_late(times[step], expected):
                count, lost = count + 1, lost + times[step] - expected
        return count, lost
