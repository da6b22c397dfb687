"""A run's results as a JSON document."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from tilewave.bench.attention.host import HostFigures, HostPlan
from tilewave.bench.attention.sustained import Steady, SustainedResult
from tilewave.bench.attention.throughput import Result
from tilewave.bench.contenders import (
    FLASH_ATTENTION_2,
    PYTORCH_DEFAULT,
    TILEWAVE,
    TILEWAVE_DETERMINISTIC,
)
from tilewave.bench.failures import Failure
from tilewave.bench.output import Json
from tilewave.bench.workloads import DIRECTIONS, Workload

PARTS = (*DIRECTIONS, "sum")


def throughput_section(results: Sequence[Result], peers: Sequence[str]) -> Json:
    """Each workload's figures, and the speed-ups over each peer and over the best, with means."""
    rows = [_workload_row(result, peers) for result in results]
    means = {}
    for peer in peers:
        if ratios := [row["speed_up"][peer] for row in rows if peer in row["speed_up"]]:
            means[peer] = {"workloads": len(ratios)} | {
                direction: statistics.geometric_mean(ratio[direction] for ratio in ratios)
                for direction in DIRECTIONS
            }
    return {
        "peers": list(peers),
        "workloads": rows,
        "geometric_mean_speed_up": means,
        "over_best_peer": _summary(rows),
    }


def sustained_section(results: Sequence[SustainedResult], peers: Sequence[str]) -> Json:
    """Each workload's steady times, and the speed-ups over the best peer."""
    rows = [_sustained_row(result, peers) for result in results]
    return {"peers": list(peers), "workloads": rows, "over_best_peer": _summary(rows)}


def total_tflops(figures: Json) -> float:
    """A contender's rate over forward and backward together."""
    parts = [figures[part] for part in PARTS if part in figures]
    work: float = sum(part["tflops"] * part["ms"] for part in parts)
    milliseconds: float = sum(part["ms"] for part in parts)
    return work / milliseconds


def _against_best(figures: Json, peers: Sequence[str], timed: Sequence[str]) -> Json:
    """The fastest peer in each timed part, and our speed-ups. The sum takes each part's best."""
    ours, ran = figures[TILEWAVE.name], [peer for peer in peers if figures[peer]["status"] == "ok"]
    if ours["status"] != "ok" or not ran:
        return {"best_peer": {}, "over_best_peer": {}}
    best = {part: min((figures[peer][part]["ms"], peer) for peer in ran) for part in timed}
    speed_up = {part: ms / ours[part]["ms"] for part, (ms, _) in best.items()}
    speed_up["sum"] = sum(ms for ms, _ in best.values()) / sum(ours[part]["ms"] for part in timed)
    names = {part: peer for part, (_, peer) in best.items()}
    return {"best_peer": names, "over_best_peer": speed_up}


def _summary(rows: Sequence[Json]) -> Json:
    """The mean and the lowest of the speed-ups over the best peer, where there are any."""
    covered = [row for row in rows if row["over_best_peer"]]
    means, lowest = {}, {}
    for part in covered[0]["over_best_peer"] if covered else ():
        ratios = [(row["over_best_peer"][part], row["name"]) for row in covered]
        means[part] = statistics.geometric_mean(ratio for ratio, _ in ratios)
        ratio, name = min(ratios)
        lowest[part] = {"speed_up": ratio, "workload": name}
    return {"workloads": len(covered), "geometric_mean": means, "lowest": lowest}


def _sustained_row(result: SustainedResult, peers: Sequence[str]) -> Json:
    figures = {
        name: asdict(outcome) if isinstance(outcome, Failure) else _steady(outcome, result.workload)
        for name, outcome in result.outcomes.items()
    }
    measured = {"results": figures, "watts": result.watts}
    return asdict(result.workload) | measured | _against_best(figures, peers, ["sum"])


def _steady(steady: Steady, workload: Workload) -> Json:
    return {
        "status": "ok",
        "sum": {
            "ms": steady.seconds * 1e3,
            "tflops": sum(map(workload.flops, DIRECTIONS)) / steady.seconds / 1e12,
            "host_bound": steady.host_bound,
        },
        "stretch_ms": [seconds * 1e3 for seconds in steady.stretch_seconds],
        "sm_mhz": steady.sm_mhz,
    }


def deterministic_section(results: Sequence[Result]) -> Json:
    """The deterministic backward's speed as a share of the usual one's, where both ran."""
    speeds = {}
    for result in results:
        usual = result.outcomes[TILEWAVE.name]
        deterministic = result.outcomes[TILEWAVE_DETERMINISTIC.name]
        if not isinstance(usual, Failure) and not isinstance(deterministic, Failure):
            ratio = usual["backward"].seconds / deterministic["backward"].seconds
            speeds[result.workload.name] = ratio
    mean = statistics.geometric_mean(speeds.values()) if speeds else None
    return {"relative_speed": speeds, "geometric_mean": mean}


def feature_row(result: Result) -> Json:
    """A feature workload's times, and each contender's speed-up over PyTorch's default."""
    figures = _times(result)
    speed_up = _speed_ups(figures, PYTORCH_DEFAULT.name)
    return asdict(result.workload) | {"results": figures, "speed_up_over_default": speed_up}


def option_rows(comparison: Sequence[Result]) -> list[Json]:
    """A packed workload with its speed-ups over FA2, or a baseline and its variant."""
    rows = [asdict(result.workload) | {"results": _times(result)} for result in comparison]
    first, *others = rows
    if FLASH_ATTENTION_2.name in first["results"]:
        first["speed_up_over_fa2"] = _speed_ups(first["results"], FLASH_ATTENTION_2.name)
    for row in others:
        ours, baseline = (each["results"][TILEWAVE.name] for each in (row, first))
        row |= {"baseline": first["name"], "time_over_baseline": _ratios(ours, baseline)}
    return rows


def _times(result: Result) -> Json:
    figures: Json = {}
    for name, outcome in result.outcomes.items():
        if isinstance(outcome, Failure):
            figures[name] = asdict(outcome)
            continue
        figures[name] = {"status": "ok", "relative_error": result.errors[name]}
        for direction, timing in outcome.items():
            figures[name][direction] = {"ms": timing.seconds * 1e3, "host_bound": timing.host_bound}
        figures[name]["sum"] = {"ms": sum(timing.seconds for timing in outcome.values()) * 1e3}
        if name in result.peak_bytes:
            figures[name]["peak_bytes"] = result.peak_bytes[name]
    return figures


def _ratios(above: Json, below: Json) -> Json:
    """One contender's times over another's. It is empty if either has none."""
    parts = [part for part in PARTS if part in above and part in below]
    return {part: above[part]["ms"] / below[part]["ms"] for part in parts}


def _speed_ups(figures: Json, standard: str) -> Json:
    ratios = {name: _ratios(figures[standard], own) for name, own in figures.items()}
    return {name: parts for name, parts in ratios.items() if parts and name != standard}


def host_section(plan: HostPlan, outcomes: Mapping[str, HostFigures | Failure]) -> Json:
    """The host-side figures, with the shape that they were taken at."""
    shape = asdict(plan.shape)
    return {
        "shape": {key: shape[key] for key in ("batch", "heads", "kv_heads", "head_dim", "causal")},
        "new_lengths": list(plan.new_lengths),
        "call_length": plan.call_length,
        "memory_lengths": list(plan.memory_lengths),
        "results": {name: {"status": "ok"} | asdict(outcome) for name, outcome in outcomes.items()},
    }


def labelled_results(report: Json) -> list[tuple[str, Json]]:
    """The contenders' results for each workload and for the host figures, each with a label."""
    rows = [*report["workloads"], *report.get("features", ()), *report.get("options", ())]
    sections = [(row["name"], row["results"]) for row in rows]
    for mode in ("sweep", "sustained"):
        rows = report[mode]["workloads"] if mode in report else []
        sections += [(f"{row['name']} ({mode})", row["results"]) for row in rows]
    if "host" in report:
        sections.append(("the host figures", report["host"]["results"]))
    return sections


def _workload_row(result: Result, peers: Sequence[str]) -> Json:
    figures: Json = {}
    for name, outcome in result.outcomes.items():
        if isinstance(outcome, Failure):
            figures[name] = asdict(outcome)
            continue
        figures[name] = {"status": "ok"} | {
            direction: {
                "ms": timing.seconds * 1e3,
                "tflops": result.workload.flops(direction) / timing.seconds / 1e12,
                "host_bound": timing.host_bound,
            }
            for direction, timing in outcome.items()
        }
    speed_up = {
        peer: {
            direction: figures[peer][direction]["ms"] / figures[TILEWAVE.name][direction]["ms"]
            for direction in DIRECTIONS
        }
        for peer in peers
        if figures[peer]["status"] == figures[TILEWAVE.name]["status"] == "ok"
    }
    measured = {"results": figures, "speed_up": speed_up}
    return asdict(result.workload) | measured | _against_best(figures, peers, DIRECTIONS)


def sweep_panels(section: Json) -> dict[str, list[Json]]:
    """The sweep's points for each head dim and mask, by a title."""
    panels: dict[str, list[Json]] = {}
    for row in section["workloads"]:
        title = f"Head dim {row['head_dim']}, {'causal' if row['causal'] else 'full'}"
        panels.setdefault(title, []).append(row)
    return panels
