"""Times workloads on the device, forward and backward, for every contender."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from tilewave.bench.attention import dropout
from tilewave.bench.attention.reference import Reference
from tilewave.bench.contenders import Contender
from tilewave.bench.failures import Failure, attempt
from tilewave.bench.gpu import (
    HEAD_START_SECONDS,
    REST_SECONDS,
    Call,
    Gpu,
    Sample,
    Timing,
    summarize,
)
from tilewave.bench.turns import take_turns
from tilewave.bench.workloads import Inputs, Workload, make_inputs


class Plan(NamedTuple):
    """In each round, each contender and direction has a turn: a rest, a head start, and calls."""

    rounds: int = 5
    calls: int = 5
    rest_seconds: float = REST_SECONDS
    head_start_seconds: float = HEAD_START_SECONDS


USUAL_PLAN = Plan()


@dataclass(frozen=True)
class Result:
    """By contender's name: its timing in each direction, or why it has none; error and memory."""

    workload: Workload
    outcomes: Mapping[str, Mapping[str, Timing] | Failure]
    errors: Mapping[str, float] = field(default_factory=dict)
    peak_bytes: Mapping[str, int] = field(default_factory=dict)


def measure_throughput(
    workloads: Sequence[Workload],
    dtype: torch.dtype,
    contenders: Sequence[Contender],
    gpu: Gpu,
    plan: Plan = USUAL_PLAN,
) -> list[Result]:
    """Check every contender's results, then time the right ones. The workloads take turns too."""
    checked = [_check_all(workload, dtype, contenders, gpu) for workload in workloads]
    turns = {
        (index, contender.name, direction): partial(_turn, contender, call, gpu, plan)
        for index, outcomes in enumerate(checked)
        for contender in contenders
        if not isinstance(outcome := outcomes[contender.name], Failure)
        for direction, call in outcome.calls.items()
    }
    rest, rng = partial(gpu.rest, plan.rest_seconds), random.Random(workloads[0].name)
    gathered = take_turns(turns, rounds=plan.rounds, rest=rest, rng=rng)

    def timings(index: int, name: str) -> dict[str, Timing] | Failure:
        if isinstance(outcome := checked[index][name], Failure):
            return outcome
        by_direction = {}
        for direction in outcome.calls:
            if isinstance(samples := gathered[index, name, direction], Failure):
                return samples
            by_direction[direction] = summarize(samples)
        return by_direction

    return [
        Result(
            workload,
            {name: timings(index, name) for name in checked[index]},
            {name: x.error for name, x in checked[index].items() if not isinstance(x, Failure)},
        )
        for index, workload in enumerate(workloads)
    ]


class _Checked(NamedTuple):
    """The call for each direction, warm and known to be right, and the largest relative error."""

    calls: dict[str, Call]
    error: float


def make_problem(
    workload: Workload, dtype: torch.dtype, device: torch.device
) -> tuple[Inputs, Reference]:
    """The inputs that every contender gets, and what its results are checked against."""
    inputs = make_inputs(workload, dtype, device)
    return inputs, Reference(inputs)


def _check_all(
    workload: Workload, dtype: torch.dtype, contenders: Sequence[Contender], gpu: Gpu
) -> dict[str, _Checked | Failure]:
    problem = attempt(partial(make_problem, workload, dtype, gpu.device))
    if isinstance(problem, Failure):
        return {contender.name: problem for contender in contenders}
    return {each.name: attempt(partial(_check, each, *problem)) for each in contenders}


def _check(contender: Contender, inputs: Inputs, reference: Reference) -> _Checked | Failure:
    if inputs.dropout:
        kept = dropout.kept_weights(contender, inputs)
        if problem := dropout.wrong_rate(kept, inputs.dropout):
            return Failure("wrong", problem)
        reference = Reference(inputs, kept)

    forward = contender.bind(inputs)
    torch.manual_seed(dropout.SEED)
    with contender.scope():
        out = forward()
        backward = partial(inputs.gradients, out)
        gradients = backward() if inputs.q.requires_grad else ()
        if contender.deterministic and not all(map(torch.equal, gradients, backward())):
            return Failure("wrong", "its gradients differ from one run to the next")
    results = [out, *gradients]
    if problem := reference.mismatch(results):
        return Failure("wrong", problem)

    calls: dict[str, Call] = {}
    if not contender.deterministic:
        calls["forward"] = forward
    if gradients:
        calls["backward"] = backward
    return _Checked(calls, max(reference.errors(results)))


def _turn(contender: Contender, call: Call, gpu: Gpu, plan: Plan) -> list[Sample]:
    with contender.scope():
        return gpu.device_times(call, plan.calls, plan.head_start_seconds)
