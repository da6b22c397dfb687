"""A summary as tables for the terminal."""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from tilewave._commands.terminal import figures_table
from tilewave._meter.bounds import SHARES, in_words, marked
from tilewave._meter.native import COUNTS
from tilewave._meter.summary import OUTSIDE_THE_MODEL, Json
from tilewave._meter.units import duration, plural, printable, scaled

_WIDTH = 100
_MOST_MODULES = 12
_SHARE_NAMES = {"useful": "MFU", "conventional": "conventional MFU", "executed": "HFU"}

Split = Mapping[str, Mapping[str, int]]


def render(summary: Json) -> str:
    section = summary["per_step"] or summary["region"]
    text = io.StringIO()
    console = Console(
        file=text,
        width=_WIDTH,
        color_system=None,
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
    )
    steps = summary["steps"]
    covers = f"per step, the mean of {plural(steps, 'step')}" if steps else "of one region"
    console.print(f"FLOPs {covers}{place(summary)}")
    console.print(f"{'Step time' if steps else 'Time'}: {duration(section['seconds'])}")
    if stalls := summary["stalls"]["steps"]:
        lost = duration(summary["stalls"]["seconds"])
        console.print(f"Left out of it: {plural(stalls, 'stall')}, which lost {lost}")
    console.print("", _counts_table(summary, section))
    if section["by_op"]:
        console.print(
            "", _splits_table(section, "per step" if steps else "in all", summary["bounds"])
        )
    console.print()
    for note in summary["notes"]:
        console.print(_item("-", note))
    if profile := summary["profile"]:
        console.print("", _profile_table(profile), "")
        console.print(
            "The largest losses in a step:" if profile["losses"] else "No loss stands out."
        )
        for rank, loss in enumerate(profile["losses"], 1):
            about = f"{duration(loss['seconds'])}: {loss['cause']} {loss['remedy']}"
            console.print(_item(f"{rank}.", about))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def place(summary: Json) -> str:
    """The end of a heading: the devices and the rank."""
    devices = Counter(summary["devices"].values())
    where = ", ".join(
        name if count == 1 else f"{count} x {name}" for name, count in devices.items()
    )
    rank = "" if summary["rank"] is None else f" (rank {summary['rank']} alone)"
    return f"{f', on {where}' if where else ''}{rank}"


def _item(bullet: str, text: str) -> Table:
    item = Table.grid(padding=(0, 1))
    item.add_column()
    item.add_column(overflow="fold")
    item.add_row(bullet, printable(text))
    return item


def _counts_table(summary: Json, section: Json) -> Table:
    def rate(figures: Json, count: str) -> str:
        tflops, bound = figures[f"{count}_tflops"], figures["bounds"].get(f"{count}_tflops")
        return "-" if tflops is None else marked(scaled(tflops * 1e12, "FLOP/s"), bound)

    def share(figures: Json, key: str) -> str | None:
        value = figures[key]
        return None if value is None else marked(f"{value:.1%}", figures["bounds"].get(key))

    run = summary["whole_run"]
    per_step, whole_run = (["per step"], ["whole run"]) if run else ([], [])
    table = figures_table("Count", *per_step, "rate", "of the peak", *whole_run, "whole block")
    for count, key in SHARES.items():
        verdict = " IMPOSSIBLE" if (summary[key] or 0) > 1 and count != "conventional" else ""
        steady = share(summary, key)
        table.add_row(
            count,
            *[
                marked(scaled(section[count], "FLOP"), summary["bounds"].get(count))
                for _ in per_step
            ],
            rate(summary, count),
            "-" if steady is None else f"{_SHARE_NAMES[count]} {steady}{verdict}",
            *[share(run, key) or rate(run, count) for _ in whole_run],
            marked(scaled(summary["total"][count], "FLOP"), summary["total_bounds"].get(count)),
        )
    return table


def _profile_table(profile: Json) -> Table:
    heading = f"Where a step goes, by a profile of {plural(profile['steps'], 'step')}"
    table = figures_table(heading, "time", "of the step", "rate")
    for part, seconds in profile["parts"].items():
        tflops = profile["tflops"].get(part)
        rate = "" if tflops is None else marked(scaled(tflops * 1e12, "FLOP/s"), profile["bound"])
        table.add_row(part, duration(seconds), f"{seconds / profile['seconds']:.1%}", rate)
    table.add_row("the step, with its share of stalls", duration(profile["seconds"]), "", "")
    return table


def _splits_table(section: Json, covers: str, bounds: Json) -> Table:
    headings = (
        f"{count} {covers}{f', {in_words(bounds[count])}' if count in bounds else ''}"
        for count in ("useful", "executed")
    )
    table = figures_table("Split", *headings, "of executed")
    splits = {name: section[f"by_{name}"] for name in ("phase", "op", "dtype")}
    if len(section["by_device"]) > 1:
        splits["device"] = section["by_device"]
    if section["by_module"]:
        splits["module"] = _largest(_own_work(section["by_module"]))
    for name, split in splits.items():
        table.add_row(f"by {name}")
        for label, sums in split.items():
            table.add_row(
                Padding.indent(printable(label), 2),
                scaled(sums["useful"], "FLOP"),
                scaled(sums["executed"], "FLOP"),
                f"{sums['executed'] / max(section['executed'], 1):.1%}",
            )
    return table


def _own_work(modules: Split) -> Split:
    """Each module without its children, and numbered siblings, such as layers, as one."""

    def label(name: str) -> str:
        special = {"": "(the model itself)", OUTSIDE_THE_MODEL: "(outside the model)"}
        return special.get(name) or re.sub(r"(?<![^.])\d+(?=\.)", "*", name)

    own: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, sums in modules.items():
        own[label(name)].update(sums)
        if name not in ("", OUTSIDE_THE_MODEL):
            own[label(name.rpartition(".")[0])].subtract(sums)
    return own


def _largest(modules: Split) -> Split:
    rows = sorted(modules.items(), key=lambda item: (-item[1]["executed"], item[0]))
    # A container is left with nothing, or with what rounding its children's means took.
    rows = [row for row in rows if row[1]["executed"] > rows[0][1]["executed"] // 10**6]
    if len(rows) <= _MOST_MODULES:
        return dict(rows)
    shown, rest = rows[: _MOST_MODULES - 1], rows[_MOST_MODULES - 1 :]
    others: dict[str, int] = {count: sum(sums[count] for _, sums in rest) for count in COUNTS}
    return {**dict(shown), f"({len(rest)} more)": others}
