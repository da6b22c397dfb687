"""The plot of MFU by step."""

import math
import os
from collections.abc import Mapping

from tilewave._meter.bounds import Bound
from tilewave._meter.history import History

_CAVEATS = {
    None: "",
    "lower": ": a lower bound",
    "upper": ": an upper bound",
    "either": ": a rough figure",
}


def plot_history(
    history: History, bounds: Mapping[str, Bound], title: str, path: str | os.PathLike[str]
) -> None:
    """Without a known peak it shows TFLOP/s."""
    try:  # Optional. A bare Figure needs no display, and leaves the state of pyplot alone.
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter
    except ImportError as error:
        raise ImportError("FlopMeter.plot needs matplotlib: pip install matplotlib") from error

    points = history.points
    has_peak = any(point.mfu is not None for point in points)
    lines = {"mfu": "MFU (useful work)", "hfu": "HFU (executed work)"}
    if not has_peak:
        lines = {"useful_tflops": "useful work", "executed_tflops": "executed work"}

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot()
    steps = [(point.first_step + point.last_step) / 2 for point in points]
    highest = 0.0
    for (field, label), style in zip(lines.items(), ("-", "--"), strict=True):
        caveat = _CAVEATS[bounds.get(field)]
        values = [getattr(point, field) for point in points]
        highest = max([highest, *filter(None, values)])
        values = [math.nan if value is None else value for value in values]
        axes.plot(
            steps, values, style, marker="." if len(points) <= 100 else "", label=label + caveat
        )
    if has_peak:
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        if highest > 1:
            axes.axhline(1, color="red", label="the peak: more is impossible")
    axes.set_ylim(0, 1.15 * highest or 1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    each = history.steps_per_point
    axes.set_xlabel("step" if each == 1 else f"step (each point is the mean of {each:,})")
    axes.set_ylabel("share of the dense peak" if has_peak else "TFLOP/s (no peak is known)")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)
