"""`tilewave bench train`: its flags, and its run."""

import argparse
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

import tilewave
from tilewave import _device
from tilewave._commands.terminal import (
    CommandError,
    check_meter_settings,
    import_optional,
    progress_bar,
)
from tilewave.bench import flags, output
from tilewave.bench.failures import FaultGuard
from tilewave.bench.output import Json
from tilewave.bench.train import against, names, tables
from tilewave.bench.train.jobs import JOBS, Job
from tilewave.bench.train.measure import measure_job
from tilewave.bench.train.plot import plot_jobs
from tilewave.bench.train.report import BENCHMARK, job_row, kernels_ran, ratios_by_subject

_SILENT_PROFILER = "6"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` the training benchmark's."""
    parser.description = (
        "Time whole training steps of transformers models with random weights: stock, under "
        "torch.compile, with Liger, under tilewave.enable(), and with tilewave.fuse(model) too. "
        "Needs a Hopper GPU with 80 GB, and about a minute for each job."
    )
    parser.add_argument(
        "--job",
        action="extend",
        nargs="+",
        choices=JOBS,
        metavar="NAME",
        help=f"the jobs to run, in this order (default: {', '.join(JOBS)})",
    )
    parser.add_argument(
        "--contender",
        action="extend",
        nargs="+",
        choices=names.CHOICES,
        metavar="NAME",
        help=f"those to time, of {', '.join(names.CHOICES)}; {names.STOCK} always runs (default: "
        f"{', '.join(names.DEFAULTS)}, and the peers in --against)",
    )
    parser.add_argument(
        "--against",
        type=Path,
        metavar="FILE",
        help="compare the ratios with those of an earlier --json, and fail on a regression",
    )
    flags.add_plot(parser, "the tokens per second")
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="shrink the models, to try the benchmark itself; without a Hopper GPU, on the CPU",
    )


def run(arguments: argparse.Namespace) -> int:
    """Measure and report. It is an error if tilewave has no figure, or fails `--against`."""
    jobs = [JOBS[name] for name in dict.fromkeys(arguments.job or JOBS)]
    if arguments.tiny:
        jobs = [job.shrunk() for job in jobs]
    earlier = against.read_earlier(arguments.against, jobs) if arguments.against else None
    output.check_files(arguments)
    check_meter_settings()
    if (obstacle := _device.why_no_kernels()) and not arguments.tiny:
        raise CommandError(f"the benchmark needs a Hopper GPU, or --tiny: {obstacle}")
    if obstacle and earlier:
        raise CommandError(f"--against compares speeds, which need a Hopper GPU: {obstacle}")

    device = torch.device("cpu" if obstacle else "cuda")
    if obstacle:  # Or PyTorch's profiler reports it as an error that there is no GPU.
        os.environ.setdefault("KINETO_LOG_LEVEL", _SILENT_PROFILER)
    console = output.console_beside(arguments.json)
    report: Json = output.report_header(BENCHMARK, on_gpu=not obstacle) | {"jobs": []}
    transformers = import_optional("transformers", "the benchmark")
    report["environment"]["transformers"] = transformers.__version__
    tables.print_heading(report, console)
    # Only a whole run that has passed may replace its own baseline.
    replaces_baseline = output.is_json_file(arguments.json, arguments.against)
    destination = None if replaces_baseline else arguments.json

    def chosen(job: Job) -> Collection[str]:
        compared = earlier.contenders(job.name) if earlier else ()
        return arguments.contender or {*names.DEFAULTS, *compared}

    with tilewave.disable():  # Or the peers would be ours.
        _run_jobs(_measure(jobs, device, chosen), report, destination, console)
    tables.print_summary(report, console)
    problem = against.print_comparison(earlier, report, console) if earlier else None
    if failed := [row["name"] for row in report["jobs"] if not _has_figure(row, device)]:
        problem = f"no figure for tilewave's kernels on {', '.join(failed)}"
    if arguments.plot:
        plot_jobs(report, arguments.plot)
    if replaces_baseline and not problem:
        output.write_json(report, arguments.json)

    if problem:
        raise CommandError(
            f"{problem}; the baseline is unchanged" if replaces_baseline else problem
        )
    return 0


def _run_jobs(
    rows: Iterator[Json], report: Json, destination: Path | None, console: Console
) -> None:
    """A run that is cut short leaves the jobs that ended, and with none, any earlier report."""
    is_file = output.can_rewrite(destination)
    try:
        for row in rows:
            report["jobs"].append(row)
            if is_file:
                output.write_json(report, destination)
            tables.print_job(row, console)
    finally:
        if report["jobs"] and not is_file:
            output.write_json(report, destination)


def _measure(
    jobs: Sequence[Job], device: torch.device, chosen: Callable[[Job], Collection[str]]
) -> Iterator[Json]:
    """Each job's row as it ends."""
    guard = FaultGuard()
    for job in jobs:
        start = time.perf_counter()
        with progress_bar(None) as begin:
            outcome = guard.run(job.name, partial(measure_job, job, device, chosen(job), begin))
        yield job_row(job, outcome, time.perf_counter() - start)


def _has_figure(row: Json, device: torch.device) -> bool:
    return row["status"] == "ok" and all(
        kernels_ran(row, name) if device.type == "cuda" else row["results"][name]["status"] == "ok"
        for name in ratios_by_subject(row)
    )
