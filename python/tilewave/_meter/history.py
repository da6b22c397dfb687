"""The rates of every step, for the plot, in memory that does not grow."""

import copy
from typing import NamedTuple

from tilewave._meter.rates import Rates

_MOST_POINTS = 1024


class Point(NamedTuple):
    """Consecutive steps. A rate is their mean over time, or None if one of them has none."""

    first_step: int
    last_step: int
    seconds: float
    useful_tflops: float | None
    executed_tflops: float | None
    mfu: float | None
    hfu: float | None

    def joined(self, later: "Point") -> "Point":
        seconds = self.seconds + later.seconds
        means = (
            None if a is None or b is None else (a * self.seconds + b * later.seconds) / seconds
            for a, b in zip(self[3:], later[3:], strict=True)
        )
        return Point(self.first_step, later.last_step, seconds, *means)


class History:
    """When it is full, neighbours are joined, and later points cover twice as many steps."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.steps_per_point = 1
        self._steps = 0

    def copy(self) -> "History":
        twin = copy.copy(self)
        twin.points = self.points.copy()
        return twin

    def add(self, step: int, seconds: float, rates: Rates) -> None:
        point = Point(
            step,
            step,
            seconds,
            rates["useful_tflops"],
            rates["executed_tflops"],
            rates["mfu"],
            rates["hfu"],
        )
        if self._steps % self.steps_per_point:
            self.points[-1] = self.points[-1].joined(point)
        else:
            if len(self.points) == _MOST_POINTS:
                self.points = list(map(Point.joined, self.points[::2], self.points[1::2]))
                self.steps_per_point *= 2
            self.points.append(point)
        self._steps += 1
