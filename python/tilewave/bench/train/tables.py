"""The JSON report, as tables for the terminal."""

from collections.abc import Iterator
from functools import partial

from rich.console import Console

from tilewave._commands.terminal import figures_table
from tilewave.bench.contenders import PYTORCH_DEFAULT, TILEWAVE
from tilewave.bench.output import Json
from tilewave.bench.tables import cell, contender_rows, print_environment, print_table


def print_heading(report: Json, console: Console) -> None:
    """The machine and the versions."""
    gpu = report["environment"]["gpu"]
    print_environment(console, gpu or "The CPU", report["environment"])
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
        times = ("slowest\nms", "stalls", "attention\nms", "copies\nms")
        columns = ("tokens/s", "MFU", "peak\nGiB", *times, "tilewave\nspeed-up")
        rows = contender_rows(row["results"], partial(_job_cells, row["speed_up"]))
        console.print(figures_table("", *columns, rows=rows))
    for note in _notes(row):
        console.print(note, soft_wrap=True)


def _job_cells(speed_ups: Json, name: str, result: Json) -> Iterator[str]:
    yield f"{result['tokens_per_second']:,.0f}"
    yield cell(result["mfu"], "{:.1%}")
    yield cell(result["peak_bytes"] and result["peak_bytes"] / 2**30, "{:.2f}")
    yield f"{result['slowest_step_ms']:,.1f}"
    yield f"{result['stalls']}/{len(result['steps'])}"
    yield cell(result["profile"].get("attention_ms"), "{:,.1f}")
    yield cell(result["profile"].get("copies_ms"), "{:,.1f}")
    yield "" if name == TILEWAVE.name else cell(speed_ups.get(name), "{:.3f}x")


def print_summary(report: Json, console: Console) -> None:
    """A line for each job."""
    jobs, default = {row["name"]: row for row in report["jobs"]}, PYTORCH_DEFAULT.name

    def cells(name: str, ours: Json) -> Iterator[str]:
        row = jobs[name]
        yield cell(row["speed_up"].get(default), "{:.3f}x")
        yield cell(row["speed_up_error"].get(default), "{:.4f}")
        yield cell(row["speed_up"].get(row["best_peer"]), "{:.3f}x")
        yield row["best_peer"] or "-"
        yield cell(row["memory_ratio"].get(default), "{:.1%}")
        yield str(ours["stalls"])
        yield f"{sum(ours['served_calls'].values())}/{sum(ours['model_calls'].values())}"

    results = {name: row["results"].get(TILEWAVE.name, row) for name, row in jobs.items()}
    title = "Speed-ups, and peak memory as a share of the default's"
    columns = ("tilewave", "vs\ndefault", "error", "vs\nbest", "best", "memory", "stalls", "served")
    print_table(console, title, columns, contender_rows(results, cells))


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
