"""What a reader must know before trusting a report's figures."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilewave._meter.ledger import Ledger
from tilewave._meter.native import Row, total
from tilewave._meter.units import plural, scaled


def notes_on(
    summary: dict[str, Any], ledger: Ledger, rows: Sequence[Row], outside_steps: Sequence[Row]
) -> Iterator[str]:
    yield from _on_rates(summary, ledger)
    yield from _on_steps(summary, ledger, outside_steps)
    yield from _on_counts(summary, ledger, rows)


def _on_rates(summary: dict[str, Any], ledger: Ledger) -> Iterator[str]:
    if summary["impossible"]:
        yield (
            "IMPOSSIBLE: the rate is above the peak. The peak is too low, a count is only an upper "
            "bound, or the time misses work, as on meta tensors or on a stream that is not joined."
        )
    for device, peaks in summary["peak_tflops"].items():
        if unknown := [dtype for dtype, peak in peaks.items() if peak is None]:
            yield (
                f"No MFU or HFU: the peak of {summary['devices'][device]} in {', '.join(unknown)} "
                "is unknown. Give it as peak_tflops, or in TILEWAVE_PEAK_TFLOPS."
            )
    if "meta" in summary["devices"]:
        yield "Meta tensors do no work, so the time and the rates say nothing of a real device."
    section = summary["per_step"] or summary["region"]
    if unrated := [device for device in section["by_device"] if device not in summary["devices"]]:
        yield f"The work on {', '.join(unrated)} is in the counts, but not in the rates."
    if ledger.rating.model_flops is not None and summary["steps"]:
        yield (
            "The useful rate and MFU are those of the given model_flops, "
            f"{scaled(ledger.rating.model_flops, 'FLOP')} a step, at the bfloat16 peak"
            f"{', which is unknown' if summary['mfu'] is None else ''}."
        )


def _on_steps(summary: dict[str, Any], ledger: Ledger, outside: Sequence[Row]) -> Iterator[str]:
    if not summary["steps"]:
        yield "No step was closed, so the figures cover everything in the block."
    elif not ledger.steady.steps:
        yield "Every step was a warm-up, a compilation or a capture, so the time is not typical."
    elif ledger.warm_up.steps:
        yield (
            f"The steady step leaves out {plural(ledger.warm_up.steps, 'step')} of warm-up, "
            "compilation, capture or profiling. The whole run has all."
        )
    if flops := total(outside, "executed"):
        yield f"{scaled(flops, 'FLOP')} ran outside any step, and count only in the block's total."


def _on_counts(summary: dict[str, Any], ledger: Ledger, rows: Sequence[Row]) -> Iterator[str]:
    if "lower" in summary["bounds"].values():
        yield "Some work is uncounted, so the figures marked >= are lower bounds."
    if "either" in summary["bounds"].values():
        yield "The figures marked ~ both miss some work and hold too much of other work."
    if summary["uncounted"]:
        calls = [f"{op} ({plural(count, 'call')})" for op, count in summary["uncounted"].items()]
        yield (
            f"Uncounted, for want of a formula or of dense operands: {', '.join(calls)}. "
            "tilewave.register_flop_formula adds one for an operator, and model_flops gives an "
            "exact MFU in any case."
        )
    if replays := summary["unknown_replays"]:
        yield f"Uncounted: {plural(replays, 'replay')} of a CUDA graph captured outside any meter."
    if ledger.displaced:
        yield (
            f"Uncounted: any call of {', '.join(sorted(ledger.displaced))}, since another library "
            "has put its own kernel at the meter's dispatch key, BackendSelect."
        )
    if any(row.basis in ("unread mask", "unread lengths") for row in rows):
        yield (
            "Some masks, packed lengths or group offsets could not be read, as on meta tensors or "
            "after a write that changed no version, so all that they might let through counts: an "
            "upper bound."
        )
    if ledger.ran_compiled_code or any(row.in_compiled_backward for row in rows):
        yield (
            "Compiled code ran. If it checkpoints frozen weights that autocast casts, or holds an "
            "optimizer or compiled autograd, give model_flops from an eager run."
        )
