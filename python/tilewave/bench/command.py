"""The flags and the course of `tilewave bench attention`."""

import argparse
from collections.abc import Callable, Sequence

import torch

import tilewave
from tilewave import _device
from tilewave._terminal import CommandError, progress_bar
from tilewave.bench import options, output
from tilewave.bench.contenders import (
    PYTORCH_DEFAULT,
    TILEWAVE,
    TILEWAVE_DETERMINISTIC,
    TILEWAVE_ENABLED,
    Contender,
    Failure,
    find_peers,
    first_line,
)
from tilewave.bench.gpu import Gpu
from tilewave.bench.host import HOST_PLAN, measure_host
from tilewave.bench.masks import BOOLEAN_RULES
from tilewave.bench.report import (
    FORMAT_VERSION,
    Json,
    deterministic_section,
    feature_row,
    host_section,
    labelled_results,
    option_rows,
    throughput_section,
)
from tilewave.bench.tables import print_report
from tilewave.bench.throughput import Result, measure_throughput
from tilewave.bench.workloads import Workload, feature_workloads, standard_workloads

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_SIZE_LIMIT = 2**31
_SIZE_FLAGS = {
    "--q-len": "query tokens (required)",
    "--kv-len": "key and value tokens (default: --q-len)",
    "--batch": "sequences (default: 1)",
    "--heads": "query heads (default: 32)",
    "--kv-heads": "key and value heads (default: --heads)",
    "--head-dim": "elements in a head (default: 128)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` the attention benchmark's."""
    parser.description = (
        "Time attention, forward and backward, beside cuDNN, FlashAttention-2 and, if it can be "
        "imported, FlashAttention-3; or with masks, dropout, float32 and decoding, beside "
        "PyTorch's default and FlexAttention; or with packed sequences, a window, a soft cap and "
        "sinks. Needs a Hopper GPU."
    )
    plain, features = list(standard_workloads()), list(feature_workloads())
    parser.add_argument(
        "--workload",
        action="extend",
        nargs="+",
        choices=plain + features,
        metavar="NAME",
        help=f"the workloads to time: any of --features, or of the default: {', '.join(plain)}",
    )
    parser.add_argument(
        "--features", action="store_true", help=f"time these workloads: {', '.join(features)}"
    )
    parser.add_argument(
        "--options",
        action="store_true",
        help="time packed sequences, a sliding window, a soft cap and sinks",
    )
    parser.add_argument(
        "--deterministic",
        action="store_true",
        help="also time tilewave's deterministic backward, on the plain workloads",
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16", help="(default: bf16)")
    parser.add_argument(
        "--host",
        action="store_true",
        help="also measure the cost of a new length, the host's time in a call, and peak memory",
    )
    output.add_json_flag(parser)
    shape = parser.add_argument_group("a shape of your own, in place of all the workloads")
    for flag, meaning in _SIZE_FLAGS.items():
        shape.add_argument(flag, type=_size, metavar="N", help=meaning)
    shape.add_argument("--causal", action="store_true", help="mask keys after the query's position")
    parser.set_defaults(run=run)


def _size(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < _SIZE_LIMIT):
        raise argparse.ArgumentTypeError(
            f"must be a whole number from 1 to {_SIZE_LIMIT - 1}, got {text!r}"
        )
    return int(text)


def select_workloads(arguments: argparse.Namespace) -> list[Workload]:
    """The named workloads and the shape given by flags; if nothing is asked, the plain ones."""
    standard, features = standard_workloads(), feature_workloads()
    names = [*(arguments.workload or ()), *(features if arguments.features else ())]
    chosen = [(standard | features)[name] for name in dict.fromkeys(names)]
    if arguments.q_len is None:
        for flag in (*_SIZE_FLAGS, "--causal"):
            if getattr(arguments, flag.removeprefix("--").replace("-", "_")):
                raise CommandError(f"{flag} describes a shape of your own, which needs --q-len")
        return chosen if chosen or arguments.options else list(standard.values())

    heads = arguments.heads or 32
    kv_heads = arguments.kv_heads or heads
    if heads % kv_heads:
        raise CommandError(f"--heads ({heads}) must be a multiple of --kv-heads ({kv_heads})")
    custom = Workload(
        name="custom",
        batch=arguments.batch or 1,
        heads=heads,
        kv_heads=kv_heads,
        q_len=arguments.q_len,
        kv_len=arguments.kv_len or arguments.q_len,
        head_dim=arguments.head_dim or 128,
        causal=arguments.causal,
    )
    return [*chosen, custom]


def run(arguments: argparse.Namespace) -> int:
    """Measure and report. It is an error if tilewave itself is left without a figure."""
    workloads = select_workloads(arguments)
    if arguments.deterministic and all(map(_is_feature, workloads)):
        raise CommandError("--deterministic is for the plain workloads, and none is selected")
    output.check_writable(arguments.json)
    if obstacle := _device.why_no_kernels():
        raise CommandError(f"the benchmark needs a Hopper GPU: {obstacle}")

    try:
        report = _measure(
            workloads,
            options.comparisons() if arguments.options else [],
            arguments.dtype,
            host=arguments.host,
            deterministic=arguments.deterministic,
        )
    except torch.OutOfMemoryError as error:
        raise CommandError("the GPU ran out of memory; is another process using it?") from error
    print_report(report, output.console_beside(arguments.json))
    output.write_json(report, arguments.json)

    ours = (TILEWAVE.name, TILEWAVE_ENABLED.name, TILEWAVE_DETERMINISTIC.name)
    failed = [
        label
        for label, results in labelled_results(report)
        if any(results[name]["status"] != "ok" for name in results if name in ours)
    ]
    if failed:
        raise CommandError(f"no figure for tilewave's kernels on {', '.join(failed)}")
    return 0


def _is_feature(workload: Workload) -> bool:
    return workload.name in feature_workloads()


def _contenders(
    workload: Workload, peers: Sequence[Contender], *, deterministic: bool
) -> list[Contender]:
    if not _is_feature(workload):
        return [TILEWAVE, *([TILEWAVE_DETERMINISTIC] if deterministic else []), *peers]
    contenders = [TILEWAVE, TILEWAVE_ENABLED, PYTORCH_DEFAULT]
    if workload.mask in BOOLEAN_RULES:
        from tilewave.bench.flex import flex_contender  # Slow to import.

        contenders.append(flex_contender(workload.mask))
    return contenders


def _measure(
    workloads: Sequence[Workload],
    comparisons: Sequence[options.Comparison],
    dtype_name: str,
    *,
    host: bool,
    deterministic: bool,
) -> Json:
    tilewave.disable()  # Or the peers that are called through PyTorch would be ours.
    gpu, dtype = Gpu(), _DTYPES[dtype_name]
    needs_peers = host or not all(map(_is_feature, workloads))
    peers, missing_peers = find_peers() if needs_peers else ([], {})
    packed_peers, missing_packed_peers = find_peers(packed=True) if comparisons else ([], {})
    report: Json = {
        "format_version": FORMAT_VERSION,
        "benchmark": "attention",
        "environment": gpu.describe(),
        "dtype": dtype_name,
        "missing_peers": missing_peers | missing_packed_peers,
    }
    fault = None

    def measured(
        measure: Callable[..., list[Result]],
        together: Sequence[Workload],
        contenders: Sequence[Contender],
    ) -> list[Result]:
        nonlocal fault
        name = together[-1].name
        progress.update(task, description=name, refresh=True)
        if fault is None:
            try:
                results = measure(together, dtype, contenders, gpu)
            except torch.AcceleratorError as error:  # The device is lost to this process.
                fault = Failure("fault", f"during {name}: {first_line(error)}")
        if fault is not None:
            results = [Result(w, {each.name: fault for each in contenders}) for w in together]
        progress.advance(task)
        return results

    with progress_bar() as progress:
        steps = host + len(workloads) + len(comparisons)
        task = progress.add_task("host figures" if host else "", total=steps)
        if host:  # First, while every length is still new.
            figures = measure_host(HOST_PLAN, dtype, [TILEWAVE, TILEWAVE_ENABLED, *peers], gpu)
            report["host"] = host_section(HOST_PLAN, figures)
            progress.advance(task)
        results = []
        for workload in workloads:
            contenders = _contenders(workload, peers, deterministic=deterministic)
            results += measured(measure_throughput, [workload], contenders)
        for comparison in comparisons:
            contenders = options.contenders_in(comparison, packed_peers)
            rows = option_rows(measured(options.measure_comparison, comparison, contenders))
            report.setdefault("options", []).extend(rows)

    plain = [result for result in results if not _is_feature(result.workload)]
    report |= throughput_section(plain, [peer.name for peer in peers])
    if deterministic:
        report["deterministic"] = deterministic_section(plain)
    if features := [feature_row(result) for result in results if _is_feature(result.workload)]:
        report["features"] = features
    return report
