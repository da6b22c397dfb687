"""A job's results as a row of the JSON report."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from tilewave.bench.contenders import TILEWAVE
from tilewave.bench.failures import Failure
from tilewave.bench.output import Json
from tilewave.bench.train.jobs import Job

BENCHMARK = "train"

# A step has stalled if it is late by more than both. A hot card's clock moves less than that.
_STALL_MS = 25
_STALL_SHARE = 0.03


def job_row(job: Job, outcome: Json | Failure, seconds: float) -> Json:
    """It has ratios only if tilewave's kernels served every call of the model."""
    results = {} if isinstance(outcome, Failure) else outcome
    peers = {name: figures for name, figures in results.items() if figures["status"] == "ok"}
    ours = peers.pop(TILEWAVE.name, None)
    row: Json = {
        "name": job.name,
        "description": job.description,
        "seconds": seconds,
        **(asdict(outcome) if isinstance(outcome, Failure) else {"status": "ok"}),
        "results": results,
        "served_every_call": ours is not None and ours["served_calls"] == ours["model_calls"],
        "best_peer": max(peers, key=lambda name: peers[name]["tokens_per_second"], default=None),
    }

    def ratios(key: str) -> dict[str, float]:
        if ours is None or not row["served_every_call"]:
            return {}
        return {name: ours[key] / figures[key] for name, figures in peers.items() if figures[key]}

    speed_up = ratios("tokens_per_second")
    return row | {
        "speed_up": speed_up,
        "speed_up_error": {
            name: _standard_error(results[TILEWAVE.name]["steps"], peers[name]["steps"])
            for name in speed_up
            if not job.new_lengths and len(peers[name]["steps"]) > 1
        },
        "repeat_speed_up": ratios("repeat_tokens_per_second"),
        "memory_ratio": ratios("peak_bytes"),
    }


def _standard_error(ours: Sequence[Json], theirs: Sequence[Json]) -> float:
    """Of the ratio of the summed times. Steps are paired by round, so a slow drift cancels."""
    our_ms, their_ms = ([step["ms"] for step in steps] for steps in (ours, theirs))
    ratio = sum(their_ms) / sum(our_ms)
    residuals = [b - ratio * a for a, b in zip(our_ms, their_ms, strict=True)]
    return float(statistics.stdev(residuals) * math.sqrt(len(residuals)) / sum(our_ms))


def step_figures(steps: Sequence[Json]) -> Json:
    """The figures that follow from a contender's timed steps."""
    tokens, times = sum(step["tokens"] for step in steps), [step["ms"] for step in steps]
    repeats_ms = sum(step["repeat_ms"] or 0 for step in steps)
    # What each step would take without a stall.
    usual = [step["repeat_ms"] or statistics.median(times) for step in steps]
    lateness = [(ms - expected, expected) for ms, expected in zip(times, usual, strict=True)]
    return {
        "tokens_per_second": tokens / sum(times) * 1e3,
        "repeat_tokens_per_second": tokens / repeats_ms * 1e3 if repeats_ms else None,
        "peak_bytes": max(step["peak_bytes"] or 0 for step in steps) or None,
        "slowest_step_ms": max(times),
        "stalls": sum(late > max(_STALL_MS, _STALL_SHARE * ms) for late, ms in lateness),
        "most_late_ms": max(0.0, *(late for late, _ in lateness)),
        "steps": list(steps),
    }
