"""The line about `stats()` that `TILEWAVE=1` and `tilewave run` print when a process ends."""

import os
from collections.abc import Mapping

from tilewave._commands.at_exit import ExitReport, is_the_users_script
from tilewave._stats import Passes, Stats, stats


def summary_line(counts: Stats, rank: str | None) -> str:
    """All of `counts` in one line."""

    def passes(calls: Passes) -> str:
        return f"{calls['forward']} forward, {calls['backward']} backward"

    label = "tilewave" if rank is None else f"tilewave (rank {rank})"
    reasons = ", ".join(f"{reason}: {count}" for reason, count in counts["reasons"].items())
    return (
        f"{label}: served {passes(counts['served'])}; handed back {passes(counts['handed_back'])}"
        f"{f' ({reasons})' if reasons else ''}; copies {counts['copies']}"
        + _by_path("fused layers", counts["layers"])
        + _by_path("gemm", counts["gemm"])
        + _by_path("overlap", counts["overlap"])
        + _by_path("optimizer", counts["optimizer"])
    )


def _by_path(name: str, calls: Mapping[str, object]) -> str:
    used = [f"{count} {path.replace('_', ' ')}" for path, count in calls.items() if count]
    return f"; {name} {', '.join(used)}" if used else ""


def print_at_exit() -> None:
    """Have this process, and each that is forked from it, report its own calls on stderr."""
    ExitReport(_line, start_afresh=lambda: stats(reset=True))


def _line() -> str | None:
    counts = stats()
    made_calls = any(any(calls.values()) for calls in counts.values() if isinstance(calls, dict))
    if not (made_calls or is_the_users_script()):
        return None
    return summary_line(counts, os.environ.get("RANK"))
