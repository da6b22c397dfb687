"""The plot of `--sweep`, drawn from the JSON report alone."""

import math
from pathlib import Path
from typing import Any

from tilewave.bench import output
from tilewave.bench.attention.report import sweep_panels, total_tflops
from tilewave.bench.contenders import TILEWAVE
from tilewave.bench.output import Json

_MASKS = 2
_DPI = 90  # The whole sweep then fits in 150 kB.


def plot_sweep(report: Json, path: Path) -> None:
    """TFLOP/s of forward plus backward by length, in a panel for each head dim and mask."""
    panels = sweep_panels(report["sweep"])
    names = [TILEWAVE.name, *report["sweep"]["peers"]]
    columns = len(panels) // _MASKS
    heading = f"{report['environment']['gpu']}, {report['dtype']}"
    with output.drawing(path, heading, (3 + 3 * columns, 6.5), _DPI) as figure:
        grid = figure.subplots(_MASKS, columns, sharex=True, sharey=True, squeeze=False)
        for axes, (title, rows) in zip(grid.T.flat, panels.items(), strict=True):
            axes.set_title(title, fontsize="medium")
            _draw_panel(axes, rows, names)
        grid[0, 0].set_ylim(bottom=0)
        grid[0, 0].legend(loc="upper left")
        figure.supxlabel("Sequence length", fontsize="medium")
        figure.supylabel("TFLOP/s, forward plus backward", fontsize="medium")


def _draw_panel(axes: Any, rows: list[Json], names: list[str]) -> None:
    lengths = [row["q_len"] for row in rows]
    for name in names:
        results = (row["results"][name] for row in rows)
        rates = [total_tflops(r) if r["status"] == "ok" else math.nan for r in results]
        style = {"linewidth": 1.8, "zorder": 3} if name == TILEWAVE.name else {"linewidth": 1}
        axes.plot(lengths, rates, marker=".", markersize=4, label=name, **style)
    axes.set_xscale("log", base=2)
    ticks = [length for length in lengths if length.bit_count() == 1]
    axes.set_xticks(ticks, [f"{tick // 1024}k" if tick >= 1024 else str(tick) for tick in ticks])
    axes.grid(alpha=0.3)
