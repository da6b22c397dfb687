"""A meter's profile: it records a few steady steps, and sets them against the others' time."""

from collections import Counter
from contextlib import suppress
from typing import Any

from tilewave._internals import meter as internals
from tilewave._meter.bounds import bounds_of_counts
from tilewave._meter.ledger import Ledger
from tilewave._meter.native import Row, Tally, as_rows, new_tally, total
from tilewave._meter.rates import rated_devices
from tilewave._profile.losses import Evidence, losses_of
from tilewave._profile.parts import Kind
from tilewave._profile.step import StepProfile
from tilewave._profile.trace import Recording
from tilewave._stats import stats

_STEPS_BEFORE, _STEPS = 2, 3
_MOST_LOSSES = 3
_LEAST_LOSS = 0.01  # Of the step.
_PARTS = {
    "products": [Kind.PRODUCTS],
    "attention": [Kind.ATTENTION],
    "optimizer": [Kind.OPTIMIZER],
    "other kernels": [Kind.OTHER],
    "copies": [Kind.LAYOUTS, Kind.TRANSFERS],
    "exposed communication": [Kind.COMMUNICATION],
}


class Profiling:
    """Each interval is recorded on its own, so that one which is no steady step can be dropped."""

    def __init__(self) -> None:
        self.steps: list[tuple[StepProfile, Tally]] = []
        self.problem = f"it takes {_STEPS_BEFORE + 1} steps or more past the warm-up"
        self._steady_steps = 0
        self._recording: Recording | None = None
        self._reasons: Counter[str] = Counter()
        self._has_failed = False

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def go_on(self, tally: Tally, *, is_steady_step: bool) -> bool:
        """At the end of an interval. Returns whether that took time, which is no step's."""
        self._steady_steps += is_steady_step
        recording, self._recording = self._recording, None
        try:
            if recording is not None:
                recording.stop()
                if is_steady_step:
                    profile = StepProfile.of(recording.trace())
                    profile.hand_backs |= Counter(stats()["reasons"]) - self._reasons
                    self.steps.append((profile, new_tally(tally)))
            if self._steady_steps >= _STEPS_BEFORE and len(self.steps) < _STEPS:
                self._start()
        except RuntimeError as error:  # A profile is not worth the user's run.
            self.problem, self._has_failed = str(error).partition("\n")[0], True
        return recording is not None or self.is_recording

    def cancel(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            with suppress(RuntimeError):
                recording.stop()

    def _start(self) -> None:
        if internals.is_profiler_on():
            self.problem = "another profiler was running"
        elif not self._has_failed:
            self._reasons = Counter(stats()["reasons"])
            self._recording = Recording(on_gpu=internals.uses_a_gpu())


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
    waiting = max(seconds - sum(parts.values()), 0)

    device = next(iter(rated_devices(rows, ledger.gpus)), "cpu")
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
