"""What `TILEWAVE=1` and `tilewave run` print when a process ends."""

import os
from collections.abc import Mapping

from tilewave._commands.at_exit import ExitReport, is_the_users_script
from tilewave._commands.unserved import Training, likely_reason
from tilewave._stats import Passes, Stats, attention_was_reset, stats


def summary_line(counts: Stats, rank: str | None) -> str:
    """All of `counts` in one line."""

    def passes(calls: Passes) -> str:
        return f"{calls['forward']} forward, {calls['backward']} backward"

    reasons = ", ".join(f"{reason}: {count}" for reason, count in counts["reasons"].items())
    return (
        f"{_label(rank)}: served {passes(counts['served'])}; "
        f"handed back {passes(counts['handed_back'])}"
        f"{f' ({reasons})' if reasons else ''}; copies {counts['copies']}"
        + _by_path("fused layers", counts["layers"])
        + _by_path("gemm", counts["gemm"])
        + _by_path("overlap", counts["overlap"])
        + _by_path("optimizer", counts["optimizer"])
    )


def _label(rank: str | None) -> str:
    return "tilewave" if rank is None else f"tilewave (rank {rank})"


def _by_path(name: str, calls: Mapping[str, object]) -> str:
    used = [f"{count} {path.replace('_', ' ')}" for path, count in calls.items() if count]
    return f"; {name} {', '.join(used)}" if used else ""


def print_at_exit() -> None:
    """Have this process, and each that is forked from it, report its own calls on stderr."""
    training = Training()

    def start_afresh() -> None:
        stats(reset=True)
        attention_was_reset.clear()
        training.has_happened = False

    ExitReport(lambda: _text(training), start_afresh)


def _text(training: Training) -> str | None:
    counts, rank = stats(), os.environ.get("RANK")
    made_calls = any(any(calls.values()) for calls in counts.values() if isinstance(calls, dict))
    lines = [summary_line(counts, rank)] if made_calls or is_the_users_script() else []
    attended = counts["served"]["forward"] or counts["handed_back"]["forward"]
    if not (attended or attention_was_reset) and training.has_happened:
        lines.append(
            f"{_label(rank)}: this process trained, but no attention call reached tilewave. "
            + likely_reason()
        )
    return "\n".join(lines) or None
