"""The files that the benchmarks write. `--json` and `--plot` are None if they were not given."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from tilewave._commands.terminal import CommandError, plain_console

FORMAT_VERSION = 1

Json = dict[str, Any]

_STDOUT = Path("-")


def report_header(benchmark: str, environment: Json) -> Json:
    """The keys that every report starts with."""
    return {"format_version": FORMAT_VERSION, "benchmark": benchmark, "environment": environment}


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    """Add it to `parser`."""
    parser.add_argument(
        "--json",
        nargs="?",
        type=Path,
        const=_STDOUT,
        metavar="FILE",
        help="also write JSON to FILE; without FILE, to stdout, and the tables go to stderr",
    )


def can_rewrite(destination: Path | None) -> bool:
    """Whether a report written there replaces the one before. On a pipe it would follow it."""
    if destination is None or destination == _STDOUT:
        return False
    return destination.is_file() or not destination.exists()


def console_beside(destination: Path | None) -> Console:
    """Where the tables go."""
    return plain_console(stderr=destination == _STDOUT)


def is_json_file(destination: Path | None, other: Path | None) -> bool:
    """Whether `--json` would write to the file `other`."""
    return destination != _STDOUT and _is_same_file(destination, other)


def _is_same_file(first: Path | None, second: Path | None) -> bool:
    if first is None or second is None:
        return False
    try:
        return first.samefile(second)
    except OSError:  # One is yet to be written.
        return os.path.realpath(first) == os.path.realpath(second)


def check_files(report: Path | None, plot: Path | None, against: Path | None = None) -> None:
    """Find out before the run that each can be written, and that the plot replaces no report."""
    for flag, path, clashes in (
        ("--json", report, is_json_file(report, plot)),
        ("--against", against, _is_same_file(against, plot)),
    ):
        if clashes:
            raise CommandError(f"{flag} {str(path)!r} and --plot {str(plot)!r} are the same file")
    check_writable(report)
    if plot is not None:
        check_writable(plot)
        _figure_class()


def check_writable(destination: Path | None) -> None:
    """Find out before the run, without touching an earlier report."""
    if destination is None or destination == _STDOUT:
        return
    try:
        existed = destination.exists()
        destination.open("a").close()
        if not existed:
            destination.resolve().unlink()
    except OSError as error:
        raise CommandError(f"cannot write {str(destination)!r}: {error.strerror}") from error


def write_json(report: object, destination: Path | None) -> None:
    """Write the report, if the flag was given."""
    if destination is None:
        return
    document = json.dumps(report, indent=2) + "\n"
    if destination == _STDOUT:
        sys.stdout.write(document)
        return
    try:
        destination.write_text(document, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {str(destination)!r}: {error.strerror}") from error


@contextmanager
def saving_json(report: object, destination: Path | None) -> Iterator[None]:
    """Write the report after the block that prints it, even if a closed pipe ends the printing."""
    try:
        yield
    finally:
        write_json(report, destination)


def add_plot_flag(
    parser: argparse.ArgumentParser, subject: str, formats: Sequence[str] = ("png", "svg")
) -> None:
    """Add it to `parser`. The file's extension must be one of `formats`."""
    suffixes = [f".{name}" for name in formats]

    def parse(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"must end in {' or '.join(suffixes)}, got {text!r}")
        return Path(text)

    parser.add_argument(
        "--plot", type=parse, metavar="FILE", help=f"draw {subject}: {' or '.join(formats)}"
    )


def _figure_class() -> Any:
    """matplotlib is optional. A bare Figure needs no display."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise CommandError("--plot needs matplotlib: pip install matplotlib") from error
    return Figure


def new_figure(width: float, height: float) -> Any:
    """An empty figure of matplotlib, of this size in inches."""
    return _figure_class()(figsize=(width, height), layout="constrained")


def save_figure(figure: Any, path: Path, dpi: int) -> None:
    """Write a figure of matplotlib, in the format of the path's extension."""
    try:
        figure.savefig(path, dpi=dpi)
    except OSError as error:
        raise CommandError(f"cannot write {str(path)!r}: {error.strerror}") from error
