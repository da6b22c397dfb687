"""`--sustained`: forward plus backward on a card that gets no rest."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cache, partial

import torch

from tilewave.bench.attention.throughput import make_problem
from tilewave.bench.bursts import timing
from tilewave.bench.contenders import Contender
from tilewave.bench.failures import Roster
from tilewave.bench.gpu import Call, Gpu, SustainedTurn
from tilewave.bench.output import Json
from tilewave.bench.turns import take_turns
from tilewave.bench.workloads import DIRECTIONS, Inputs, Workload

_WARM_UP_SECONDS = 4.0
_LEAD_IN_SECONDS = 0.25  # Or whoever goes first would inherit the clock of the workload before.
_TURN_SECONDS = 0.4
_REPLAY_SECONDS = 0.004
_MOST_STEPS = 32


class SustainedRun:
    """Prepare every workload, then measure them in a row. The first one warms the card."""

    def __init__(self, dtype: torch.dtype, contenders: Sequence[Contender], gpu: Gpu) -> None:
        self._dtype, self._contenders, self._gpu = dtype, contenders, gpu
        self._prepared: dict[Workload, tuple[Roster[Contender], dict[Contender, Call]]] = {}
        self._is_warm = False

    def prepare(self, workload: Workload) -> None:
        """Capture each contender's steps in a graph, and check what a replay computes."""
        problem = cache(partial(make_problem, workload, self._dtype, self._gpu.device))

        def capture(contender: Contender) -> Call:
            inputs, reference = problem()
            step = partial(_step, contender, inputs)
            with contender.scope():
                replay, results = self._gpu.capture(step, _steps(workload))
            replay()
            reference.check(results)
            return replay

        roster = Roster(self._contenders)
        self._prepared[workload] = roster, roster.each(capture)

    def measure(self, workload: Workload) -> Json:
        """Its row of the report. The power sensor is too slow to tell the contenders apart."""
        roster, replays = self._prepared[workload]

        def run(seconds: float, rounds: int) -> dict[Contender, list[SustainedTurn]]:
            turns = roster.turns(lambda each: self._gpu.keep_busy(replays[each], seconds))
            return take_turns(turns, rounds=rounds, seed=workload.name, mirrored=True)

        lead_in_seconds = _LEAD_IN_SECONDS if self._is_warm else _WARM_UP_SECONDS
        self._is_warm |= any(run(lead_in_seconds / max(1, len(replays)), rounds=1).values())
        turns = run(_TURN_SECONDS, rounds=2)
        return asdict(workload) | {
            "results": roster.results(lambda each: _figures(turns[each], workload)),
            "watts": _median(turn.watts for own in turns.values() for turn in own),
        }


def _steps(workload: Workload) -> int:
    """How many a graph holds: enough that launching it costs next to nothing."""
    return max(1, min(_MOST_STEPS, round(_REPLAY_SECONDS / workload.rough_seconds())))


def _step(contender: Contender, inputs: Inputs) -> list[torch.Tensor]:
    """The output and gradients. New leaves keep all of autograd's work on the current stream."""
    q, k, v = (tensor.detach().requires_grad_() for tensor in inputs[:3])
    inputs = inputs._replace(q=q, k=k, v=v)
    out = contender.bind(inputs)()
    return [out.detach(), *inputs.gradients(out)]


def _figures(turns: Sequence[SustainedTurn], workload: Workload) -> Json:
    """A mean, since the clock moves about at the power limit, and throughput counts all of that."""

    def per_step(seconds: list[float]) -> float:
        return statistics.fmean(seconds) / _steps(workload)

    settled = [turn.samples[len(turn.samples) // 2 :] for turn in turns]
    time = timing(settled, per_step)
    return {
        "sum": time | {"tflops": sum(map(workload.flops, DIRECTIONS)) / time["ms"] / 1e9},
        "stretch_ms": [timing([samples], per_step)["ms"] for samples in settled],
        "sm_mhz": _median(turn.sm_mhz for turn in turns),
    }


def _median(readings: Iterable[float | None]) -> float | None:
    known = [reading for reading in readings if reading is not None]
    return statistics.median(known) if known else None
