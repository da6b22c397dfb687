"""The flags, the course and the tables of `tilewave bench meter`."""

import argparse
from typing import Any

import torch
from rich.console import Console

import tilewave
from tilewave._commands.terminal import (
    check_meter_settings,
    figures_table,
    progress_bar,
    whole_number,
)
from tilewave.bench import output
from tilewave.bench.gpu import Gpu
from tilewave.bench.meter import probes
from tilewave.bench.meter.steps import CPU_JOBS, GPU_JOBS, PLAIN, measure_job

_MEMORY_STEPS = 100_000
_MOST_ROUNDS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` the meter benchmark's."""
    parser.description = (
        "Time GPT-2's training steps with no meter, under tilewave.FlopMeter and under PyTorch's "
        "FlopCounterMode. Without a GPU, a narrow GPT-2 trains on the CPU."
    )
    parser.add_argument(
        "--rounds",
        type=whole_number(1, _MOST_ROUNDS),
        default=60,
        metavar="N",
        help="the turns of each contender; more narrow the intervals (default: 60)",
    )
    output.add_json_flag(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Measure and report."""
    output.check_writable(arguments.json)
    check_meter_settings()
    console = output.console_beside(arguments.json)
    report = _measure_times(arguments.rounds)
    with output.saving_json(report, arguments.json):
        _print_times(report, console)  # At once, since the next part takes the longest.
        report["memory"] = _measure_memory()
        kilobytes = report["memory"]["growth_bytes"] / 1e3
        console.print(f"Growth of memory over {_MEMORY_STEPS:,} steps: {kilobytes:,.0f} kB")
    return 0


def _measure_times(rounds: int) -> dict[str, Any]:
    has_gpu = torch.cuda.is_available()
    jobs = GPU_JOBS if has_gpu else CPU_JOBS
    tilewave.disable()
    before_any_meter = probes.ProductTime.measure()
    with tilewave.FlopMeter():
        inside = probes.ProductTime.measure()
    afterwards = probes.ProductTime.measure()

    with progress_bar() as progress:
        task = progress.add_task("steps", total=sum(job.rounds(rounds) + 1 for job in jobs))
        results = [
            measure_job(job, rounds, lambda: progress.update(task, advance=1, refresh=True))
            for job in jobs
        ]
    cpu_only = {"gpu": None, "tilewave": tilewave.__version__, "torch": str(torch.__version__)}
    return {
        **output.report_header("meter", Gpu().describe() if has_gpu else cpu_only),
        "rounds": rounds,
        "jobs": results,
        "ns_per_product": {
            "inside": inside.ns_over(before_any_meter),
            "afterwards": afterwards.ns_over(before_any_meter),
        },
        "waits_for_gpu": probes.waits_for_gpu() if has_gpu else None,
    }


def _measure_memory() -> dict[str, int]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with progress_bar() as progress:
        progress.update(progress.add_task("memory", total=1), refresh=True)
        growth = probes.memory_growth_bytes(device, _MEMORY_STEPS)
    return {"steps": _MEMORY_STEPS, "growth_bytes": growth}


def _print_times(report: dict[str, Any], console: Console) -> None:
    environment = report["environment"]
    device = environment["gpu"] or "No GPU: these are a CPU's figures"
    console.print(f"{device}; torch {environment['torch']}; {report['rounds']} rounds")
    for job in report["jobs"]:
        table = figures_table(job["name"], "step", "cost", "95% interval")
        for name, result in job["results"].items():
            interval = " to ".join(f"{end:+.1%}" for end in result["cost_interval"] or ())
            cost = [f"{result['cost']:+.1%}", interval or "-"]
            table.add_row(name, f"{result['ms']:.2f} ms", *([] if name == PLAIN else cost))
        console.print("", table)

    added = report["ns_per_product"]
    console.print(
        f"\nAdded to a matrix product: {added['inside']:.0f} ns inside the block, "
        f"{added['afterwards']:.0f} ns after it"
    )
    if report["waits_for_gpu"] is not None:
        console.print(f"A step waits for the GPU: {'yes' if report['waits_for_gpu'] else 'no'}")
