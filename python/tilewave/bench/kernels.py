"""The benchmark of a kernel beside one peer, which a row of `kernel_table.py` describes."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from statistics import geometric_mean

import torch
from rich.console import Console

from tilewave._commands.terminal import CommandError, figures_table, progress_bar
from tilewave.bench import flags, output
from tilewave.bench.bursts import Bursts, timing
from tilewave.bench.failures import Failure, WrongResultError, attempt
from tilewave.bench.gpu import Gpu
from tilewave.bench.output import Json
from tilewave.bench.turns import take_turns

Shape = tuple[int, ...]
# By contender's name: the peer, then "tilewave", then any others. All must give the peer's result.
Calls = dict[str, Callable[[], torch.Tensor]]

_BURSTS = Bursts(rounds=7)
_SUSTAINED_TURN_SECONDS = 0.08
_MOST_CALLS = 400


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """`tilewave bench NAME` times every shape in every layout."""

    name: str
    summary: str
    dims: Sequence[str]  # The names of a shape's sizes.
    shapes: Sequence[Shape]
    layouts: Sequence[str]
    calls: Callable[[Shape, str, torch.dtype, torch.device], Calls]
    served: Callable[[], int]  # Its counter in `tilewave.stats()`.
    unit: str  # "TFLOP/s" or "GB/s".
    work: Callable[[Shape], float]  # Of a call, in that unit times seconds.
    # For a layout whose calls do a multiple of `work`.
    multiples: Mapping[str, float] = field(default_factory=dict)
    usual_rate: float  # In that unit. It sets the number of calls in a sustained turn.
    # More columns: by how much the first contender is slower than the second.
    costs: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Make `parser` this benchmark's."""
        parser.description = f"Time each shape in these layouts: {', '.join(self.layouts)}."
        flags.add_shape(parser, self.dims, example=self.shapes[0])
        flags.add_dtype(parser)
        parser.add_argument(
            "--sustained",
            action="store_true",
            help="take long turns with no rest, at the power limit",
        )

    def run(self, arguments: argparse.Namespace) -> int:
        """Measure and report."""
        output.check_files(arguments)
        flags.need_hopper()
        gpu, cases = Gpu(), []
        shapes = arguments.shape or self.shapes
        with progress_bar(len(shapes) * len(self.layouts)) as begin:
            for shape, layout in product(shapes, self.layouts):
                begin(label := f"{flags.shape_text(shape)}, {layout}")
                case = attempt(partial(self._measure, gpu, shape, layout, arguments))
                if isinstance(case, Failure):
                    raise CommandError(f"at {label}: {case.reason}")
                cases.append(case)
        means = {"speed_up": geometric_mean(case["speed_up"] for case in cases)}
        for key in (f"{name}_cost" for name in self.costs):
            means[key] = geometric_mean(1 + case[key] for case in cases) - 1
        report = output.report_header(self.name) | {
            "dtype": arguments.dtype,
            "sustained": arguments.sustained,
            "cases": cases,
            "geometric_mean": means,
        }
        output.publish(report, arguments, self._print)
        return 0

    def check(self, calls: Calls) -> None:
        """Raises unless all give the peer's result, and "tilewave" ran on our kernel."""
        peer, *others = calls
        expected = calls[peer]()
        for name in others:
            served = self.served()
            if not is_close(calls[name](), expected):
                raise WrongResultError(f"the result of {name!r} differs from {peer}'s")
            if name == "tilewave" and self.served() == served:
                raise RuntimeError("tilewave's kernel did not serve the call")

    def _work(self, shape: Shape, layout: str) -> float:
        return self.work(shape) * self.multiples.get(layout, 1)

    def _measure(self, gpu: Gpu, shape: Shape, layout: str, arguments: argparse.Namespace) -> Json:
        calls = self.calls(shape, layout, flags.DTYPES[arguments.dtype], gpu.device)
        self.check(calls)
        bursts = _BURSTS
        if arguments.sustained:
            count = int(_SUSTAINED_TURN_SECONDS * self.usual_rate / self._work(shape, layout))
            count = max(bursts.calls, min(_MOST_CALLS, count))
            bursts = bursts._replace(calls=count, rest_seconds=0)
        turns = {name: partial(bursts.turn, gpu, call) for name, call in calls.items()}
        samples = take_turns(turns, rounds=bursts.rounds, seed=f"{shape} {layout}")
        ms = {name: timing(samples[name])["ms"] for name in calls}
        return {
            **dict(zip(self.dims, shape, strict=True)),
            "layout": layout,
            "ms": ms,
            "speed_up": ms[next(iter(calls))] / ms["tilewave"],
            **{f"{name}_cost": ms[a] / ms[b] - 1 for name, (a, b) in self.costs.items()},
        }

    def _print(self, report: Json, console: Console) -> None:
        def ratios(figures: Json) -> list[str]:
            costs = (f"{figures[f'{name}_cost']:+.1%}" for name in self.costs)
            return [f"{figures['speed_up']:.3f}x", *costs]

        pace = "sustained" if report["sustained"] else "in bursts"
        console.print(f"{report['environment']['gpu']}; {report['dtype']}; {self.unit} {pace}\n")
        names = list(report["cases"][0]["ms"])[:2]
        table = figures_table(" x ".join(self.dims), "layout", *names, "speed-up", *self.costs)
        for case in report["cases"]:
            shape = tuple(case[dim] for dim in self.dims)
            work = self._work(shape, case["layout"])
            rates = (f"{work / case['ms'][name] * 1e3:.0f}" for name in names)
            table.add_row(flags.shape_text(shape), case["layout"], *rates, *ratios(case))
        table.add_row("geometric mean", "", "", "", *ratios(report["geometric_mean"]))
        console.print(table)


def is_close(result: torch.Tensor, expected: torch.Tensor, roundings: int = 1) -> bool:
    """Whether two results differ by no more than the rounding of each."""
    error = torch.linalg.vector_norm(result - expected, dtype=torch.float32)
    size = torch.linalg.vector_norm(expected, dtype=torch.float32)
    return bool(error <= roundings * torch.finfo(result.dtype).eps * size)
