"""What the benchmarks' tables share."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from tilewave._commands.terminal import Row, figures_table
from tilewave.bench.output import Json


def print_environment(console: Console, title: str, environment: Json) -> None:
    """A report's heading, and the software versions."""
    console.print(title, style="bold")
    versions = (f"{name} {version}" for name, version in environment.items() if name != "gpu")
    console.print(", ".join(versions), soft_wrap=True)


def print_table(console: Console, title: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
    """A title, and a table whose first column has the labels."""
    console.print(f"\n{title}", style="bold")
    console.print(figures_table(*columns, rows=rows))


def bold(*cells: str) -> Row:
    """A row that stands out."""
    return [Text(text, style="bold") for text in cells]


def cell(value: float | None, form: str) -> str:
    """A figure in a format, or a dash where there is none."""
    return "-" if value is None else form.format(value)


def contender_rows(
    results: Json, cells: Callable[[str, Json], Iterable[str]], indent: str = ""
) -> Iterator[Row]:
    """A row for each contender, with `cells(name, result)`, or its status if it has no figures."""
    for name, result in results.items():
        is_ok = result["status"] == "ok"
        yield [indent + name, *(cells(name, result) if is_ok else [result["status"]])]
