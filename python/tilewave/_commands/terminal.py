"""What the commands share: their errors and flags, and how they write to the terminal."""

import argparse
import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from tilewave._meter.peaks import Peaks

Row = Sequence[RenderableType]


class CommandError(Exception):
    """A problem that the user can fix. It is shown as one line, without a traceback."""


def whole_number(least: int, most: int) -> Callable[[str], int]:
    """The `type` of a flag that takes a number in this range."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} to {most}, got {text!r}"
            )
        return int(text)

    return parse


def import_optional(module: str, needed_by: str) -> ModuleType:
    """A module from one of the extras, imported when it is needed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise CommandError(
            f"{needed_by} needs {package}, which did not import ({error}): pip install {package}"
        ) from error


def check_meter_settings() -> None:
    """Refuse a bad TILEWAVE_PEAK_TFLOPS before the work that a meter would follow."""
    try:
        Peaks(None)
    except ValueError as error:
        raise CommandError(str(error)) from None


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go on without stderr. rich would exit, and discard the results that go to stdout."""
        if not self.stderr:
            super().on_broken_pipe()
        self.quiet = True
        with Path(os.devnull).open("wb") as nowhere:  # Or the flush at exit fails too.
            os.dup2(nowhere.fileno(), self.file.fileno())


def plain_console(*, stderr: bool = False) -> Console:
    """A console that prints strings as they are, so that a file's name is never read as markup."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def figures_table(label: str, *columns: str, rows: Iterable[Row] = ()) -> Table:
    """A table with a column of labels, then columns of figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(label, overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


@contextmanager
def progress_bar(total: int | None, *, visible: bool = True) -> Iterator[Callable[[str], None]]:
    """A bar on stderr. Gives a function that names the next of `total` stages.

    The bar is drawn only then, since a drawing thread would disturb the timings.
    """
    console = plain_console(stderr=True)
    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not (visible and console.is_terminal),
    ) as progress:
        task = progress.add_task("", total=total)

        def begin(stage: str) -> None:
            progress.update(task, description=stage, refresh=True)
            progress.advance(task)

        yield begin
