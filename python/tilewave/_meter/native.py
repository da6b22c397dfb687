"""The library's classes, and the rows that it sums calls into."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol, get_args

import torch

import tilewave._library  # noqa: F401

Count = Literal["useful", "conventional", "executed"]
COUNTS: tuple[Count, ...] = get_args(Count)

Recorder: Any = torch.classes.tilewave.Recorder
_Tally: Any = torch.classes.tilewave.Tally


class Tally(Protocol):
    """Sums of work. Reading them waits for any sizes that are still on their way from a GPU."""

    def add(self, other: "Tally") -> None: ...
    def poll(self) -> bool: ...
    def rows(self) -> list[tuple[Any, ...]]: ...
    def brief_rows(self) -> list[tuple[Any, ...]]: ...
    def brief_rows_added_to(self, total: "Tally") -> list[tuple[Any, ...]]: ...
    def replay(self) -> None: ...


class Row(NamedTuple):
    """The calls that agree in everything before `calls`. Brief rows have no operator or module."""

    op: str
    dtype: str
    device: str
    basis: Literal["exact", "unread mask", "unread lengths", "no formula"]
    phase: str
    in_compiled_backward: bool
    module: int
    calls: int
    useful: int
    conventional: int
    executed: int


@contextmanager
def ignoring() -> Iterator[None]:
    """No meter records what this thread runs meanwhile."""
    Recorder.mark_ignoring(True)
    try:
        yield
    finally:
        Recorder.mark_ignoring(False)


def new_tally(*parts: Tally) -> Tally:
    """The sum of `parts`. Making it does not wait, and reading it leaves them as they are."""
    tally: Tally = _Tally()
    for part in parts:
        tally.add(part)
    return tally


def as_rows(fields: Iterable[tuple[Any, ...]]) -> list[Row]:
    return [Row._make((*row[:-3], *map(int, row[-3:]))) for row in fields]


def total(rows: Iterable[Row], count: Count) -> int:
    return sum(getattr(row, count) for row in rows)
