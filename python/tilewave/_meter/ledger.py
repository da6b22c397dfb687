"""What a meter has measured. It takes each interval of work once the GPU is done with it."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewave._meter.bounds import Bound, bounds_of_counts, with_rates
from tilewave._meter.capture import relaxed_capture_mode
from tilewave._meter.clock import Instant
from tilewave._meter.history import History
from tilewave._meter.native import COUNTS, Row, Tally, as_rows, new_tally, total
from tilewave._meter.rates import Rating, rated_devices
from tilewave._meter.stalls import Stalls
from tilewave._meter.watchers import watchers

# A training step evicts this code from the CPU's caches, which makes one interval take several
# times as long as one of a batch.
_BATCH = 16


@dataclass
class Account:
    """The sum of some intervals."""

    tally: Tally = field(default_factory=new_tally)
    seconds: float = 0.0
    steps: int = 0

    def rows(self) -> list[Row]:
        return as_rows(self.tally.rows())

    def copy(self) -> "Account":
        return Account(new_tally(self.tally), self.seconds, self.steps)


class Interval(NamedTuple):
    """The work between two instants: a step, with its number from 1, or something else."""

    tally: Tally
    start: Instant
    end: Instant
    step: int | None
    is_warm_up: bool

    def is_finished(self) -> bool:
        return self.end.has_passed() and self.start.has_passed() and self.tally.poll()


class Ledger:
    def __init__(self, rating: Rating) -> None:
        self.rating = rating
        self.steady = Account()
        self.warm_up = Account()
        self.outside = Account()
        self.history = History()
        self._last_step: dict[str, Any] | None = None
        self.gpus: list[str] = []
        self.ran_compiled_code = False
        self.stalls = Stalls()
        self.displaced: frozenset[str] = frozenset()  # Operators whose calls the meter cannot see.
        self._waiting: deque[Interval] = deque()

    def copy(self) -> "Ledger":
        """One that a single thread owns, and so can wait on without holding a lock."""
        twin = copy.copy(self)
        twin.steady, twin.warm_up = self.steady.copy(), self.warm_up.copy()
        twin.outside, twin.history = self.outside.copy(), self.history.copy()
        twin.stalls = self.stalls.copy()
        twin._waiting = deque(one._replace(tally=new_tally(one.tally)) for one in self._waiting)
        return twin

    def add(self, interval: Interval) -> None:
        self._waiting.append(interval)
        if len(self._waiting) % _BATCH == 0 and not watchers.may_be_capturing():
            self._catch_up()

    def last_step(self) -> dict[str, Any] | None:
        """The figures of the newest step that the GPU has finished."""
        ledger = self.copy() if watchers.may_be_capturing() else self
        ledger._catch_up()
        return (
            None
            if ledger._last_step is None
            else ledger._last_step | {"bounds": dict(ledger._last_step["bounds"])}
        )

    def wait(self) -> None:
        """Take every interval. It needs `relaxed_capture_mode`."""
        while self._waiting:
            self._take(self._waiting.popleft())

    def all_work(self) -> Tally:
        """A new tally of every interval, taken or not."""
        accounts = (self.steady, self.warm_up, self.outside)
        return new_tally(*(one.tally for one in accounts), *(one.tally for one in self._waiting))

    def bounds(self, rows: Sequence[Row], steps: int) -> dict[str, Bound]:
        """Of the figures of these rows."""
        counts = bounds_of_counts(rows, misses_calls=bool(self.displaced))
        return with_rates(counts, has_model_flops=steps > 0 and self.rating.model_flops is not None)

    def _catch_up(self) -> None:
        """Take the intervals that the GPU has finished."""
        with relaxed_capture_mode():
            while self._waiting and self._waiting[0].is_finished():
                self._take(self._waiting.popleft())

    def _take(self, interval: Interval) -> None:
        account = self.warm_up if interval.is_warm_up else self.steady
        if interval.step is None:
            account = self.outside
        rows = as_rows(interval.tally.brief_rows_added_to(account.tally))
        self.gpus = interval.end.gpus
        devices = rated_devices(rows, self.gpus)
        seconds = interval.end.seconds_since(interval.start, devices)
        account.seconds += seconds
        if interval.step is None:
            return

        account.steps += 1
        rates = self.rating.rates(rows, devices, seconds, steps=1)
        self._last_step = {
            "step": interval.step,
            "warm_up": interval.is_warm_up,
            "seconds": seconds,
            **{count: total(rows, count) for count in COUNTS},
            **rates,
            "bounds": self.bounds(rows, steps=1),
        }
        if not interval.is_warm_up:
            self.history.add(interval.step, seconds, rates)
            self.stalls.add(seconds, total(rows, "executed"))
