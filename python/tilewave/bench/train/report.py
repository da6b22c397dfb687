"""A job's results as a row of the JSON report."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from tilewave.bench.failures import Failure
from tilewave.bench.output import Json
from tilewave.bench.train import names
from tilewave.bench.train.jobs import Job

BENCHMARK = "train"
# Where a job's row has the ratios of each fused contender.
FUSED_KEYS = {names.FUSED: "fused", names.NO_LOGITS: "no_logits"}

# A step has stalled if it is late by more than both. A hot card's clock moves less than that.
_STALL_MS = 25
_STALL_SHARE = 0.03


def job_row(job: Job, outcome: Json | Failure, seconds: float) -> Json:
    """Its own ratios are those of `enable()` to PyTorch's attention backends."""
    results = {} if isinstance(outcome, Failure) else outcome
    ran = {name: figures for name, figures in results.items() if figures["status"] == "ok"}
    peers = {name: figures for name, figures in ran.items() if name not in names.OURS}
    backends = {name: figures for name, figures in peers.items() if name not in names.STACKS}
    enabled = _if_served(ran.get(names.ENABLED))
    return {
        "name": job.name,
        "description": job.description,
        "seconds": seconds,
        **(asdict(outcome) if isinstance(outcome, Failure) else {"status": "ok"}),
        "results": results,
        "served_every_call": enabled is not None,
        "best_peer": max(backends, key=lambda name: ran[name]["tokens_per_second"], default=None),
        **_ratios(job, enabled, backends),
        **{
            key: _fused(job, ran.get(name), peers) if name in results else None
            for name, key in FUSED_KEYS.items()
        },
    }


def _if_served(ours: Json | None) -> Json | None:
    """Its figures, if the kernels served every attention call of the model."""
    return ours if ours is not None and ours["served_calls"] == ours["model_calls"] else None


def _fused(job: Job, figures: Json | None, peers: Json) -> Json:
    """It has ratios only if the kernels served all of attention, and some layers."""
    ours = _if_served(figures) if figures and figures["layer_calls"]["served"] else None
    ratios = _ratios(job, ours, peers)
    warm = ratios["repeat_speed_up" if job.new_lengths else "speed_up"]
    best = min((name for name in warm if name in names.STACKS), key=warm.get, default=None)
    stock = peers.get(names.STOCK)
    return {
        "kernels_ran": ours is not None,
        "handed_back": figures
        and figures["layer_calls"]["handed_back"] + figures["optimizer_calls"]["handed_back"],
        "over_stock": ratios["speed_up"].get(names.STOCK),
        "best_stack": best,
        "over_best_stack": warm.get(best),
        "first_step_extra_ms": ours and stock and ours["first_step_ms"] - stock["first_step_ms"],
        **ratios,
    }


def _ratios(job: Job, ours: Json | None, peers: Json) -> Json:
    def of(key: str) -> dict[str, float]:
        return {name: ours[key] / each[key] for name, each in peers.items() if ours and each[key]}

    return {
        "speed_up": of("tokens_per_second"),
        "speed_up_error": {
            name: _standard_error(ours["steps"], each["steps"])
            for name, each in peers.items()
            if ours and not job.new_lengths and len(each["steps"]) > 1
        },
        "repeat_speed_up": of("repeat_tokens_per_second"),
        "memory_ratio": of("peak_bytes"),
    }


def ratios_by_subject(row: Json) -> dict[str, Json]:
    """For each of our contenders that was in the job, the part of `row` that holds its ratios."""
    ran = (name for name in names.OURS if name in row["results"])
    return {name: row[FUSED_KEYS[name]] if name in FUSED_KEYS else row for name in ran}


def kernels_ran(row: Json, subject: str) -> bool:
    """Whether the figures of `subject`, one of our contenders, are those of our kernels."""
    key = FUSED_KEYS.get(subject)
    return bool(row[key]["kernels_ran"] if key else row["served_every_call"])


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
