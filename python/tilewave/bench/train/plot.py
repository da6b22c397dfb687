"""The plot of `tilewave bench train`, drawn from the JSON report alone."""

from pathlib import Path
from typing import Any

from tilewave.bench import output
from tilewave.bench.output import Json
from tilewave.bench.train import names

_COLUMNS = 3
_DPI = 90
_ON_THE_CPU = "CPU, without tilewave's kernels"


def plot_jobs(report: Json, path: Path) -> None:
    """Tokens per second by contender, in a panel for each job."""
    jobs = report["jobs"]
    columns = min(_COLUMNS, len(jobs))
    rows = -(-len(jobs) // columns)
    title = f"Training steps: {report['environment']['gpu'] or _ON_THE_CPU}"
    with output.drawing(path, title, (1 + 3.6 * columns, 1 + 1.8 * rows), _DPI) as figure:
        for index, row in enumerate(jobs):
            _draw_panel(figure.add_subplot(rows, columns, index + 1), row)
        figure.supxlabel("Thousands of tokens per second", fontsize="medium")


def _draw_panel(axes: Any, row: Json) -> None:
    title = row["name"]
    if (fused := row["fused"]) and (stack := fused["best_stack"]):
        title += f": fused is {fused['speed_up'][stack]:.2f}x {stack}"
    elif (speed_up := row["speed_up"].get(row["best_peer"])) is not None:
        title += f": {names.ENABLED} is {speed_up:.2f}x {row['best_peer']}"
    axes.set_title(title, fontsize="medium")
    if not (results := row["results"]):
        axes.text(0.5, 0.5, row["status"], ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    rates = [figures.get("tokens_per_second", 0) / 1e3 for figures in results.values()]
    colours = ["C0" if name in names.OURS else "0.7" for name in results]
    labels = [
        _label(rate) if figures["status"] == "ok" else figures["status"]
        for rate, figures in zip(rates, results.values(), strict=True)
    ]
    bars = axes.barh(list(results), rates, color=colours)
    axes.bar_label(bars, labels, padding=3, fontsize="small")
    axes.set_xlim(0, 1.2 * max(rates) or 1)
    axes.invert_yaxis()


def _label(rate: float) -> str:
    """Three significant digits, or all the whole ones, and no exponent."""
    exponent = int(f"{rate:.2e}".partition("e")[2])
    return f"{rate:,.{max(0, 2 - exponent)}f}"
