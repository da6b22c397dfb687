"""A meter's profile: it records a few steady steps, and sets them against the others' time."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from tilewave._internals import meter as internals
from tilewave._meter.bounds import bounds_of_counts
from tilewave._meter.ledger import Ledger
from tilewave._meter.native import Row, Tally, as_rows, new_tally, total
from tilewave._meter.rates import rated_devices
from tilewave._meter.wrapping import wrap_method
from tilewave._profile.losses import Evidence, losses_of
from tilewave._profile.parts import Kind
from tilewave._profile.step import StepProfile
from tilewave._profile.trace import Recording
from tilewave._stats import stats

_STEPS_BEFORE, _STEPS = 2, 3
_MOST_INTERVALS = 8  # With those that are skipped, or compile.
_MOST_LOSSES = 3
_LEAST_LOSS = 0.01  # Of the step.
TOO_FEW_STEPS = f"it takes {_STEPS_BEFORE + _STEPS + 1} steps past the warm-up"
_OTHER_PROFILER = "another profiler was running"
_PARTS = {
    "products": [Kind.PRODUCTS],
    "attention": [Kind.ATTENTION],
    "optimizer": [Kind.OPTIMIZER],
    "other kernels": [Kind.OTHER],
    "copies": [Kind.LAYOUTS, Kind.TRANSFERS],
    "exposed communication": [Kind.COMMUNICATION],
}


class Profiling:
    """It records once. Of the intervals in that time it keeps the steady steps."""

    def __init__(self) -> None:
        self.steps: list[tuple[StepProfile, Tally]] = []
        self.problem = TOO_FEW_STEPS
        self._steps_before = 0
        self._threads: set[int] = set()
        self._recording: Recording | None = None
        self._has_started = False
        self._undo = ExitStack()
        # For each interval that was recorded: if it is kept, its work and its hand-backs.
        self._intervals: list[tuple[Tally, Counter[str]] | None] = []
        self._reasons: Counter[str] = Counter()

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def go_on(self, tally: Tally, *, is_steady_step: bool) -> bool:
        """At the end of an interval. Returns whether that took time, which is no step's."""
        if self._recording is None:
            self._steps_before += is_steady_step
            if self._has_started or not is_steady_step:
                return False
            self._threads.add(threading.get_ident())
            return self._steps_before >= _STEPS_BEFORE and self._start()

        kept = len(self._intervals) - self._intervals.count(None)
        # One more interval is recorded than is kept: a step may end inside the optimizer's range,
        # and the profiler drops a range that is still open.
        if kept >= _STEPS or len(self._intervals) >= _MOST_INTERVALS:
            self.finish("none of the profiled steps was steady")
            return True
        before, self._reasons = self._reasons, Counter(stats()["reasons"])
        interval = new_tally(tally), self._reasons - before
        self._intervals.append(interval if is_steady_step else None)
        self._recording.divide()
        return True

    def finish(self, problem: str) -> None:
        """Stop recording, and keep the steps so far. `problem` is for when there are none."""
        recording = self._recording
        if recording is None or threading.get_ident() not in self._threads:
            return
        self._recording, self.problem = None, problem
        self._undo.close()
        try:
            recording.stop()
            for interval, trace in zip(self._intervals, recording.traces(), strict=False):
                if interval is not None:
                    profile = StepProfile.of(trace)
                    profile.hand_backs |= interval[1]
                    self.steps.append((profile, interval[0]))
        except RuntimeError as error:  # A profile is not worth the user's run.
            self.problem = str(error).partition("\n")[0]

    def _start(self) -> bool:
        if len(self._threads) > 1:
            self.problem = "several threads call step(), but a profiler belongs to one"
        elif internals.is_profiler_on():
            self.problem = _OTHER_PROFILER
        else:
            self._has_started, self._reasons = True, Counter(stats()["reasons"])
            self._recording = Recording(on_gpu=internals.uses_a_gpu())
            profiler = torch.autograd.profiler.profile
            wrap_method(self._undo, profiler, internals.PREPARE_PROFILER, self._make_way)
        return self._has_started

    def _make_way(self, original: Callable[..., object], *args: object) -> object:
        """There can be only one profiler, and the user's comes first."""
        self.finish(_OTHER_PROFILER)
        return original(*args)


def summarise_profile(steps: list[tuple[StepProfile, Tally]], ledger: Ledger) -> dict[str, Any]:
    """The profiler slows the host, so the wait for it is what the other steps leave unexplained."""
    profile, steady = StepProfile(), ledger.steady
    for each, _ in steps:
        profile.add(each)
    rows = as_rows(new_tally(*(tally for _, tally in steps)).rows())
    # Where batches differ in size, the profiled ones are scaled to the mean of the others.
    profiled, others = total(rows, "executed"), total(steady.rows(), "executed")
    per_step = others / steady.steps / profiled if profiled and others else 1 / len(steps)
    is_fixed = Kind.OPTIMIZER, Kind.COMMUNICATION
    parts = {k: profile.parts[k] * (1 / len(steps) if k in is_fixed else per_step) for k in Kind}
    seconds = steady.seconds / steady.steps
    device = next(iter(rated_devices(rows, ledger.gpus)), "cpu")
    if not device.startswith("cuda") and (excess := sum(parts.values()) / seconds) > 1:
        # The profiler has slowed these very operators.
        parts, per_step = {kind: each / excess for kind, each in parts.items()}, per_step / excess
    waiting = max(seconds - sum(parts.values()), 0)

    work: dict[Kind, list[Row]] = {Kind.PRODUCTS: [], Kind.ATTENTION: []}
    for row in rows:
        if row.phase != "optimizer" and row.device == device:
            work[Kind.ATTENTION if row.op == "attention" else Kind.PRODUCTS].append(row)
    peak = ledger.rating.peaks.of(device, "bfloat16")
    evidence = Evidence(
        profile,
        per_step,
        parts,
        waiting,
        stalled=ledger.stalls.found()[1] / steady.steps,
        attention_flops=total(work[Kind.ATTENTION], "useful") * per_step,
        peak_flops=peak and peak * 1e12,
        steps=len(steps),
        on_gpu=device.startswith("cuda"),
    )
    losses = [loss for loss in losses_of(evidence) if loss.seconds >= _LEAST_LOSS * seconds]
    return {
        "steps": len(steps),
        "seconds": seconds,
        "parts": {name: sum(parts[kind] for kind in kinds) for name, kinds in _PARTS.items()}
        | {"waiting for the host": waiting},
        "tflops": {
            kind.name.lower(): total(own, "executed") / profile.parts[kind] / 1e12
            for kind, own in work.items()
            if profile.parts[kind] > 0
        },
        "bound": bounds_of_counts(rows, misses_calls=bool(ledger.displaced)).get("executed"),
        "losses": [loss._asdict() for loss in losses[:_MOST_LOSSES]],
    }
