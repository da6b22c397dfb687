"""The JSON report, as tables for the terminal."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from tilewave._commands.terminal import figures_table
from tilewave.bench.contenders import PYTORCH_DEFAULT, TILEWAVE
from tilewave.bench.output import Json


def cell(value: float | None, form: str) -> str:
    """A figure in a format, or a dash where there is none."""
    return "-" if value is None else form.format(value)


def print_heading(report: Json, console: Console) -> None:
    """The machine and the versions."""
    versions = dict(report["environment"])
    gpu = versions.pop("gpu")
    console.print(gpu or "The CPU", style="bold")
    console.print(", ".join(f"{name} {text}" for name, text in versions.items()), soft_wrap=True)
    if gpu is None:
        console.print(
            "tilewave's kernels do not run here, so there are no speed-ups. FA2 stands for "
            "PyTorch's flash kernel for the CPU.",
            soft_wrap=True,
        )
    console.print("Attention and copies are of one more step, under the profiler.", soft_wrap=True)


def print_job(row: Json, console: Console) -> None:
    """Its table, and a note for each figure that is missing or in doubt."""
    heading = f"\n{row['name']} ({row['seconds']:.0f} s): {row['description']}"
    console.print(heading, style="bold", soft_wrap=True)
    if row["results"]:
        console.print(_job_table(row))
    for note in _notes(row):
        console.print(note, soft_wrap=True)


def print_summary(report: Json, console: Console) -> None:
    """A line for each job."""
    default = PYTORCH_DEFAULT.name
    speed_ups = ("vs\ndefault", "error", "vs\nbest", "best")
    table = figures_table("tilewave", *speed_ups, "memory", "stalls", "served")
    for row in report["jobs"]:
        ours = row["results"].get(TILEWAVE.name, row)
        if ours["status"] != "ok":
            table.add_row(row["name"], ours["status"])
            continue
        table.add_row(
            row["name"],
            cell(row["speed_up"].get(default), "{:.3f}x"),
            cell(row["speed_up_error"].get(default), "{:.4f}"),
            cell(row["speed_up"].get(row["best_peer"]), "{:.3f}x"),
            row["best_peer"] or "-",
            cell(row["memory_ratio"].get(default), "{:.1%}"),
            str(ours["stalls"]),
            f"{sum(ours['served_calls'].values())}/{sum(ours['model_calls'].values())}",
        )
    console.print("\nSpeed-ups, and peak memory as a share of the default's", style="bold")
    console.print(table)


def _job_table(row: Json) -> Table:
    times = ("slowest\nms", "stalls", "attention\nms", "copies\nms")
    table = figures_table("", "tokens/s", "MFU", "peak\nGiB", *times, "tilewave\nspeed-up")
    for name, figures in row["results"].items():
        if figures["status"] != "ok":
            table.add_row(name, figures["status"])
            continue
        table.add_row(
            name,
            f"{figures['tokens_per_second']:,.0f}",
            cell(figures["mfu"], "{:.1%}"),
            cell(figures["peak_bytes"] and figures["peak_bytes"] / 2**30, "{:.2f}"),
            f"{figures['slowest_step_ms']:,.1f}",
            f"{figures['stalls']}/{len(figures['steps'])}",
            cell(figures["profile"].get("attention_ms"), "{:,.1f}"),
            cell(figures["profile"].get("copies_ms"), "{:,.1f}"),
            "" if name == TILEWAVE.name else cell(row["speed_up"].get(name), "{:.3f}x"),
        )
    return table


def _notes(row: Json) -> Iterator[str]:
    if row["status"] != "ok":
        yield f"{row['status']}: {row['reason']}"
    if errors := row["speed_up_error"]:
        spreads = ", ".join(f"{error:.4f} for {name}" for name, error in errors.items())
        yield f"The speed-ups' standard errors are {spreads}."
    if repeated := row["repeat_speed_up"]:
        ratios = ", ".join(f"{ratio:.3f}x {name}" for name, ratio in repeated.items())
        yield f"At repeated lengths, tilewave is {ratios}."
    for name, figures in row["results"].items():
        if figures["status"] != "ok":
            yield f"{name}: {figures['status']}: {figures['reason']}"
            continue
        profile = figures["profile"]
        if "reason" in profile:
            yield f"{name} has no profile: {profile['reason']}"
        elif name == PYTORCH_DEFAULT.name:
            yield f"PyTorch's default ran on {' and '.join(profile['backends'])}."
        if figures["stalls"]:
            yield f"{name} stalled, for up to {figures['most_late_ms']:,.0f} ms."
        if name == TILEWAVE.name:
            made, served = figures["model_calls"], figures["served_calls"]
            yield (
                f"tilewave served {served['forward']} of the model's {made['forward']} forward "
                f"calls, and {served['backward']} of {made['backward']} backward."
            )
