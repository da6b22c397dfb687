"""The files that the benchmarks write. `--json` and `--plot` are None if they were not given."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from tilewave._commands.terminal import CommandError, import_optional, plain_console
from tilewave.bench import gpu

FORMAT_VERSION = 1

Json = dict[str, Any]

STDOUT = Path("-")


def report_header(benchmark: str, *, on_gpu: bool = True) -> Json:
    """The keys that every report starts with."""
    environment = gpu.describe(on_gpu)
    return {"format_version": FORMAT_VERSION, "benchmark": benchmark, "environment": environment}


def can_rewrite(destination: Path | None) -> bool:
    """Whether a report written there replaces the one before. On a pipe it would follow it."""
    if destination is None or destination == STDOUT:
        return False
    return destination.is_file() or not destination.exists()


def console_beside(destination: Path | None) -> Console:
    """Where the tables go."""
    return plain_console(stderr=destination == STDOUT)


def is_json_file(destination: Path | None, other: Path | None) -> bool:
    """Whether `--json` would write to the file `other`."""
    return destination != STDOUT and _is_same_file(destination, other)


def _is_same_file(first: Path | None, second: Path | None) -> bool:
    if first is None or second is None:
        return False
    try:
        return first.samefile(second)
    except OSError:  # One is yet to be written.
        return os.path.realpath(first) == os.path.realpath(second)


def check_files(arguments: argparse.Namespace) -> None:
    """Find out before the run that each can be written, and that the plot replaces no report."""
    report, plot, against = arguments.json, arguments.plot, arguments.against
    for flag, path, clashes in (
        ("--json", report, is_json_file(report, plot)),
        ("--against", against, _is_same_file(against, plot)),
    ):
        if clashes:
            raise CommandError(f"{flag} {str(path)!r} and --plot {str(plot)!r} are the same file")
    for path in (report, plot):
        if path not in (None, STDOUT):
            with _writing(path):  # This leaves an earlier report as it is.
                existed = path.exists()
                path.open("a").close()
                if not existed:
                    path.resolve().unlink()
    if plot is not None:
        import_optional("matplotlib.figure", "--plot")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {str(path)!r}: {error.strerror}") from error


def write_json(report: Json, destination: Path | None) -> None:
    """Write the report, if the flag was given."""
    document = json.dumps(report, indent=2) + "\n"
    if destination == STDOUT:
        sys.stdout.write(document)
    elif destination is not None:
        with _writing(destination):
            destination.write_text(document, encoding="utf-8")


def publish(
    report: Json,
    arguments: argparse.Namespace,
    print_report: Callable[[Json, Console], None],
    plot: Callable[[Json, Path], None] | None = None,
) -> None:
    """Print the tables, then write the JSON, even if a closed pipe ends the printing, and plot."""
    try:
        print_report(report, console_beside(arguments.json))
    finally:
        write_json(report, arguments.json)
    if plot and arguments.plot:
        plot(report, arguments.plot)


@contextmanager
def drawing(path: Path, title: str, inches: tuple[float, float], dpi: int) -> Iterator[Any]:
    """A figure of matplotlib, which is then saved. A bare Figure needs no display."""
    module = import_optional("matplotlib.figure", "--plot")
    figure = module.Figure(figsize=inches, layout="constrained")
    figure.suptitle(title, parse_math=False)
    yield figure
    with _writing(path):
        figure.savefig(path, dpi=dpi)
