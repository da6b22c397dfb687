"""The course of one job: check every contender, time them in turns, then profile each."""

import gc
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

import tilewave
from tilewave.bench.contenders import (
    CUDNN,
    FLASH_ATTENTION_2,
    MEMORY_EFFICIENT,
    PYTORCH_DEFAULT,
    TILEWAVE,
    TILEWAVE_ENABLED,
    Contender,
)
from tilewave.bench.failures import Failure, attempt
from tilewave.bench.train.batches import Batch, make_batch
from tilewave.bench.train.breakdown import Breakdown
from tilewave.bench.train.gradients import Sample, furthest
from tilewave.bench.train.jobs import Job
from tilewave.bench.train.runs import Run, Step
from tilewave.bench.train.training import Training
from tilewave.bench.turns import take_turns

_PINNED = (CUDNN.name, FLASH_ATTENTION_2.name, MEMORY_EFFICIENT.name)
# The default is cuDNN too, and the two share its plans. So that every length is new to both, the
# pinned one's batches are shorter. Eight tokens keep the alignment of the mask's rows.
_CUDNN_SHORTER_BY = 8
# Rounding to bfloat16 grows over the layers, so this only tells right from unrelated, which is 1.4.
_GRADIENT_LIMIT = 0.5


@dataclass(frozen=True)
class Measured:
    """All that one contender's run gave."""

    steps: Sequence[Step]
    mfu: float | None
    gradient_distance: float
    breakdown: Breakdown | Failure
    model_calls: dict[str, int]
    served_calls: dict[str, int]


Outcomes = dict[str, Measured | Failure]


def contenders_in(job: Job, device: torch.device) -> list[Contender]:
    """The memory-efficient backend joins where FA2 is expected to refuse."""
    lacks_flash = job.padded or job.dtype == torch.float32
    # On a GPU it raises rather than hand a call back.
    scope = TILEWAVE_ENABLED.scope if device.type == "cuda" else tilewave.enable
    return [
        PYTORCH_DEFAULT,
        CUDNN,
        FLASH_ATTENTION_2,
        *([MEMORY_EFFICIENT] if lacks_flash else []),
        replace(TILEWAVE_ENABLED, name=TILEWAVE.name, scope=scope),
    ]


def measure_job(job: Job, device: torch.device, begin: Callable[[str], None]) -> Outcomes | Failure:
    """By contender, or why the job has none. `begin` is told of each stage, between steps."""
    outcomes = attempt(partial(_measure, job, device, begin))
    if job.compiled:
        torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return outcomes


def _measure(job: Job, device: torch.device, begin: Callable[[str], None]) -> Outcomes:
    begin("building the model")
    training = Training(job, device)
    by_length = {
        length: make_batch(job, training.model.config, length, device)
        for length in {job.checked_length, job.length, *job.start_up_lengths, *job.lengths}
    }
    batches = [by_length[length] for length in job.lengths]
    shorter = [batch.shortened(_CUDNN_SHORTER_BY) for batch in batches if job.new_lengths]
    runs = [
        Run(contender, training, (shorter or batches) if contender is CUDNN else batches)
        for contender in contenders_in(job, device)
    ]

    distances = _check(runs, by_length[job.checked_length], begin)
    ready = [run for run in runs if not isinstance(distances[run.name], Failure)]
    if job.new_lengths:
        attempt(partial(training.rehearse, [*batches, *shorter]))
    for run, length in product(ready, job.start_up_lengths):
        attempt(partial(run.untimed_step, by_length[length]))
    # Where no length repeats, only the allocator can be warmed, and one step does that for all.
    for run in ready[:1] if job.new_lengths else ready:
        # Whatever fails here fails again in its turn, and is reported then.
        attempt(partial(run.untimed_step, by_length[job.length]))
    with _quick_collections():
        timed = take_turns(
            {run.name: run.timed_step for run in ready},
            rounds=job.rounds,
            rest=partial(begin, "timing"),
            rng=random.Random(job.name),
        )

    def outcome(run: Run) -> Measured | Failure:
        if isinstance(distance := distances[run.name], Failure):
            return distance
        if isinstance(steps := timed[run.name], Failure):
            return steps
        begin(f"profiling {run.name}")
        return _finish(run, steps, distance)

    return {run.name: outcome(run) for run in runs}


def _check(
    runs: Sequence[Run], batch: Batch, begin: Callable[[str], None]
) -> dict[str, float | Failure]:
    """The relative distance of each run's gradients from those of the first that has any."""
    distances: dict[str, float | Failure] = {}
    reference: tuple[str, Sample] | None = None
    for run in runs:
        begin(f"warming up {run.name}")
        sample = attempt(partial(run.first_step, batch))
        if not isinstance(sample, dict):
            distances[run.name] = sample or Failure("wrong", "its gradients are not finite")
            continue
        name, expected = reference = reference or (run.name, sample)
        distance, matrix = furthest(sample, expected)
        reason = f"its gradient of {matrix} differs by {distance:.0%} from {name}'s"
        distances[run.name] = distance if distance <= _GRADIENT_LIMIT else Failure("wrong", reason)
    return distances


def _finish(run: Run, steps: Sequence[Step], distance: float) -> Measured | Failure:
    breakdown = attempt(partial(run.profiled_step, run.batches[0]))
    backends = breakdown.backends if isinstance(breakdown, Breakdown) else []
    if run.name in _PINNED and set(backends) - {run.name}:
        return Failure("wrong", f"its attention ran on {' and '.join(backends)}")
    if run.name != TILEWAVE.name and run.served_calls.total():
        return Failure("wrong", "tilewave served some of its calls")
    mfu = run.meter.to_dict()["mfu"]
    return Measured(steps, mfu, distance, breakdown, dict(run.model_calls), dict(run.served_calls))


@contextmanager
def _quick_collections() -> Iterator[None]:
    """A collection through all the objects of `transformers` would look like a stall."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
