"""The course of `tilewave bench attention`."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from rich.progress import Progress

import tilewave
from tilewave import _device
from tilewave._commands.terminal import CommandError, progress_bar
from tilewave.bench import output
from tilewave.bench.attention import flags, options, sweep
from tilewave.bench.attention.flags import is_feature, select_workloads
from tilewave.bench.attention.host import HOST_PLAN, measure_host
from tilewave.bench.attention.report import (
    deterministic_section,
    feature_row,
    host_section,
    labelled_results,
    option_rows,
    sustained_section,
    throughput_section,
)
from tilewave.bench.attention.sustained import SustainedResult, SustainedRun
from tilewave.bench.attention.sweep_plot import plot_sweep
from tilewave.bench.attention.tables import print_report
from tilewave.bench.attention.throughput import Result, measure_throughput
from tilewave.bench.contenders import (
    FLASH_ATTENTION_2,
    PYTORCH_DEFAULT,
    TILEWAVE,
    TILEWAVE_DETERMINISTIC,
    TILEWAVE_ENABLED,
    Contender,
    find_peers,
)
from tilewave.bench.failures import Failure, first_line
from tilewave.bench.gpu import Gpu
from tilewave.bench.masks import BOOLEAN_RULES
from tilewave.bench.output import Json
from tilewave.bench.workloads import Workload

R = TypeVar("R")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` the attention benchmark's."""
    flags.add_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Measure and report. It is an error if tilewave itself is left without a figure."""
    flags.check_together(arguments)
    output.check_files(arguments.json, arguments.plot)
    if obstacle := _device.why_no_kernels():
        raise CommandError(f"the benchmark needs a Hopper GPU: {obstacle}")

    report = _measure(arguments)
    with output.saving_json(report, arguments.json):
        print_report(report, output.console_beside(arguments.json))
    if arguments.plot:
        plot_sweep(report, arguments.plot)

    ours = (TILEWAVE.name, TILEWAVE_ENABLED.name, TILEWAVE_DETERMINISTIC.name)
    failed = [
        label
        for label, results in labelled_results(report)
        if any(results[name]["status"] != "ok" for name in results if name in ours)
    ]
    if failed:
        raise CommandError(f"no figure for tilewave's kernels on {', '.join(failed)}")
    return 0


def _contenders(
    workload: Workload, peers: Sequence[Contender], *, deterministic: bool
) -> list[Contender]:
    if not is_feature(workload):
        return [TILEWAVE, *([TILEWAVE_DETERMINISTIC] if deterministic else []), *peers]
    contenders = [TILEWAVE, TILEWAVE_ENABLED, PYTORCH_DEFAULT]
    if workload.mask in BOOLEAN_RULES:
        from tilewave.bench.attention.flex import flex_contender  # Slow to import.

        contenders.append(flex_contender(workload.mask))
    return contenders


class _Steps:
    """Takes measurements under a progress bar, until a fault loses the device to this process."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._task = progress, progress.add_task("", total=total)
        self._fault: Failure | None = None

    def begin(self, name: str) -> None:
        """Show what comes next."""
        self._progress.update(self._task, description=name, refresh=True)
        self._progress.advance(self._task)

    def take(self, name: str, measure: Callable[[], R]) -> R | Failure:
        """The measurement, or the fault that came during it or before."""
        self.begin(name)
        if self._fault is None:
            try:
                return measure()
            except torch.AcceleratorError as error:
                self._fault = Failure("fault", f"during {name}: {first_line(error)}")
        return self._fault


def _all_failed(contenders: Sequence[Contender], fault: Failure) -> Mapping[str, Failure]:
    return {contender.name: fault for contender in contenders}


def _measure(arguments: argparse.Namespace) -> Json:
    workloads = select_workloads(arguments)
    sustained = [each for each in workloads if arguments.sustained and not is_feature(each)]
    in_bursts = [each for each in workloads if each not in sustained]
    comparisons = options.comparisons() if arguments.options else []
    points = sweep.points(arguments.head_dim) if arguments.sweep else []

    tilewave.disable()  # Or the peers that are called through PyTorch would be ours.
    gpu, dtype = Gpu(), flags.DTYPES[arguments.dtype]
    needs_all_peers = arguments.host or not all(map(is_feature, in_bursts))
    peers, missing_peers = find_peers() if needs_all_peers or points or sustained else ([], {})
    fast_peers = [peer for peer in peers if peer.name != FLASH_ATTENTION_2.name]
    packed_peers, missing_packed_peers = find_peers(packed=True) if comparisons else ([], {})
    report: Json = {
        **output.report_header("attention", gpu.describe()),
        "dtype": arguments.dtype,
        "missing_peers": missing_peers | missing_packed_peers,
    }

    def measured(
        measure: Callable[..., list[Result]],
        together: Sequence[Workload],
        contenders: Sequence[Contender],
    ) -> list[Result]:
        outcome = steps.take(together[-1].name, partial(measure, together, dtype, contenders, gpu))
        if isinstance(outcome, Failure):
            return [Result(each, _all_failed(contenders, outcome)) for each in together]
        return outcome

    with progress_bar() as progress:
        total = arguments.host + len(in_bursts) + len(comparisons) + len(points)
        steps = _Steps(progress, total + 2 * len(sustained))
        if arguments.host:  # First, while every length is still new.
            steps.begin("host figures")
            figures = measure_host(HOST_PLAN, dtype, [TILEWAVE, TILEWAVE_ENABLED, *peers], gpu)
            report["host"] = host_section(HOST_PLAN, figures)
        results, swept = [], []
        for workload in in_bursts:
            contenders = _contenders(workload, peers, deterministic=arguments.deterministic)
            results += measured(measure_throughput, [workload], contenders)
        for comparison in comparisons:
            contenders = options.contenders_in(comparison, packed_peers)
            rows = option_rows(measured(options.measure_comparison, comparison, contenders))
            report.setdefault("options", []).extend(rows)
        for point in points:
            measure = partial(measure_throughput, plan=sweep.plan_for(point))
            swept += measured(measure, [point], [TILEWAVE, *fast_peers])
        # Last, as it leaves the card hot.
        steady = _sustain(sustained, dtype, [TILEWAVE, *fast_peers], gpu, steps)

    plain = [result for result in results if not is_feature(result.workload)]
    fast_names = [peer.name for peer in fast_peers]
    report |= throughput_section(plain, [p.name for p in peers] if needs_all_peers else fast_names)
    if arguments.deterministic:
        report["deterministic"] = deterministic_section(plain)
    if features := [feature_row(result) for result in results if is_feature(result.workload)]:
        report["features"] = features
    if swept:
        report["sweep"] = throughput_section(swept, fast_names)
    if steady:
        report["sustained"] = sustained_section(steady, fast_names)
    return report


def _sustain(
    workloads: Sequence[Workload],
    dtype: torch.dtype,
    contenders: Sequence[Contender],
    gpu: Gpu,
    steps: _Steps,
) -> list[SustainedResult]:
    sustained, results = SustainedRun(dtype, contenders, gpu), []
    for workload in workloads:  # All first, or the card would cool between them.
        steps.take(workload.name, partial(sustained.prepare, workload))
    for workload in workloads:
        outcome = steps.take(workload.name, partial(sustained.measure, workload))
        if isinstance(outcome, Failure):
            outcome = SustainedResult(workload, _all_failed(contenders, outcome))
        results.append(outcome)
    return results
