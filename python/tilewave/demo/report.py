"""The demo's results, as tables."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from tilewave._commands.terminal import figures_table
from tilewave.demo.training import Step, mean_step_seconds

_DIRECTIONS = ("forward", "backward")
_LAST_STEPS = 20  # One step's loss says more of its batch than of the model.


def loss_table(pytorch: Sequence[Step], ours: Sequence[Step]) -> Table:
    """Both curves' ends, the step at which they are furthest apart, and their last means."""
    gaps = [abs(a.loss - b.loss) for a, b in zip(pytorch, ours, strict=True)]
    widest = gaps.index(max(gaps))
    table = figures_table("Loss", "PyTorch", "tilewave", "difference")
    for label, index in (("first step", 0), ("last step", -1), ("furthest apart", widest)):
        table.add_row(
            label, f"{pytorch[index].loss:.4f}", f"{ours[index].loss:.4f}", f"{gaps[index]:.4f}"
        )
    theirs, mine = (
        statistics.fmean(step.loss for step in steps[-_LAST_STEPS:]) for steps in (pytorch, ours)
    )
    cells = (f"{loss:.4f}" for loss in (theirs, mine, abs(theirs - mine)))
    table.add_row(f"mean of the last {_LAST_STEPS}", *cells)
    return table


def time_table(pytorch: Sequence[Step], ours: Sequence[Step], *, kernels_ran: bool) -> Table:
    """Step times. Without the kernels a speed-up would be noise, so none is shown."""
    table = figures_table("Step time", "PyTorch", "tilewave", *["speed-up"] * kernels_ran)
    labels = ("at a new length", "at a repeated length")
    for label, theirs, mine in zip(
        labels, mean_step_seconds(pytorch), mean_step_seconds(ours), strict=True
    ):
        cells = [f"{theirs * 1e3:.1f} ms", f"{mine * 1e3:.1f} ms"]
        if kernels_ran:
            cells.append(f"{theirs / mine:.2f}x")
        table.add_row(label, *cells)
    return table


def layers_table(stats: Mapping[str, Any]) -> Table:
    """What became of the calls outside attention."""
    table = figures_table("Other calls", "served", "handed back")
    for group in ("layers", "optimizer"):
        table.add_row(group, str(stats[group]["served"]), str(stats[group]["handed_back"]))
    return table


def calls_table(model_calls: Mapping[str, int], stats: Mapping[str, Any]) -> Table:
    """The model's own count of attention calls beside `tilewave.stats()`."""
    table = figures_table("Attention calls", *_DIRECTIONS)
    for label, counts in (
        ("made by the model", model_calls),
        ("served by tilewave", stats["served"]),
        ("handed back to PyTorch", stats["handed_back"]),
    ):
        table.add_row(label, *(str(counts[direction]) for direction in _DIRECTIONS))
    return table
