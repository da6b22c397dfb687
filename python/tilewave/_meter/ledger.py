"""What a meter has measured. It takes each stretch of work once the GPU is done with it."""

import copy
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewave._meter.capture import relaxed_capture_mode
from tilewave._meter.clock import Instant
from tilewave._meter.history import History
from tilewave._meter.native import COUNTS, Row, Tally, as_rows, new_tally, total
from tilewave._meter.rates import Rating, rated_devices
from tilewave._meter.watchers import watchers

# A training step evicts this code from the CPU's caches, which makes one stretch take several times
# as long as one of a batch.
_BATCH = 16


@dataclass
class Account:
    """The sum of some stretches."""

    tally: Tally = field(default_factory=new_tally)
    seconds: float = 0.0
    steps: int = 0

    def rows(self) -> list[Row]:
        return as_rows(self.tally.rows())

    def copy(self) -> "Account":
        return Account(new_tally(self.tally), self.seconds, self.steps)


class Stretch(NamedTuple):
    """The work between two instants: a step, with its number from 1, or something else."""

    tally: Tally
    start: Instant
    end: Instant
    step: int | None
    is_warm_up: bool

    def is_finished(self) -> bool:
        return self.end.has_passed() and self.start.has_passed() and self.tally.settle()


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
        self.unknown_replays = 0
        self._waiting: deque[Stretch] = deque()

    def copy(self) -> "Ledger":
        """One that a single thread owns, and so can wait on without holding a lock."""
        twin = copy.copy(self)
        twin.steady, twin.warm_up = self.steady.copy(), self.warm_up.copy()
        twin.outside, twin.history = self.outside.copy(), self.history.copy()
        twin._waiting = deque(one._replace(tally=new_tally(one.tally)) for one in self._waiting)
        return twin

    def add(self, stretch: Stretch) -> None:
        self._waiting.append(stretch)
        if len(self._waiting) % _BATCH == 0 and not watchers.may_be_capturing():
            self._catch_up()

    def last_step(self) -> dict[str, Any] | None:
        """The figures of the newest step that the GPU has finished."""
        ledger = self.copy() if watchers.may_be_capturing() else self
        ledger._catch_up()
        return None if ledger._last_step is None else dict(ledger._last_step)

    def wait(self) -> None:
        """Take every stretch. It needs `relaxed_capture_mode`."""
        while self._waiting:
            self._take(self._waiting.popleft())

    def all_work(self) -> Tally:
        """A new tally of every stretch, taken or not."""
        accounts = (self.steady, self.warm_up, self.outside)
        return new_tally(*(one.tally for one in accounts), *(one.tally for one in self._waiting))

    def _catch_up(self) -> None:
        """Take the stretches that the GPU has finished."""
        with relaxed_capture_mode():
            while self._waiting and self._waiting[0].is_finished():
                self._take(self._waiting.popleft())

    def _take(self, stretch: Stretch) -> None:
        rows = as_rows(stretch.tally.brief_rows())
        self.gpus = stretch.end.gpus
        devices = rated_devices(rows, self.gpus)
        seconds = stretch.end.seconds_since(stretch.start, devices)
        account = self.warm_up if stretch.is_warm_up else self.steady
        if stretch.step is None:
            account = self.outside
        account.tally.add(stretch.tally)
        account.seconds += seconds
        if stretch.step is None:
            return

        account.steps += 1
        rates = self.rating.rates(rows, devices, seconds, steps=1)
        self._last_step = {
            "step": stretch.step,
            "warm_up": stretch.is_warm_up,
            "seconds": seconds,
            **{count: total(rows, count) for count in COUNTS},
            **rates,
        }
        if not stretch.is_warm_up:
            self.history.add(stretch.step, seconds, rates)
