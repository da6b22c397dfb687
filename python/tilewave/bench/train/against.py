"""`--against`: compares a run's ratios with those of an earlier report."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from tilewave._commands.terminal import CommandError
from tilewave._meter.units import printable
from tilewave.bench.output import FORMAT_VERSION, Json
from tilewave.bench.tables import cell, print_table
from tilewave.bench.train import names
from tilewave.bench.train.jobs import Job
from tilewave.bench.train.report import BENCHMARK, FUSED_KEYS, kernels_ran, ratios_by_subject

_LABELS = {"speed_up": "speed-up", "repeat_speed_up": "repeated", "memory_ratio": "memory"}
_ERRORS = "speed_up_error"
# A speed-up may fall by three standard errors, within these shares. Several jobs gain under 3%.
_LEAST_SPEED_TOLERANCE, _MOST_SPEED_TOLERANCE = 0.01, 0.03
_MEMORY_TOLERANCE = 0.01


class Earlier(NamedTuple):
    """A report's quoted file name, its card, and its rows that have ratios, by job."""

    name: str
    gpu: object
    rows: dict[str, Json]

    def contenders(self, job: str) -> set[str]:
        """The values of `--contender` that give this job's ratios again."""
        parts = _parts(self.rows[job]).values() if job in self.rows else ()
        return {names.choice_of(peer) for part in parts for peer in part["speed_up"]}


class Change(NamedTuple):
    """One ratio of ours to a peer, then and now. `status` says why there is none now."""

    job: str
    subject: str
    peer: str
    key: str
    before: float
    now: float | None
    status: str


def read_earlier(path: Path, jobs: Sequence[Job]) -> Earlier:
    """Raises CommandError unless it is a report that some of `jobs` can be compared with."""
    name = repr(str(path))
    report = _read_report(path, name)
    if not isinstance(rows := report.get("jobs"), list) or not all(map(_is_row, rows)):
        raise CommandError(f"{name} is damaged: each of its jobs needs a name and positive ratios")
    by_name = {row["name"]: row for row in rows if _parts(row)}
    if not by_name:
        raise CommandError(f"{name} has no ratios: the kernels did not run in any of its jobs")
    shared = [job for job in jobs if job.name in by_name]
    if not shared:
        present = printable(", ".join(by_name))
        raise CommandError(f"{name} has ratios for {present}, and so for none of this run's jobs")
    for job in shared:
        if (description := by_name[job.name].get("description")) != job.description:
            raise CommandError(
                f"in {name}, {job.name} is {description!r}, but in this run {job.description!r}"
            )
    environment = report.get("environment")
    gpu = environment.get("gpu") if isinstance(environment, dict) else None
    return Earlier(name, gpu, by_name)


def _read_report(path: Path, name: str) -> Json:
    try:
        report = json.loads(path.read_bytes(), parse_int=float)
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{name} is not JSON ({error}); write one with --json") from error
    if not isinstance(report, dict) or not isinstance(kind := report.get("benchmark"), str):
        raise CommandError(f"{name} is not a report of `tilewave bench train --json`")
    if kind != BENCHMARK:
        raise CommandError(f"{name} is a report of the benchmark {kind!r}, not of {BENCHMARK!r}")
    if report.get("format_version") != FORMAT_VERSION:
        raise CommandError(
            f"the format_version of {name} is not {FORMAT_VERSION}, which this tilewave reads"
        )
    return report


def _parts(row: Json) -> dict[str, Json]:
    """By our contender, those with ratios. A report from before the fused step lacks its key."""
    parts = {name: row.get(key) for name, key in FUSED_KEYS.items()} | {names.ENABLED: row}
    return {subject: part for subject, part in parts.items() if part and part["speed_up"]}


def _is_row(row: Any) -> bool:
    return (
        _has_ratios(row)
        and isinstance(row.get("name"), str)
        and all(row.get(key) is None or _has_ratios(row[key]) for key in FUSED_KEYS.values())
    )


def _has_ratios(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and all(isinstance(row.get(key), dict) for key in _LABELS)
        and all(
            isinstance(ratio, float) and 0 < ratio < math.inf
            for key in _LABELS
            for ratio in row[key].values()
        )
        and isinstance(errors := row.get(_ERRORS, {}), dict)
        and all(isinstance(error, float) and 0 <= error < math.inf for error in errors.values())
    )


def compare(earlier: Earlier, report: Json) -> Iterator[Change]:
    """Every ratio that the earlier report has for this run's jobs."""
    for row in report["jobs"]:
        parts = _parts(earlier.rows[row["name"]]) if row["name"] in earlier.rows else {}
        for (subject, then), key in product(parts.items(), _LABELS):
            part = ratios_by_subject(row).get(subject)
            for peer, before in then[key].items():
                now = part[key].get(peer) if part else None
                if part is None:
                    status = "not run" if row["status"] == "ok" else "regressed"
                elif now is None:  # A peer that dropped out is no fault of tilewave's.
                    status = "no peer" if kernels_ran(row, subject) else "regressed"
                elif key == "memory_ratio":
                    status = "regressed" if now > before * (1 + _MEMORY_TOLERANCE) else "ok"
                else:
                    tolerance = _speed_tolerance(then, part, peer)
                    status = "regressed" if now < before * (1 - tolerance) else "ok"
                yield Change(row["name"], subject, peer, key, before, now, status)


def _speed_tolerance(before: Json, now: Json, peer: str) -> float:
    """As a share of the ratio. Without both runs' errors, it is the most."""
    errors = [row.get(_ERRORS, {}).get(peer) for row in (before, now)]
    if None in errors:
        return _MOST_SPEED_TOLERANCE
    noise: float = 3 * math.hypot(*errors) / now["speed_up"][peer]
    return min(max(noise, _LEAST_SPEED_TOLERANCE), _MOST_SPEED_TOLERANCE)


def print_comparison(earlier: Earlier, report: Json, console: Console) -> str | None:
    """Returns why the run fails the comparison, if it does."""
    changes = list(compare(earlier, report))
    ratio = partial(cell, form="{:.3f}x")
    rows = (
        [job, subject, printable(peer), _LABELS[key], ratio(before), ratio(now), status]
        for job, subject, peer, key, before, now, status in changes
    )
    title = "tilewave's ratios to its peers, against the earlier run"
    print_table(console, title, ["Job", "of", "peer", "ratio", "earlier", "now", ""], rows)
    if new := [row["name"] for row in report["jobs"] if row["name"] not in earlier.rows]:
        console.print(f"It has no ratios for {', '.join(new)}.", soft_wrap=True)
    if earlier.gpu != report["environment"]["gpu"]:
        console.print(f"It ran on another card: {earlier.gpu!r}.", soft_wrap=True)
    if regressed := dict.fromkeys(change.job for change in changes if change.status == "regressed"):
        return f"{', '.join(regressed)} regressed against {earlier.name}"
    compared = {change.job for change in changes if change.now is not None}
    if alone := dict.fromkeys(change.job for change in changes if change.job not in compared):
        return (
            f"nothing was compared in {', '.join(alone)}: none of the peers in {earlier.name} has "
            "a figure in this run"
        )
    return None
