"""The JSON report, as tables for the terminal."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rich.console import Console

from tilewave._commands.terminal import figures_table
from tilewave._meter.bounds import marked
from tilewave.bench.output import Json
from tilewave.bench.tables import cell, contender_rows, print_environment, print_table
from tilewave.bench.train import names
from tilewave.bench.train.report import ratios_by_subject

_Cells = Callable[[Json, Json], Iterator[str]]  # From a job's row, and our result in it.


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
        subject, ratios = next(iter(ratios_by_subject(row).items()), (names.ENABLED, row))
        times = ("first\ns", "slowest\nms", "stalls", "attn\nms", "copies\nms")
        columns = ("tokens/s", "MFU", "peak\nGiB", *times, f"{subject}\ngain")
        rows = contender_rows(row["results"], partial(_job_cells, ratios["speed_up"]))
        console.print(figures_table("", *columns, rows=rows))
    for note in _notes(row):
        console.print(note, soft_wrap=True)


def _job_cells(speed_ups: Json, name: str, result: Json) -> Iterator[str]:
    yield f"{result['tokens_per_second']:,.0f}"
    yield marked(cell(result["mfu"], "{:.1%}"), result["mfu_bound"])
    yield _gib(result)
    yield f"{result['first_step_ms'] / 1e3:.1f}"
    yield f"{result['slowest_step_ms']:,.1f}"
    yield f"{result['stalls']}/{len(result['steps'])}"
    yield cell(result["profile"].get("attention_ms"), "{:,.1f}")
    yield cell(result["profile"].get("copies_ms"), "{:,.1f}")
    yield "" if name in names.OURS else cell(speed_ups.get(name), "{:.3f}x")


def _gib(result: Json) -> str:
    peak_bytes = result.get("peak_bytes")
    return cell(peak_bytes and peak_bytes / 2**30, "{:.1f}")


def print_summary(report: Json, console: Console) -> None:
    """For each of our contenders, a table with a line for each job."""
    jobs = {row["name"]: row for row in report["jobs"]}

    def summarise(subject: str, title: str, columns: Sequence[str], cells: _Cells) -> None:
        results = {
            name: row["results"].get(subject, row)
            for name, row in jobs.items()
            if subject in row["results"] or row["status"] != "ok"
        }
        if any(subject in row["results"] for row in jobs.values()):
            rows = contender_rows(results, lambda name, ours: cells(jobs[name], ours))
            print_table(console, title, (subject, *columns), rows)

    summarise(
        names.ENABLED,
        "Under enable(): speed-ups, and peak memory as a share of the default's",
        ("vs\ndefault", "error", "vs\nbest", "best", "memory", "stalls", "served"),
        _enabled_cells,
    )
    summarise(
        names.FUSED,
        "The fused step: speed-ups, and calls of layers and the optimizer",
        ("vs\nstock", "vs best\nstack", "best\nstack", "served", "handed\nback"),
        _fused_speed_cells,
    )
    summarise(
        names.FUSED,
        "The fused step: peak GiB, and what it adds to stock's first step",
        ("stock", "compiled", "Liger", "fused", "first step\ns", "stalls"),
        _fused_cost_cells,
    )


def _enabled_cells(row: Json, ours: Json) -> Iterator[str]:
    yield cell(row["speed_up"].get(names.STOCK), "{:.3f}x")
    yield cell(row["speed_up_error"].get(names.STOCK), "{:.4f}")
    yield cell(row["speed_up"].get(row["best_peer"]), "{:.3f}x")
    yield row["best_peer"] or "-"
    yield cell(row["memory_ratio"].get(names.STOCK), "{:.1%}")
    yield str(ours["stalls"])
    yield f"{sum(ours['served_calls'].values())}/{sum(ours['model_calls'].values())}"


def _fused_speed_cells(row: Json, ours: Json) -> Iterator[str]:
    fused = row["fused"]
    yield cell(fused["over_stock"], "{:.3f}x")
    yield cell(fused["over_best_stack"], "{:.3f}x")
    yield fused["best_stack"] or "-"
    yield f"{ours['layer_calls']['served'] + ours['optimizer_calls']['served']:,}"
    yield f"{fused['handed_back']:,}"


def _fused_cost_cells(row: Json, ours: Json) -> Iterator[str]:
    results = {names.choice_of(name): result for name, result in row["results"].items()}
    for name in (names.STOCK, names.COMPILED, names.LIGER, names.FUSED):
        yield _gib(results.get(name, {}))
    extra_ms = row["fused"]["first_step_extra_ms"]
    yield cell(extra_ms and extra_ms / 1e3, "{:+.2f}")
    yield f"{ours['stalls']}/{len(ours['steps'])}"


def _notes(row: Json) -> Iterator[str]:
    if row["status"] != "ok":
        yield f"{row['status']}: {row['reason']}"
    for subject, ratios in ratios_by_subject(row).items():
        if errors := ratios["speed_up_error"]:
            spreads = (
                f"{ratios['speed_up'][name]:.3f}x {name} ({error:.4f})"
                for name, error in errors.items()
            )
            yield f"With standard errors, {subject} is {', '.join(spreads)}."
        if repeated := ratios["repeat_speed_up"]:
            gains = ", ".join(f"{ratio:.3f}x {name}" for name, ratio in repeated.items())
            yield f"At repeated lengths, {subject} is {gains}."
    for name, figures in row["results"].items():
        if figures["status"] != "ok":
            yield f"{name}: {figures['status']}: {figures['reason']}"
            continue
        profile = figures["profile"]
        if "reason" in profile:
            yield f"{name} has no profile: {profile['reason']}"
        elif name == names.STOCK:
            yield f"PyTorch's default ran on {' and '.join(profile['backends'])}."
        if figures["stalls"]:
            yield f"{name} stalled, for up to {figures['most_late_ms']:,.0f} ms."
        if name in names.OURS:
            yield from _call_notes(name, figures)


def _call_notes(name: str, figures: Json) -> Iterator[str]:
    made, served = figures["model_calls"], figures["served_calls"]
    yield (
        f"{name} served {served['forward']} of the model's {made['forward']} forward attention "
        f"calls, and {served['backward']} of {made['backward']} backward."
    )
    for kind in ("layer", "optimizer"):
        if any((calls := figures[f"{kind}_calls"]).values()):
            yield (
                f"{name} served {calls['served']:,} {kind} calls, and handed back "
                f"{calls['handed_back']:,}."
            )
    if figures["fusion"]:
        yield figures["fusion"]
