"""A ledger as plain data, from which the table and the JSON are made."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from tilewave._meter.bounds import bounds_of_counts
from tilewave._meter.graphs import UNKNOWN_REPLAY
from tilewave._meter.ledger import Account, Ledger
from tilewave._meter.native import COUNTS, Row, as_rows, total
from tilewave._meter.notes import notes_on
from tilewave._meter.peaks import device_name
from tilewave._meter.rates import rated_devices

FORMAT_VERSION = 2

# No module has this name, since a dot separates the parts of one.
OUTSIDE_THE_MODEL = ".outside"

Json = dict[str, Any]


def summarise(
    ledger: Ledger, names: Mapping[int, str], rank: int | None, unfinished: Account
) -> Json:
    """`unfinished` is what an open meter has seen since its last step."""
    everything = as_rows(ledger.all_work().rows()) + unfinished.rows()
    account = ledger.steady if ledger.steady.steps else ledger.warm_up
    steps = account.steps
    rows = account.rows() if steps else everything
    seconds = account.seconds if steps else ledger.outside.seconds + unfinished.seconds
    stalls, stalled_seconds = ledger.stalls.found()
    seconds -= stalled_seconds
    bounds = ledger.bounds(rows, steps)
    rows = [row for row in rows if row.executed or row.conventional]
    devices = rated_devices(rows, ledger.gpus)
    section = _section(rows, seconds, max(steps, 1), names)

    uncounted: Counter[str] = Counter()
    for row in everything:
        if row.basis == "no formula":
            uncounted[row.op] += row.calls
    replays = uncounted.pop(UNKNOWN_REPLAY, 0)

    summary: Json = {
        "format_version": FORMAT_VERSION,
        "rank": rank,
        "devices": {device: device_name(device) for device in devices},
        "peak_tflops": {
            device: {
                dtype: ledger.rating.peaks.of(device, dtype)
                for dtype in sorted({r.dtype for r in rows if r.device == device and r.executed})
            }
            for device in devices
        },
        "steps": steps,
        "warm_up_steps": 0 if account is ledger.warm_up else ledger.warm_up.steps,
        "per_step": section if steps else None,
        "region": None if steps else section,
        **ledger.rating.rates(rows, devices, seconds, steps),
        "bounds": bounds,
        "stalls": {"steps": stalls, "seconds": stalled_seconds},
        "whole_run": _whole_run(ledger) if steps else None,
        "total": _sums(everything, 1),
        "total_bounds": bounds_of_counts(everything, misses_calls=bool(ledger.displaced)),
        "uncounted": dict(sorted(uncounted.items())),
        "unknown_replays": replays,
        "profile": None,
    }
    outside_steps = ledger.outside.rows() + unfinished.rows() if steps else []
    summary["notes"] = list(notes_on(summary, ledger, everything, outside_steps))
    return summary


def _whole_run(ledger: Ledger) -> Json:
    """All steps, with those of the warm-up and with their stalls."""
    rows = ledger.steady.rows() + ledger.warm_up.rows()
    steps = ledger.steady.steps + ledger.warm_up.steps
    seconds = ledger.steady.seconds + ledger.warm_up.seconds
    rates = ledger.rating.rates(rows, rated_devices(rows, ledger.gpus), seconds, steps)
    return {"steps": steps, "seconds": seconds, **rates, "bounds": ledger.bounds(rows, steps)}


def _sums(rows: Sequence[Row], steps: int) -> dict[str, int]:
    return {count: round(Fraction(total(rows, count), steps)) for count in COUNTS}


def _section(rows: Sequence[Row], seconds: float, steps: int, names: Mapping[int, str]) -> Json:
    def split(labels: Callable[[Row], Iterable[str]]) -> Json:
        parts = defaultdict(list)
        for row in rows:
            for label in labels(row):
                parts[label].append(row)
        sums = [(label, _sums(part, steps)) for label, part in parts.items()]
        return dict(sorted(sums, key=lambda item: (-item[1]["executed"], item[0])))

    def module_and_parents(row: Row) -> list[str]:
        if (name := names.get(row.module)) is None:
            return [OUTSIDE_THE_MODEL] if names else []
        parts = name.split(".") if name else []
        return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]

    return {
        "seconds": seconds / steps,
        **_sums(rows, steps),
        "by_phase": split(lambda row: [row.phase]),
        "by_op": split(lambda row: [row.op]),
        "by_dtype": split(lambda row: [row.dtype]),
        "by_device": split(lambda row: [row.device]),
        "by_module": split(module_and_parents),
    }
