"""Measures one job: check every contender, time them in turns, then profile each."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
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
from tilewave.bench.failures import Failure, Roster, WrongResultError, attempt
from tilewave.bench.output import Json
from tilewave.bench.train.batches import make_batch
from tilewave.bench.train.breakdown import Breakdown
from tilewave.bench.train.gradients import Sample, furthest
from tilewave.bench.train.jobs import Job
from tilewave.bench.train.report import step_figures
from tilewave.bench.train.runs import Run
from tilewave.bench.train.training import Training
from tilewave.bench.turns import take_turns

_RESTRICTED = (CUDNN.name, FLASH_ATTENTION_2.name, MEMORY_EFFICIENT.name)
# The default is cuDNN too, and the two share its plans. So that every length is new to both, the
# restricted one's batches are shorter. Eight tokens keep the alignment of the mask's rows.
_CUDNN_SHORTER_BY = 8
# Rounding to bfloat16 grows over the layers, so this only tells right from unrelated, which is 1.4.
_GRADIENT_LIMIT = 0.5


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


def measure_job(job: Job, device: torch.device, begin: Callable[[str], None]) -> Json | Failure:
    """Its `results`, or why the job has none. `begin` is told of each stage, between steps."""
    results = attempt(partial(_measure, job, device, begin))
    if job.compiled:
        torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return results


def _measure(job: Job, device: torch.device, begin: Callable[[str], None]) -> Json:
    begin(f"{job.name}: building the model")
    training = Training(job, device)
    by_length = {
        length: make_batch(job, training.model.config, length, device)
        for length in {job.checked_length, job.length, *job.start_up_lengths, *job.lengths}
    }
    batches = [by_length[length] for length in job.lengths]
    shorter = [batch.shortened(_CUDNN_SHORTER_BY) for batch in batches if job.new_lengths]
    roster = Roster(
        Run(contender, training, (shorter or batches) if contender is CUDNN else batches)
        for contender in contenders_in(job, device)
    )
    samples: dict[str, Sample] = {}

    def check(run: Run) -> float:
        """The relative distance of its gradients from those of the first run that has any."""
        begin(f"{job.name}: warming up {run.name}")
        samples[run.name] = run.first_step(by_length[job.checked_length])
        first = next(iter(samples))
        distance, matrix = furthest(samples[run.name], samples[first])
        if distance <= _GRADIENT_LIMIT:
            return distance
        raise WrongResultError(f"its gradient of {matrix} differs by {distance:.0%} from {first}'s")

    def timed_step(run: Run) -> Json:
        begin(f"{job.name}: timing")
        return run.timed_step()

    distances = roster.each(check)
    ready = list(distances)
    if job.new_lengths:
        attempt(partial(training.warm_up_cublas, [*batches, *shorter]))
    for run, length in product(ready, job.start_up_lengths):
        attempt(partial(run.untimed_step, by_length[length]))
    # Where no length repeats, only the allocator can be warmed, and one step does that for all.
    for run in ready[:1] if job.new_lengths else ready:
        # Whatever fails here fails again in its turn, and is reported then.
        attempt(partial(run.untimed_step, by_length[job.length]))
    with _quick_collections():
        steps = take_turns(roster.turns(timed_step), rounds=job.rounds, seed=job.name)

    def figures(run: Run) -> Json:
        begin(f"{job.name}: profiling {run.name}")
        return step_figures(steps[run]) | _profile(run) | {"gradient_distance": distances[run]}

    return roster.results(figures)


def _profile(run: Run) -> Json:
    """One more step, and what the run has counted by then."""
    breakdown = attempt(partial(run.profiled_step, run.batches[0]))
    backends = breakdown.backends if isinstance(breakdown, Breakdown) else []
    if run.name in _RESTRICTED and set(backends) - {run.name}:
        raise WrongResultError(f"its attention ran on {' and '.join(backends)}")
    if run.name != TILEWAVE.name and run.served_calls.total():
        raise WrongResultError("tilewave served some of its calls")
    return {
        "mfu": run.meter.to_dict()["mfu"],
        "profile": asdict(breakdown),
        "model_calls": dict(run.model_calls),
        "served_calls": dict(run.served_calls),
    }


@contextmanager
def _quick_collections() -> Iterator[None]:
    """A collection through all the objects of `transformers` would look like a stall."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
