"""The JSON report, as tables for the terminal."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from tilewave._commands.terminal import figures_table
from tilewave.bench.attention import best_peer_tables
from tilewave.bench.attention.report import PARTS, labelled_results
from tilewave.bench.contenders import TILEWAVE, TILEWAVE_DETERMINISTIC
from tilewave.bench.output import Json
from tilewave.bench.workloads import DIRECTIONS


def print_report(report: Json, console: Console) -> None:
    """Print the machine, the tables, and a note for each figure that is missing or in doubt."""
    versions = dict(report["environment"])
    console.print(f"{versions.pop('gpu')}, {report['dtype']}", style="bold")
    console.print(
        ", ".join(f"{name} {version}" for name, version in versions.items()), soft_wrap=True
    )
    for direction in DIRECTIONS if report["workloads"] else ():
        console.print(f"\n{direction.capitalize()}: TFLOP/s, and tilewave's speed-up", style="bold")
        console.print(_throughput_table(report, direction))
    if report["workloads"]:
        best_peer_tables.print_workloads(report, console)
    if "sweep" in report:
        best_peer_tables.print_sweep(report["sweep"], console)
    if "sustained" in report:
        best_peer_tables.print_sustained(report["sustained"], console)
    if "deterministic" in report:
        console.print("\ntilewave's backward, usual and deterministic, ms", style="bold")
        console.print(_deterministic_table(report))
    if features := report.get("features"):
        console.print("\nFeatures: ms, and the sum's speed-up over PyTorch's default", style="bold")
        console.print(_contenders_table(features, "speed_up_over_default"))
    if options := report.get("options"):
        console.print("\nPacked: ms, the sum's speed-up over FA2, and peak memory", style="bold")
        packed = [row for row in options if row["lengths"]]
        console.print(_contenders_table(packed, "speed_up_over_fa2", memory=True))
        console.print("\nOptions: tilewave's ms, and their share of the row above", style="bold")
        console.print(_options_table([row for row in options if not row["lengths"]]))
    if host := report.get("host"):
        lengths = host["new_lengths"]
        console.print(
            f"\nForward and backward at {min(lengths):,} to {max(lengths):,} tokens, "
            "and the host's time in a forward call",
            style="bold",
        )
        console.print(_host_table(host))
        console.print("\nPeak memory of forward and backward beyond the inputs, MiB", style="bold")
        console.print(_memory_table(host))
    console.print()
    if report["peers"] or "options" in report:
        console.print("FA2 and FA3 are FlashAttention-2 and FlashAttention-3.")
    for note in _notes(report):
        console.print(note, soft_wrap=True)


def _throughput_table(report: Json, direction: str) -> Table:
    peers = report["peers"]
    names = [TILEWAVE.name, *peers]

    def ratios(by_peer: Json) -> list[str]:
        return [f"{by_peer[peer][direction]:.2f}x" if peer in by_peer else "-" for peer in peers]

    def tflops(figures: Json) -> str:
        if figures["status"] != "ok":
            return str(figures["status"])
        return best_peer_tables.rate(figures[direction]["tflops"])

    table = figures_table("Workload", *names, *(f"vs {peer}" for peer in peers))
    for row in report["workloads"]:
        cells = [tflops(row["results"][name]) for name in names]
        table.add_row(row["name"], *cells, *ratios(row["speed_up"]))
    means = ratios(report["geometric_mean_speed_up"])
    table.add_row("geometric mean", *[""] * len(names), *means, style="bold")
    return table


def _milliseconds(figures: Json, part: str) -> str:
    if figures["status"] != "ok":
        return str(figures["status"])
    return f"{figures[part]['ms']:.3f}" if part in figures else "-"


def _deterministic_table(report: Json) -> Table:
    def share(speed: float | None) -> str:
        return "-" if speed is None else f"{speed:.1%}"

    section = report["deterministic"]
    table = figures_table("Workload", "usual", "deterministic", "speed kept")
    for row in report["workloads"]:
        times = [
            _milliseconds(row["results"][contender.name], "backward")
            for contender in (TILEWAVE, TILEWAVE_DETERMINISTIC)
        ]
        table.add_row(row["name"], *times, share(section["relative_speed"].get(row["name"])))
    table.add_row("geometric mean", "", "", share(section["geometric_mean"]), style="bold")
    return table


def _contenders_table(rows: list[Json], speed_ups: str, *, memory: bool = False) -> Table:
    table = figures_table("Workload", *PARTS, "speed-up", "error", *(["MiB"] if memory else []))
    for row in rows:
        table.add_row(row["name"], style="bold")
        for name, figures in row["results"].items():
            if figures["status"] != "ok":
                table.add_row(f"  {name}", figures["status"])
                continue
            speed_up = row[speed_ups].get(name)
            table.add_row(
                f"  {name}",
                *(_milliseconds(figures, part) for part in PARTS),
                f"{speed_up['sum']:.2f}x" if speed_up else "-",
                f"{figures['relative_error']:.1e}",
                *([f"{figures['peak_bytes'] / 2**20:.0f}"] if memory else []),
            )
    return table


def _options_table(rows: list[Json]) -> Table:
    table = figures_table("Workload", *PARTS, *PARTS)
    for row in rows:
        times = [_milliseconds(row["results"][TILEWAVE.name], part) for part in PARTS]
        shares = [f"{share:.1%}" for share in row.get("time_over_baseline", {}).values()]
        table.add_row(f"  {row['name']}" if "baseline" in row else row["name"], *times, *shares)
    return table


def _host_table(host: Json) -> Table:
    table = figures_table("Contender", "new length", "repeated", "ratio", "call", "waits for GPU")
    for name, figures in host["results"].items():
        if figures["status"] != "ok":
            table.add_row(name, figures["status"])
            continue
        table.add_row(
            name,
            f"{figures['new_length_ms']:.2f} ms",
            f"{figures['repeated_length_ms']:.2f} ms",
            f"{figures['new_over_repeated']:.3f}x",
            f"{figures['forward_call_us']:.1f} us",
            "yes" if figures["waits_for_device"] else "no",
        )
    return table


def _memory_table(host: Json) -> Table:
    table = figures_table("Contender", *(f"{length:,} tokens" for length in host["memory_lengths"]))
    for name, figures in host["results"].items():
        if figures["status"] == "ok":
            table.add_row(name, *(f"{size / 2**20:.1f}" for size in figures["peak_bytes"].values()))
    return table


def _notes(report: Json) -> Iterator[str]:
    for name, reason in report["missing_peers"].items():
        yield f"{name} is left out, as it did not import: {reason}"
    total = len(report["workloads"])
    for peer, mean in report["geometric_mean_speed_up"].items():
        if mean["workloads"] < total:
            yield f"The means against {peer} cover {mean['workloads']} of {total} workloads."
    for label, results in labelled_results(report):
        for name, figures in results.items():
            if figures["status"] != "ok":
                yield f"{label}, {name}: {figures['status']}: {figures['reason']}"
            elif any(figures.get(part, {}).get("host_bound") for part in PARTS):
                yield f"{label}, {name}: the host never got ahead, so its time may be counted too."
