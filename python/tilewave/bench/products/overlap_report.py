"""The table and the plot of `tilewave bench overlap`."""

from pathlib import Path

from rich.console import Console

from tilewave._commands.terminal import figures_table
from tilewave.bench import output
from tilewave.bench.output import Json
from tilewave.bench.products.shapes import Sizes
from tilewave.distributed._model import Plan

_TIMES = {
    "cuBLAS": "cublas_us",
    "GEMM": "gemm_us",
    "link": "collective_us",
    "baseline": "baseline_us",
    "chunked": "chunked_us",
    "async TP": "async_tp_us",
    "tilewave": "overlapped_us",
}


def _place(report: Json) -> str:
    gpu = report["environment"]["gpu"]
    if report["link"] == "host":
        return f"One {gpu}, sending to pinned host memory"
    return f"{report['ranks']} x {gpu}"


def _sizes(case: Json) -> str:
    return str(Sizes(case["m"], case["n"], case["k"]))


def _plan_lines(case: Json) -> list[str]:
    plan = "the baseline" if case["plan"] is None else Plan(**case["plan"])
    lines = [f"{_sizes(case)}: {plan} ({case['why']})"]
    if (search := case.get("exhaustive")) is not None:
        loss = search["predicted_plan_us"] / search["best_us"] - 1
        lines += [
            f"  The model's choice, {Plan(**search['predicted_plan'])}: predicted "
            f"{search['model_us']:.0f} us, took {search['predicted_plan_us']:.0f} us, {loss:.1%} "
            "over the best.",
            f"  The best beside {search['plans']} others, {Plan(**search['best_plan'])}: "
            f"{search['best_us']:.0f} us.",
        ]
    return lines


def print_report(report: Json, console: Console) -> None:
    """A table for each collective, and under it each shape's plan."""
    console.print(f"{_place(report)}; {report['dtype']}; times in microseconds")
    for collective in dict.fromkeys(case["collective"] for case in report["cases"]):
        cases = [case for case in report["cases"] if case["collective"] == collective]
        label = "send" if report["link"] == "host" else collective
        columns = {
            name: key for name, key in _TIMES.items() if any(case.get(key) for case in cases)
        }
        table = figures_table(label, *columns, "speed-up", "ceiling")
        for case in cases:
            times = ("-" if case[key] is None else f"{case[key]:.0f}" for key in columns.values())
            table.add_row(
                _sizes(case), *times, f"{case['speed_up']:.3f}x", f"{case['ceiling']:.2f}x"
            )
        console.print("", table, "")
        for case in cases:
            console.print("\n".join(_plan_lines(case)))
        if report["link"] != "host":
            for why in dict.fromkeys(filter(None, (case.get("why_no_async_tp") for case in cases))):
                console.print(f"PyTorch's async TP was not timed: {why}.")


def plot_curves(report: Json, path: Path) -> None:
    """Bandwidth by size, for each collective and each cap on NCCL's SMs."""
    curves = report["curves"]
    with output.drawing(path, _place(report), (2 + 4 * len(curves), 4), dpi=150) as figure:
        panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
        for axes, (collective, by_cap) in zip(panels, curves.items(), strict=True):
            for cap, curve in by_cap.items():
                points, label = curve["points"], f"{cap} SMs, drag {curve['drag_percent']}%"
                axes.plot(
                    [size / 2**20 for size, _ in points],
                    [size / ns for size, ns in points],
                    marker=".",
                    label=label if int(cap) else "NCCL's own choice",
                )
            axes.set_xscale("log", base=2)
            axes.set_xlabel("MiB on each rank")
            axes.set_title("" if report["link"] == "host" else collective)
            axes.grid(alpha=0.3)
            axes.legend()
        panels[0].set_ylim(bottom=0)
        panels[0].set_ylabel("GB/s (a rank's buffer over the time)")
