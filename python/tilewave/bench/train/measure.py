"""Measures one job: check every contender, time them in turns, then profile each."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import product

import torch

from tilewave.bench.failures import Failure, Roster, WrongResultError, attempt
from tilewave.bench.output import Json
from tilewave.bench.train import names
from tilewave.bench.train.batches import make_batch
from tilewave.bench.train.breakdown import Breakdown
from tilewave.bench.train.gradients import Sample, furthest
from tilewave.bench.train.jobs import Job
from tilewave.bench.train.lineup import contenders_in
from tilewave.bench.train.report import step_figures
from tilewave.bench.train.runs import Run
from tilewave.bench.train.training import Training
from tilewave.bench.turns import take_turns

# These run on cuDNN as the default does, and share its plans. So that every length is new to each,
# their batches are shorter. Multiples of eight tokens keep the alignment of the mask's rows.
_SHORTER_BY = {names.CUDNN: 8, names.COMPILED: 16, names.LIGER_SDPA: 24}
# Rounding to bfloat16 grows over the layers, so this only tells right from unrelated, which is 1.4.
_GRADIENT_LIMIT = 0.5


def measure_job(
    job: Job, device: torch.device, chosen: Collection[str], begin: Callable[[str], None]
) -> Json | Failure:
    """Its `results`, or why the job has none. `begin` is told of each stage, between steps."""
    results = attempt(partial(_measure, job, device, chosen, begin))
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return results


def _measure(
    job: Job, device: torch.device, chosen: Collection[str], begin: Callable[[str], None]
) -> Json:
    begin(f"{job.name}: building the model")
    training = Training(job, device)
    by_length = {
        length: make_batch(job, training.model.config, length, device)
        for length in {job.checked_length, job.length, *job.start_up_lengths, *job.lengths}
    }
    runs = []
    for contender in contenders_in(training, chosen):
        batches = [by_length[length] for length in job.lengths]
        if job.new_lengths and contender.name in _SHORTER_BY:
            batches = [batch.shortened(_SHORTER_BY[contender.name]) for batch in batches]
        runs.append(Run(contender, training, batches))
    roster = Roster(runs)
    samples: dict[str, Sample] = {}

    def check(run: Run) -> float:
        """The relative distance of its gradients from those of the first run that has any."""
        begin(f"{job.name}: warming up {run.name}")
        samples[run.name] = run.first_step(by_length[job.checked_length])
        first = next(iter(samples))
        distance, parameter = furthest(samples[run.name], samples[first])
        if distance <= _GRADIENT_LIMIT:
            return distance
        raise WrongResultError(
            f"its gradient of {parameter} differs by {distance:.0%} from {first}'s"
        )

    def timed_step(run: Run) -> Json:
        begin(f"{job.name}: timing")
        return run.timed_step()

    training.start_up()
    distances = roster.each(check)
    ready = list(distances)
    if job.new_lengths:
        shapes = {batch.length: batch for run in ready for batch in run.batches}
        attempt(partial(training.warm_up_cublas, shapes.values()))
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
    if run.name in names.RESTRICTED and set(backends) - {run.name}:
        raise WrongResultError(f"its attention ran on {' and '.join(backends)}")
    served = run.counted("served", "forward", "backward")
    layers = run.counted("layers", "served", "handed_back")
    optimizer = run.counted("optimizer", "served", "handed_back")
    if run.name not in names.OURS and (any(served.values()) or optimizer["served"]):
        raise WrongResultError("tilewave served some of its calls")
    if run.name not in (names.FUSED, names.NO_LOGITS) and any(layers.values()):
        raise WrongResultError("some of its layers were fused")
    metered = run.meter.to_dict()["whole_run"]
    return {
        "mfu": metered["mfu"],
        "mfu_bound": metered["bounds"].get("mfu"),
        "first_step_ms": run.first_step_ms,
        "profile": asdict(breakdown),
        "model_calls": None if run.name == names.COMPILED else dict(run.model_calls),
        "served_calls": served,
        "layer_calls": layers,
        "optimizer_calls": optimizer,
        "fusion": run.scope_says if run.name == names.FUSED else None,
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
