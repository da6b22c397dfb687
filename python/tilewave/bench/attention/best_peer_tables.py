"""The tables that set tilewave against the best peer: in bursts, over the sweep, and sustained."""

from collections.abc import Sequence

from rich.console import Console

from tilewave._commands.terminal import figures_table
from tilewave.bench.attention.report import PARTS, sweep_panels, total_tflops
from tilewave.bench.contenders import TILEWAVE
from tilewave.bench.output import Json

_CONTENTS = "TFLOP/s of the sum, and speed-ups over the best peer"


def rate(tflops: float) -> str:
    """To three digits."""
    return f"{tflops:.0f}" if tflops >= 100 else f"{tflops:.3g}"


def print_workloads(section: Json, console: Console) -> None:
    """The plain workloads, with their geometric means."""
    names = [TILEWAVE.name, *section["peers"]]
    table = figures_table("Workload", *names, *PARTS)
    for row in section["workloads"]:
        table.add_row(row["name"], *_rates(row, names), *_speed_ups(row["over_best_peer"]))
    means = _speed_ups(section["over_best_peer"]["geometric_mean"])
    table.add_row("geometric mean", *[""] * len(names), *means, style="bold")
    console.print(f"\nForward plus backward: {_CONTENTS}", style="bold")
    console.print(table)
    _print_coverage(section, console)


def print_sweep(section: Json, console: Console) -> None:
    """A table for each head dim and mask, and then the lowest points of them all."""
    names = [TILEWAVE.name, *section["peers"]]
    for title, rows in sweep_panels(section).items():
        table = figures_table("Length", *names, *PARTS)
        for row in rows:
            cells = [*_rates(row, names), *_speed_ups(row["over_best_peer"])]
            table.add_row(f"{row['q_len']:,}", *cells)
        console.print(f"\n{title}: {_CONTENTS}", style="bold")
        console.print(table)

    summary = section["over_best_peer"]
    table = figures_table("Part", "geometric mean", "lowest", "at")
    for part, lowest in summary["lowest"].items():
        mean = summary["geometric_mean"][part]
        table.add_row(part, f"{mean:.3f}x", f"{lowest['speed_up']:.3f}x", lowest["workload"])
    console.print("\nThe whole sweep: speed-ups over the best peer", style="bold")
    console.print(table)
    _print_coverage(section, console)


def print_sustained(section: Json, console: Console) -> None:
    """The steady times, and the clocks and power if they could be read."""
    names, rows = [TILEWAVE.name, *section["peers"]], section["workloads"]
    table = figures_table("Workload", *names, "speed-up")
    sensors = figures_table("Workload", *names, "W")
    has_readings = False
    for row in rows:
        results = [row["results"][name] for name in names]
        times = [f"{r['sum']['ms']:.3f}" if r["status"] == "ok" else r["status"] for r in results]
        table.add_row(row["name"], *times, *_speed_ups(row["over_best_peer"], ["sum"]))
        readings = [*(result.get("sm_mhz") for result in results), row["watts"]]
        sensors.add_row(row["name"], *(f"{each:.0f}" if each else "-" for each in readings))
        has_readings |= any(readings)
    mean = _speed_ups(section["over_best_peer"]["geometric_mean"], ["sum"])
    table.add_row("geometric mean", *[""] * len(names), *mean, style="bold")
    title = "Sustained: ms of forward plus backward, and the speed-up over the best peer"
    console.print(f"\n{title}", style="bold")
    console.print(table)
    _print_coverage(section, console)
    if has_readings:
        console.print("\nSustained: SM clock in MHz, and power", style="bold")
        console.print(sensors)


def _rates(row: Json, names: Sequence[str]) -> list[str]:
    results = (row["results"][name] for name in names)
    return [rate(total_tflops(r)) if r["status"] == "ok" else r["status"] for r in results]


def _speed_ups(by_part: Json, parts: Sequence[str] = PARTS) -> list[str]:
    return [f"{by_part[part]:.3f}x" if part in by_part else "-" for part in parts]


def _print_coverage(section: Json, console: Console) -> None:
    covered, total = section["over_best_peer"]["workloads"], len(section["workloads"])
    if covered < total:
        console.print(f"The figures against the best peer cover {covered} of {total} workloads.")
