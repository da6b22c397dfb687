"""`--sustained`: forward plus backward on a card that gets no rest."""

import random
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tilewave.bench.attention.reference import Reference
from tilewave.bench.attention.throughput import make_problem
from tilewave.bench.contenders import Contender
from tilewave.bench.failures import Failure, attempt
from tilewave.bench.gpu import Call, Gpu, Sample, Stretch
from tilewave.bench.workloads import Inputs, Workload

_WARM_UP_SECONDS = 4.0
_LEAD_IN_SECONDS = 0.25  # Or whoever goes first would inherit the clock of the workload before.
_STRETCH_SECONDS = 0.4
_REPLAY_SECONDS = 0.004
_MOST_STEPS = 32


@dataclass(frozen=True)
class Steady:
    """The time of a forward and a backward pass, over all stretches and in each."""

    seconds: float
    stretch_seconds: Sequence[float]
    host_bound: bool
    sm_mhz: float | None


@dataclass(frozen=True)
class SustainedResult:
    """By contender's name: its time, or why it has none. The power sensor is too slow for that."""

    workload: Workload
    outcomes: Mapping[str, Steady | Failure]
    watts: float | None = None


class SustainedRun:
    """Prepare every workload, then measure them in a row. The first one warms the card."""

    def __init__(self, dtype: torch.dtype, contenders: Sequence[Contender], gpu: Gpu) -> None:
        self._dtype, self._contenders, self._gpu = dtype, contenders, gpu
        self._replays: dict[Workload, dict[str, Call | Failure]] = {}
        self._is_warm = False

    def prepare(self, workload: Workload) -> None:
        """Capture each contender's steps in a graph, and check what a replay computes."""
        problem = attempt(partial(make_problem, workload, self._dtype, self._gpu.device))
        self._replays[workload] = {
            contender.name: problem
            if isinstance(problem, Failure)
            else attempt(partial(self._capture, contender, _steps(workload), *problem))
            for contender in self._contenders
        }

    def measure(self, workload: Workload) -> SustainedResult:
        """Run the contenders in a shuffled order and then in reverse, which cancels a drift."""
        replays = self._replays[workload]
        order = [name for name, replay in replays.items() if not isinstance(replay, Failure)]
        random.Random(workload.name).shuffle(order)

        def run(name: str, seconds: float) -> list[Stretch]:
            if isinstance(replay := replays[name], Failure):
                return []
            stretch = attempt(partial(self._gpu.keep_busy, replay, seconds))
            if isinstance(stretch, Failure):
                replays[name] = stretch
                return []
            self._is_warm = True
            return [stretch]

        lead_in_seconds = _LEAD_IN_SECONDS if self._is_warm else _WARM_UP_SECONDS
        for name in order:
            run(name, lead_in_seconds / len(order))
        stretches: dict[str, list[Stretch]] = {name: [] for name in order}
        for name in (*order, *reversed(order)):
            stretches[name] += run(name, _STRETCH_SECONDS)

        outcomes = {
            name: replay if isinstance(replay, Failure) else _steady(stretches[name], workload)
            for name, replay in replays.items()
        }
        watts = _median(stretch.watts for own in stretches.values() for stretch in own)
        return SustainedResult(workload, outcomes, watts)

    def _capture(
        self, contender: Contender, steps: int, inputs: Inputs, reference: Reference
    ) -> Call | Failure:
        with contender.scope():
            replay, results = self._gpu.capture(partial(_step, contender, inputs), steps)
        replay()
        problem = reference.mismatch(results)
        return Failure("wrong", problem) if problem else replay


def _steps(workload: Workload) -> int:
    """How many a graph holds: enough that launching it costs next to nothing."""
    return max(1, min(_MOST_STEPS, round(_REPLAY_SECONDS / workload.rough_seconds())))


def _step(contender: Contender, inputs: Inputs) -> list[torch.Tensor]:
    """The output and gradients. New leaves keep all of autograd's work on the current stream."""
    q, k, v = (tensor.detach().requires_grad_() for tensor in inputs[:3])
    inputs = inputs._replace(q=q, k=k, v=v)
    out = contender.bind(inputs)()
    return [out.detach(), *inputs.gradients(out)]


def _steady(stretches: Sequence[Stretch], workload: Workload) -> Steady:
    """A mean, since the clock moves about at the power limit, and throughput counts all of that."""

    def step_seconds(samples: Sequence[Sample]) -> float:
        clean = [sample for sample in samples if sample.host_was_ahead]
        return statistics.fmean(sample.seconds for sample in clean or samples) / _steps(workload)

    settled = [stretch.samples[len(stretch.samples) // 2 :] for stretch in stretches]
    together = [sample for samples in settled for sample in samples]
    return Steady(
        seconds=step_seconds(together),
        stretch_seconds=list(map(step_seconds, settled)),
        host_bound=not any(sample.host_was_ahead for sample in together),
        sm_mhz=_median(stretch.sm_mhz for stretch in stretches),
    )


def _median(readings: Iterable[float | None]) -> float | None:
    known = [reading for reading in readings if reading is not None]
    return statistics.median(known) if known else None
