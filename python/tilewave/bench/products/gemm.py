"""`tilewave bench gemm`: the product alone, beside cuBLAS."""

import argparse
import random
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from rich.console import Console

import tilewave
from tilewave._commands.terminal import CommandError, figures_table, progress_bar
from tilewave._library import ops
from tilewave.bench import output
from tilewave.bench.failures import Failure
from tilewave.bench.gpu import REST_SECONDS, Gpu, summarize
from tilewave.bench.products import shapes
from tilewave.bench.products.shapes import Sizes
from tilewave.bench.turns import take_turns
from tilewave.distributed._model import Shape, even_plan

_ROUNDS = 7
_CALLS_PER_TURN = 5
_SIGNALLED_BANDS = 4
_COSTS = ("bands_cost", "signals_cost")
_SUSTAINED_FLOPS_PER_TURN = 5e13  # About 80 ms.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` the GEMM benchmark's."""
    parser.description = "Time tilewave.gemm beside cuBLAS, in the three layouts of a linear layer."
    shapes.add_flags(parser)
    parser.add_argument(
        "--sustained", action="store_true", help="take long turns with no rest, at the power limit"
    )
    output.add_json_flag(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Measure and report."""
    output.check_writable(arguments.json)
    shapes.need_hopper()
    gpu, dtype = Gpu(), shapes.DTYPES[arguments.dtype]
    cases = [
        (s, name) for s in arguments.shape or shapes.standard_sizes() for name in shapes.LAYOUTS
    ]
    results = []
    with progress_bar() as progress:
        task = progress.add_task("", total=len(cases))
        for sizes, layout in cases:
            progress.update(task, description=str(sizes), refresh=True)
            try:
                results.append(_measure(gpu, sizes, layout, dtype, arguments.sustained))
            except torch.OutOfMemoryError as error:
                raise CommandError(f"the GPU ran out of memory at {sizes}") from error
            progress.advance(task)
    report = {
        **output.report_header("gemm", gpu.describe()),
        "dtype": arguments.dtype,
        "sustained": arguments.sustained,
        "cases": results,
        "geometric_mean": {
            "speed_up": geometric_mean(case["speed_up"] for case in results),
            **{key: geometric_mean(1 + case[key] for case in results) - 1 for key in _COSTS},
        },
    }
    with output.saving_json(report, arguments.json):
        print_report(report, output.console_beside(arguments.json))
    return 0


def _measure(
    gpu: Gpu, sizes: Sizes, layout: str, dtype: torch.dtype, sustained: bool
) -> dict[str, Any]:
    a, b = shapes.operands(sizes, layout, dtype)
    ends = even_plan(Shape("all_reduce", 1, *sizes), _SIGNALLED_BANDS, 2).band_ends
    words = torch.zeros(32, dtype=torch.int32, device=a.device)
    calls: dict[str, Callable[[], torch.Tensor]] = {
        "cuBLAS": partial(torch.mm, a, b),
        "tilewave": partial(tilewave.gemm, a, b),
        "in bands": partial(ops._banded_gemm, a, b, ends),
        "signalling": partial(ops._banded_gemm, a, b, ends, words),
    }
    expected, served = calls["cuBLAS"](), tilewave.stats()["gemm"]["served"]
    if not all(shapes.is_close(calls[name](), expected) for name in list(calls)[1:]):
        raise CommandError(f"tilewave's result for {sizes}, {layout}, is wrong")
    if tilewave.stats()["gemm"]["served"] != served + 1:
        raise CommandError(f"tilewave did not serve {sizes}, {layout}")
    del expected

    count = _CALLS_PER_TURN
    if sustained:
        count = min(400, max(count, int(_SUSTAINED_FLOPS_PER_TURN / sizes.flops)))
    samples = take_turns(
        {name: partial(gpu.device_times, call, count) for name, call in calls.items()},
        rounds=_ROUNDS,
        rest=partial(gpu.rest, 0 if sustained else REST_SECONDS),
        rng=random.Random(str((sizes, layout))),
    )
    ms = {}
    for name, outcome in samples.items():
        if isinstance(outcome, Failure):
            raise CommandError(f"{name} failed at {sizes}, {layout}: {outcome.reason}")
        ms[name] = summarize(outcome).seconds * 1e3
    return {
        **sizes._asdict(),
        "layout": layout,
        "ms": ms,
        "speed_up": ms["cuBLAS"] / ms["tilewave"],
        "bands_cost": ms["in bands"] / ms["tilewave"] - 1,
        "signals_cost": ms["signalling"] / ms["in bands"] - 1,
    }


def _ratios(figures: dict[str, Any]) -> list[str]:
    return [f"{figures['speed_up']:.3f}x", *(f"{figures[key]:+.1%}" for key in _COSTS)]


def print_report(report: dict[str, Any], console: Console) -> None:
    """As a table."""
    pace = "sustained" if report["sustained"] else "in bursts"
    console.print(f"{report['environment']['gpu']}; {report['dtype']}; TFLOP/s {pace}\n")
    table = figures_table(
        "m x n x k", "layout", "cuBLAS", "tilewave", "speed-up", "bands", "signals"
    )
    for case in report["cases"]:
        sizes = Sizes(case["m"], case["n"], case["k"])
        rates = (f"{sizes.flops / case['ms'][name] / 1e9:.0f}" for name in ("cuBLAS", "tilewave"))
        table.add_row(str(sizes), case["layout"], *rates, *_ratios(case))
    table.add_row("geometric mean", "", "", "", *_ratios(report["geometric_mean"]))
    console.print(table)
