"""Finds the steps that took far longer than their neighbours, in memory that does not grow."""

import copy
from collections.abc import Sequence
from statistics import median_low

_WINDOW, _FEWEST = 64, 3  # The steps that one is compared with.
# A stalled step is late by more than both of these: a share of its usual time, and seconds.
_LATE_SHARE, _LATE_SECONDS = 0.5, 0.01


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
            self._count, self._seconds = self._with(self._recent[: _WINDOW // 2])
            del self._recent[: _WINDOW // 2]

    def found(self) -> tuple[int, float]:
        """How many steps stalled, and the seconds by which they were late."""
        return self._with(self._recent) if len(self._recent) >= _FEWEST else (0, 0.0)

    def _with(self, steps: Sequence[tuple[float, int]]) -> tuple[int, float]:
        typical_seconds = median_low(seconds for seconds, _ in self._recent)
        typical_flops = median_low(flops for _, flops in self._recent)
        count, lost = self._count, self._seconds
        for seconds, flops in steps:
            # A longer batch may take longer. A shorter one need not be faster.
            usual = typical_seconds * max(flops / max(typical_flops, 1), 1)
            if seconds - usual > max(_LATE_SHARE * usual, _LATE_SECONDS):
                count, lost = count + 1, lost + seconds - usual
        return count, lost
