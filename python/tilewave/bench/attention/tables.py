"""The JSON report, as tables for the terminal."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rich.console import Console

from tilewave._commands.terminal import Row
from tilewave.bench.attention.report import PARTS, labelled_results, sweep_panels, total_tflops
from tilewave.bench.contenders import TILEWAVE, TILEWAVE_DETERMINISTIC
from tilewave.bench.output import Json
from tilewave.bench.tables import bold, cell, contender_rows, print_environment, print_table
from tilewave.bench.workloads import DIRECTIONS

_OVER_BEST_PEER = "TFLOP/s of the sum, and speed-ups over the best peer"


def print_report(report: Json, console: Console) -> None:
    """Print the machine, the tables, and a note for each figure that is missing or in doubt."""
    environment = report["environment"]
    print_environment(console, f"{environment['gpu']}, {report['dtype']}", environment)
    if report["workloads"]:
        for direction in DIRECTIONS:
            _print_direction(console, report, direction)
        title = f"Forward plus backward: {_OVER_BEST_PEER}"
        _print_over_best_peer(console, title, report, _rate, PARTS, PARTS)
    if "sweep" in report:
        _print_sweep(console, report["sweep"])
    if "sustained" in report:
        _print_sustained(console, report["sustained"])
    if "deterministic" in report:
        _print_deterministic(console, report["workloads"], report["deterministic"])
    if "features" in report:
        title = "Features: ms, and the sum's speed-up over PyTorch's default"
        _print_contenders(console, title, report["features"], "speed_up_over_default")
    if "unusual" in report:
        _print_unusual(console, report["unusual"])
    if "options" in report:
        _print_options(console, report["options"])
    if "host" in report:
        _print_host(console, report["host"])
    console.print()
    for note in _notes(report):
        console.print(note, soft_wrap=True)


def _rate(result: Json, direction: str | None = None) -> str:
    """TFLOP/s to three digits, in one direction or over both."""
    tflops = result[direction]["tflops"] if direction else total_tflops(result)
    return f"{tflops:.0f}" if tflops >= 100 else f"{tflops:.3g}"


def _ms(result: Json, part: str) -> str:
    return cell(result.get(part, {}).get("ms"), "{:.3f}")


def _figures(row: Json, names: Sequence[str], text: Callable[[Json], str]) -> list[str]:
    """Each of these contenders' figure, or its status."""
    results = (row["results"][name] for name in names)
    return [text(result) if result["status"] == "ok" else result["status"] for result in results]


def _speed_ups(by_part: Json, parts: Sequence[str] = PARTS) -> list[str]:
    return [cell(by_part.get(part), "{:.3f}x") for part in parts]


def _print_direction(console: Console, report: Json, direction: str) -> None:
    peers = report["peers"]
    names, rate = [TILEWAVE.name, *peers], partial(_rate, direction=direction)

    def ratios(by_peer: Json) -> list[str]:
        return [cell(by_peer.get(peer, {}).get(direction), "{:.2f}x") for peer in peers]

    rows = [
        [row["name"], *_figures(row, names, rate), *ratios(row["speed_up"])]
        for row in report["workloads"]
    ]
    means = bold("geometric mean", *[""] * len(names), *ratios(report["geometric_mean_speed_up"]))
    title = f"{direction.capitalize()}: TFLOP/s, and tilewave's speed-up"
    print_table(console, title, ["Workload", *names, *(f"vs {p}" for p in peers)], [*rows, means])


def _print_over_best_peer(
    console: Console,
    title: str,
    section: Json,
    text: Callable[[Json], str],
    parts: Sequence[str],
    headings: Sequence[str],
) -> None:
    names = [TILEWAVE.name, *section["peers"]]
    rows = [
        [row["name"], *_figures(row, names, text), *_speed_ups(row["over_best_peer"], parts)]
        for row in section["workloads"]
    ]
    means = _speed_ups(section["over_best_peer"]["geometric_mean"], parts)
    last = bold("geometric mean", *[""] * len(names), *means)
    print_table(console, title, ["Workload", *names, *headings], [*rows, last])
    _print_coverage(console, section)


def _print_coverage(console: Console, section: Json) -> None:
    covered, total = section["over_best_peer"]["workloads"], len(section["workloads"])
    if covered < total:
        console.print(f"The figures against the best peer cover {covered} of {total} workloads.")


def _print_sweep(console: Console, section: Json) -> None:
    names, summary = [TILEWAVE.name, *section["peers"]], section["over_best_peer"]
    for title, points in sweep_panels(section).items():
        rows = [
            [f"{row['q_len']:,}", *_figures(row, names, _rate), *_speed_ups(row["over_best_peer"])]
            for row in points
        ]
        print_table(console, f"{title}: {_OVER_BEST_PEER}", ["Length", *names, *PARTS], rows)
    rows = [
        [part, f"{summary['geometric_mean'][part]:.3f}x", f"{at['speed_up']:.3f}x", at["workload"]]
        for part, at in summary["lowest"].items()
    ]
    title = "The whole sweep: speed-ups over the best peer"
    print_table(console, title, ["Part", "geometric mean", "lowest", "at"], rows)
    _print_coverage(console, section)


def _print_sustained(console: Console, section: Json) -> None:
    title = "Sustained: ms of forward plus backward, and the speed-up over the best peer"
    _print_over_best_peer(console, title, section, partial(_ms, part="sum"), ["sum"], ["speed-up"])
    names = [TILEWAVE.name, *section["peers"]]
    readings = {
        row["name"]: [*(row["results"][name].get("sm_mhz") for name in names), row["watts"]]
        for row in section["workloads"]
    }
    if any(map(any, readings.values())):
        rows = ([name, *(cell(x, "{:.0f}") for x in own)] for name, own in readings.items())
        title = "Sustained: SM clock in MHz, and power"
        print_table(console, title, ["Workload", *names, "W"], rows)


def _print_deterministic(console: Console, workloads: Sequence[Json], section: Json) -> None:
    names, ms = [TILEWAVE.name, TILEWAVE_DETERMINISTIC.name], partial(_ms, part="backward")
    kept = section["relative_speed"]
    rows = [
        [row["name"], *_figures(row, names, ms), cell(kept.get(row["name"]), "{:.1%}")]
        for row in workloads
    ]
    mean = bold("geometric mean", "", "", cell(section["geometric_mean"], "{:.1%}"))
    title = "tilewave's backward, usual and deterministic, ms"
    print_table(console, title, ["Workload", "usual", "deterministic", "speed kept"], [*rows, mean])


def _print_contenders(
    console: Console, title: str, workloads: Sequence[Json], key: str, *, memory: bool = False
) -> None:
    def cells(speed_ups: Json, name: str, result: Json) -> Iterator[str]:
        yield from (_ms(result, part) for part in PARTS)
        yield cell(speed_ups.get(name, {}).get("sum"), "{:.2f}x")
        yield f"{result['relative_error']:.1e}"
        if memory:
            yield f"{result['peak_bytes'] / 2**20:.0f}"

    rows: list[Row] = []
    for row in workloads:
        rows += [bold(row["name"]), *contender_rows(row["results"], partial(cells, row[key]), "  ")]
    print_table(console, title, ["Workload", *PARTS, "speed-up", "error", *["MiB"] * memory], rows)


def _print_unusual(console: Console, section: Json) -> None:
    title = "Unusual calls: ms, the sum's speed-up over PyTorch's default, and peak memory"
    _print_contenders(console, title, section["workloads"], "speed_up_over_default", memory=True)
    title = "Unusual calls: ms of the sum, and speed-ups over the best peer"
    _print_over_best_peer(console, title, section, partial(_ms, part="sum"), PARTS, PARTS)


def _print_options(console: Console, workloads: Sequence[Json]) -> None:
    def cells(row: Json) -> Iterator[str]:
        yield f"  {row['name']}" if "baseline" in row else row["name"]
        for part in PARTS:
            yield from _figures(row, [TILEWAVE.name], partial(_ms, part=part))
        yield from (f"{share:.1%}" for share in row.get("time_over_baseline", {}).values())

    title = "Packed: ms, the sum's speed-up over FA2, and peak memory"
    packed = [row for row in workloads if row["lengths"]]
    _print_contenders(console, title, packed, "speed_up_over_fa2", memory=True)
    title = "Options: tilewave's ms, and their share of the row above"
    rows = [list(cells(row)) for row in workloads if not row["lengths"]]
    print_table(console, title, ["Workload", *PARTS, *PARTS], rows)


def _print_host(console: Console, host: Json) -> None:
    def times(_name: str, result: Json) -> Iterator[str]:
        yield f"{result['new_length_ms']:.2f} ms"
        yield f"{result['repeated_length_ms']:.2f} ms"
        yield f"{result['new_over_repeated']:.3f}x"
        yield f"{result['forward_call_us']:.1f} us"
        yield "yes" if result["waits_for_device"] else "no"

    def memory(_name: str, result: Json) -> Iterator[str]:
        return (f"{size / 2**20:.1f}" for size in result["peak_bytes"].values())

    span = f"{min(host['new_lengths']):,} to {max(host['new_lengths']):,}"
    title = f"Forward and backward at {span} tokens, and the host's time in a forward call"
    columns = ["Contender", "new length", "repeated", "ratio", "call", "waits for GPU"]
    print_table(console, title, columns, contender_rows(host["results"], times))
    title = "Peak memory of forward and backward beyond the inputs, MiB"
    columns = ["Contender", *(f"{length:,} tokens" for length in host["memory_lengths"])]
    print_table(console, title, columns, contender_rows(host["results"], memory))


def _notes(report: Json) -> Iterator[str]:
    if report["peers"] or "options" in report:
        yield "FA2 and FA3 are FlashAttention-2 and FlashAttention-3."
    for name, reason in report["missing_peers"].items():
        yield f"{name} is left out, as it did not import: {reason}"
    total = len(report["workloads"])
    for peer, mean in report["geometric_mean_speed_up"].items():
        if mean["workloads"] < total:
            yield f"The means against {peer} cover {mean['workloads']} of {total} workloads."
    for label, results in labelled_results(report):
        for name, result in results.items():
            if result["status"] != "ok":
                yield f"{label}, {name}: {result['status']}: {result['reason']}"
            elif any(result.get(part, {}).get("host_bound") for part in PARTS):
                yield f"{label}, {name}: the host never got ahead, so its time may be counted too."
