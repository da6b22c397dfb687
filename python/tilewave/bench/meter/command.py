"""`tilewave bench meter`: its flags, its run and its tables."""

import argparse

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
from tilewave.bench.meter import probes
from tilewave.bench.meter.steps import CPU_JOBS, GPU_JOBS, PLAIN, measure_job
from tilewave.bench.output import Json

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


def run(arguments: argparse.Namespace) -> int:
    """Measure and report."""
    output.check_files(arguments)
    check_meter_settings()
    output.publish(_measure_times(arguments.rounds), arguments, _print_times_and_probe_memory)
    return 0


def _measure_times(rounds: int) -> Json:
    has_gpu = torch.cuda.is_available()
    jobs = GPU_JOBS if has_gpu else CPU_JOBS
    tilewave.disable()
    before_any_meter = probes.ProductTime.measure()
    with tilewave.FlopMeter():
        inside = probes.ProductTime.measure()
    afterwards = probes.ProductTime.measure()

    with progress_bar(sum(job.rounds(rounds) + 1 for job in jobs)) as begin:
        results = [measure_job(job, rounds, begin) for job in jobs]
    return output.report_header("meter", on_gpu=has_gpu) | {
        "rounds": rounds,
        "jobs": results,
        "ns_per_product": {
            "inside": inside.ns_over(before_any_meter),
            "afterwards": afterwards.ns_over(before_any_meter),
        },
        "waits_for_gpu": probes.waits_for_gpu() if has_gpu else None,
    }


def _print_times_and_probe_memory(report: Json, console: Console) -> None:
    """The probe takes the longest, so the times are printed first, and saved if it is cut short."""
    _print_times(report, console)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with progress_bar(1) as begin:
        begin("memory")
        growth = probes.memory_growth_bytes(device, _MEMORY_STEPS)
    report["memory"] = {"steps": _MEMORY_STEPS, "growth_bytes": growth}
    console.print(f"Growth of memory over {_MEMORY_STEPS:,} steps: {growth / 1e3:,.0f} kB")


def _print_times(report: Json, console: Console) -> None:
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
