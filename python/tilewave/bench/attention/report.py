"""Adds the ratios and their means to the rows that were measured."""

from collections.abc import Sequence
from statistics import geometric_mean

from tilewave.bench.contenders import (
    FLASH_ATTENTION_2,
    PYTORCH_DEFAULT,
    TILEWAVE,
    TILEWAVE_DETERMINISTIC,
)
from tilewave.bench.output import Json
from tilewave.bench.workloads import DIRECTIONS

PARTS = (*DIRECTIONS, "sum")


def throughput_section(rows: Sequence[Json], peers: Sequence[str]) -> Json:
    """The rows, and the speed-ups over each peer and over the best, with their means."""
    for row in rows:
        ours = row["results"][TILEWAVE.name]
        row["speed_up"] = {
            peer: parts for peer in peers if (parts := _ratios(row["results"][peer], ours))
        }
    means = {}
    for peer in peers:
        if ratios := [row["speed_up"][peer] for row in rows if peer in row["speed_up"]]:
            means[peer] = {"workloads": len(ratios)} | {
                direction: geometric_mean(ratio[direction] for ratio in ratios)
                for direction in DIRECTIONS
            }
    return _best_peer_section(rows, peers, DIRECTIONS) | {"geometric_mean_speed_up": means}


def sustained_section(rows: Sequence[Json], peers: Sequence[str]) -> Json:
    """The rows, and the speed-ups over the best peer. After a fault, a row has no power."""
    return _best_peer_section([{"watts": None} | row for row in rows], peers, ["sum"])


def unusual_section(rows: Sequence[Json], peers: Sequence[str]) -> Json:
    """The rows, and the speed-ups over PyTorch's default and over the best peer in each pass."""
    return _best_peer_section([feature_row(row) for row in rows], peers, DIRECTIONS)


def _best_peer_section(rows: Sequence[Json], peers: Sequence[str], timed: Sequence[str]) -> Json:
    rows = [row | _against_best(row["results"], peers, timed) for row in rows]
    covered = [row for row in rows if row["over_best_peer"]]
    means, lowest = {}, {}
    for part in covered[0]["over_best_peer"] if covered else ():
        ratios = [(row["over_best_peer"][part], row["name"]) for row in covered]
        means[part] = geometric_mean(ratio for ratio, _ in ratios)
        ratio, name = min(ratios)
        lowest[part] = {"speed_up": ratio, "workload": name}
    summary = {"workloads": len(covered), "geometric_mean": means, "lowest": lowest}
    return {"peers": list(peers), "workloads": rows, "over_best_peer": summary}


def _against_best(results: Json, peers: Sequence[str], timed: Sequence[str]) -> Json:
    """The fastest peer in each timed part, and our speed-ups. The sum takes each part's best."""
    ours, ran = results[TILEWAVE.name], [peer for peer in peers if results[peer]["status"] == "ok"]
    if ours["status"] != "ok" or not ran:
        return {"best_peer": {}, "over_best_peer": {}}
    best = {part: min((results[peer][part]["ms"], peer) for peer in ran) for part in timed}
    speed_up = {part: ms / ours[part]["ms"] for part, (ms, _) in best.items()}
    speed_up["sum"] = sum(ms for ms, _ in best.values()) / sum(ours[part]["ms"] for part in timed)
    names = {part: peer for part, (_, peer) in best.items()}
    return {"best_peer": names, "over_best_peer": speed_up}


def deterministic_section(rows: Sequence[Json]) -> Json:
    """The deterministic backward's speed as a share of the usual one's, where both ran."""
    speeds = {}
    for row in rows:
        results = row["results"]
        if ratios := _ratios(results[TILEWAVE.name], results[TILEWAVE_DETERMINISTIC.name]):
            speeds[row["name"]] = ratios["backward"]
    mean = geometric_mean(speeds.values()) if speeds else None
    return {"relative_speed": speeds, "geometric_mean": mean}


def feature_row(row: Json) -> Json:
    """With each contender's speed-up over PyTorch's default."""
    return row | {"speed_up_over_default": _speed_ups(row["results"], PYTORCH_DEFAULT.name)}


def option_rows(comparison: Sequence[Json]) -> list[Json]:
    """A packed workload with its speed-ups over FA2, or a baseline and its variant."""
    first, *others = comparison
    if FLASH_ATTENTION_2.name in first["results"]:
        first["speed_up_over_fa2"] = _speed_ups(first["results"], FLASH_ATTENTION_2.name)
    for row in others:
        ours, baseline = (each["results"][TILEWAVE.name] for each in (row, first))
        row |= {"baseline": first["name"], "time_over_baseline": _ratios(ours, baseline)}
    return [first, *others]


def _ratios(above: Json, below: Json) -> Json:
    """One contender's times over another's. It is empty if either has none."""
    parts = [part for part in PARTS if part in above and part in below]
    return {part: above[part]["ms"] / below[part]["ms"] for part in parts}


def _speed_ups(results: Json, standard: str) -> Json:
    ratios = {name: _ratios(results[standard], own) for name, own in results.items()}
    return {name: parts for name, parts in ratios.items() if parts and name != standard}


def total_tflops(result: Json) -> float:
    """A contender's rate over forward and backward together."""
    parts = [result[part] for part in PARTS if part in result]
    work: float = sum(part["tflops"] * part["ms"] for part in parts)
    milliseconds: float = sum(part["ms"] for part in parts)
    return work / milliseconds


def labelled_results(report: Json) -> list[tuple[str, Json]]:
    """The contenders' results for each workload and for the host figures, each with a label."""
    rows = [*report["workloads"], *report.get("features", ()), *report.get("options", ())]
    sections = [(row["name"], row["results"]) for row in rows]
    for mode in ("unusual", "sweep", "sustained"):
        rows = report[mode]["workloads"] if mode in report else []
        sections += [(f"{row['name']} ({mode})", row["results"]) for row in rows]
    if "host" in report:
        sections.append(("the host figures", report["host"]["results"]))
    return sections


def sweep_panels(section: Json) -> dict[str, list[Json]]:
    """The sweep's points for each head dim and mask, by a title."""
    panels: dict[str, list[Json]] = {}
    for row in section["workloads"]:
        title = f"Head dim {row['head_dim']}, {'causal' if row['causal'] else 'full'}"
        panels.setdefault(title, []).append(row)
    return panels
