"""Runs `tilewave bench attention`."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

import tilewave
from tilewave._commands.terminal import CommandError, progress_bar
from tilewave.bench import output
from tilewave.bench.attention import options, report, sweep
from tilewave.bench.attention.flags import add_arguments as add_arguments
from tilewave.bench.attention.flags import check_together, is_plain, select_workloads
from tilewave.bench.attention.host import measure_host
from tilewave.bench.attention.sustained import SustainedRun
from tilewave.bench.attention.sweep_plot import plot_sweep
from tilewave.bench.attention.tables import print_report
from tilewave.bench.attention.throughput import measure_throughput
from tilewave.bench.contenders import (
    CUDNN,
    FLASH_ATTENTION_2,
    MEMORY_EFFICIENT,
    PYTORCH_DEFAULT,
    TILEWAVE,
    TILEWAVE_DETERMINISTIC,
    TILEWAVE_ENABLED,
    Contender,
    find_peers,
    flex_contender,
)
from tilewave.bench.failures import Failure, FaultGuard
from tilewave.bench.flags import DTYPES, need_hopper
from tilewave.bench.gpu import Gpu
from tilewave.bench.masks import BOOLEAN_RULES
from tilewave.bench.output import Json
from tilewave.bench.workloads import Workload, feature_workloads, unusual_workloads


def run(arguments: argparse.Namespace) -> int:
    """Measure and report. It is an error if tilewave itself is left without a figure."""
    check_together(arguments)
    output.check_files(arguments)
    need_hopper()
    measured = _measure(arguments)
    output.publish(measured, arguments, print_report, plot_sweep)

    ours = (TILEWAVE.name, TILEWAVE_ENABLED.name, TILEWAVE_DETERMINISTIC.name)
    failed = [
        label
        for label, results in report.labelled_results(measured)
        if any(results[name]["status"] != "ok" for name in results if name in ours)
    ]
    if failed:
        raise CommandError(f"no figure for tilewave's kernels on {', '.join(failed)}")
    return 0


class _Runner:
    """Measures workloads under a progress bar. After a fault, their rows hold only that."""

    def __init__(self, dtype: torch.dtype, gpu: Gpu, begin: Callable[[str], None]) -> None:
        self._dtype, self._gpu, self._begin, self._guard = dtype, gpu, begin, FaultGuard()

    def in_bursts(
        self, workloads: Sequence[Workload], contenders: Sequence[Contender], **how: Any
    ) -> list[Json]:
        """The workloads take turns in the same rounds. `how` goes to `measure_throughput`."""
        self._begin(name := workloads[-1].name)
        measure = partial(measure_throughput, workloads, self._dtype, contenders, self._gpu, **how)
        if isinstance(rows := self._guard.run(name, measure), Failure):
            return [_failed(workload, contenders, rows) for workload in workloads]
        return rows

    def sustained(
        self, workloads: Sequence[Workload], contenders: Sequence[Contender]
    ) -> list[Json]:
        """All are prepared first, or the card would cool between them."""
        sustained, rows = SustainedRun(self._dtype, contenders, self._gpu), []
        for workload in workloads:
            self._begin(workload.name)
            self._guard.run(workload.name, partial(sustained.prepare, workload))
        for workload in workloads:
            self._begin(workload.name)
            row = self._guard.run(workload.name, partial(sustained.measure, workload))
            rows.append(_failed(workload, contenders, row) if isinstance(row, Failure) else row)
        return rows


def _failed(workload: Workload, contenders: Sequence[Contender], fault: Failure) -> Json:
    return asdict(workload) | {"results": {each.name: asdict(fault) for each in contenders}}


def _measure(arguments: argparse.Namespace) -> Json:
    workloads = select_workloads(arguments)
    features = [each for each in workloads if each.name in feature_workloads()]
    unusual = [each for each in workloads if each.name in unusual_workloads()]
    plain = [each for each in workloads if is_plain(each)]
    plain, sustained = ([], plain) if arguments.sustained else (plain, [])
    comparisons = options.comparisons() if arguments.options else []
    points = sweep.points(arguments.head_dim) if arguments.sweep else []

    tilewave.disable()  # Or the peers that are called through PyTorch would be ours.
    gpu, dtype = Gpu(), DTYPES[arguments.dtype]
    needs_all_peers = arguments.host or plain
    peers, missing_peers = find_peers() if needs_all_peers or points or sustained else ([], {})
    fast_peers = [peer for peer in peers if peer.name != FLASH_ATTENTION_2.name]
    fast_names = [peer.name for peer in fast_peers]
    packed_peers, missing_packed_peers = find_peers(packed=True) if comparisons else ([], {})
    sections: Json = output.report_header("attention") | {
        "dtype": arguments.dtype,
        "missing_peers": missing_peers | missing_packed_peers,
    }

    total = len(plain) + len(features) + len(comparisons) + len(points) + 2 * len(sustained)
    with progress_bar(total + len(unusual) + arguments.host) as begin:
        runner = _Runner(dtype, gpu, begin)
        if arguments.host:  # First, while every length is still new.
            begin("host figures")
            sections["host"] = measure_host(dtype, [TILEWAVE, TILEWAVE_ENABLED, *peers], gpu)

        contenders = [TILEWAVE, *[TILEWAVE_DETERMINISTIC] * arguments.deterministic, *peers]
        rows = [row for workload in plain for row in runner.in_bursts([workload], contenders)]
        names = [peer.name for peer in peers] if needs_all_peers else fast_names
        sections |= report.throughput_section(rows, names)
        if arguments.deterministic:
            sections["deterministic"] = report.deterministic_section(rows)

        for workload in features:
            contenders = [TILEWAVE, TILEWAVE_ENABLED, PYTORCH_DEFAULT]
            if workload.mask in BOOLEAN_RULES:
                contenders.append(flex_contender(workload.mask))
            (row,) = runner.in_bursts([workload], contenders, rates=False)
            sections.setdefault("features", []).append(report.feature_row(row))

        backends, rows = [PYTORCH_DEFAULT, CUDNN, MEMORY_EFFICIENT], []
        for workload in unusual:
            rows += runner.in_bursts([workload], [TILEWAVE, *backends], rates=False, memory=True)
        if rows:
            sections["unusual"] = report.unusual_section(rows, [each.name for each in backends])

        for comparison in comparisons:
            contenders = options.contenders_in(comparison, packed_peers)
            rows = runner.in_bursts(comparison, contenders, rates=False, memory=True)
            sections.setdefault("options", []).extend(report.option_rows(rows))

        contenders, rows = [TILEWAVE, *fast_peers], []
        for point in points:
            rows += runner.in_bursts([point], contenders, bursts=sweep.bursts_for(point))
        if rows:
            sections["sweep"] = report.throughput_section(rows, fast_names)
        if rows := runner.sustained(sustained, contenders):  # Last, as it leaves the card hot.
            sections["sustained"] = report.sustained_section(rows, fast_names)
    return sections
