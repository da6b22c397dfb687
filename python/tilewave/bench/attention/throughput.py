"""Times workloads on the device, forward and backward, for every contender."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import NamedTuple

import torch

from tilewave.bench.attention import dropout
from tilewave.bench.attention.reference import Reference
from tilewave.bench.bursts import Bursts, timing
from tilewave.bench.contenders import Contender
from tilewave.bench.failures import Roster, WrongResultError
from tilewave.bench.gpu import Call, Gpu
from tilewave.bench.output import Json
from tilewave.bench.turns import take_turns
from tilewave.bench.workloads import Inputs, Workload, make_inputs

_BURSTS = Bursts()


class Checked(NamedTuple):
    """The call for each direction, warm and known to be right, and the largest relative error."""

    calls: dict[str, Call]
    error: float
    both_directions: Call


def measure_throughput(
    workloads: Sequence[Workload],
    dtype: torch.dtype,
    contenders: Sequence[Contender],
    gpu: Gpu,
    bursts: Bursts = _BURSTS,
    *,
    rates: bool = True,
    memory: bool = False,
) -> list[Json]:
    """Check every contender's results, then time the right ones. The workloads take turns too.

    Returns each workload's row of the report. Without `rates`, which count FLOPs as in a plain
    workload, a result has its error and the sum of its times.
    """
    rosters = {workload: Roster(contenders) for workload in workloads}

    def check_all(workload: Workload) -> dict[Contender, Checked]:
        problem = cache(partial(make_problem, workload, dtype, gpu.device))
        return rosters[workload].each(lambda contender: check(contender, *problem()))

    checked = {workload: check_all(workload) for workload in workloads}
    turns = {
        (workload, contender, direction): rosters[workload].guarded(
            contender, partial(bursts.turn, gpu, call, contender.scope)
        )
        for workload in workloads
        for contender, own in checked[workload].items()
        for direction, call in own.calls.items()
    }
    samples = take_turns(turns, rounds=bursts.rounds, seed=workloads[0].name)

    def figures(workload: Workload, contender: Contender) -> Json:
        calls, error, both_directions = checked[workload][contender]
        result: Json = {each: timing(samples[workload, contender, each]) for each in calls}
        if rates:
            for direction, time in result.items():
                time["tflops"] = workload.flops(direction) / time["ms"] / 1e9
        else:
            total = sum(time["ms"] for time in result.values())
            result |= {"sum": {"ms": total}, "relative_error": error}
        if memory:
            with contender.scope():
                result["peak_bytes"] = gpu.peak_bytes(both_directions)
        return result

    return [
        asdict(workload) | {"results": roster.results(partial(figures, workload))}
        for workload, roster in rosters.items()
    ]


def make_problem(
    workload: Workload, dtype: torch.dtype, device: torch.device
) -> tuple[Inputs, Reference]:
    """The inputs that every contender gets, and what its results are checked against."""
    inputs = make_inputs(workload, dtype, device)
    return inputs, Reference(inputs)


def check(contender: Contender, inputs: Inputs, reference: Reference) -> Checked:
    """Raises WrongResultError unless the contender's output and gradients are right."""
    if inputs.dropout:
        reference = Reference(inputs, dropout.kept_weights(contender, inputs))

    forward = contender.bind(inputs)
    torch.manual_seed(dropout.SEED)
    with contender.scope():
        out = forward()
        backward = partial(inputs.gradients, out)
        gradients = backward() if inputs.q.requires_grad else ()
        if contender.deterministic and not all(map(torch.equal, gradients, backward())):
            raise WrongResultError("its gradients differ from one run to the next")
    error = reference.check([out, *gradients])

    calls: dict[str, Call] = {}
    if not contender.deterministic:
        calls["forward"] = forward
    if gradients:
        calls["backward"] = backward
    return Checked(calls, error, lambda: inputs.gradients(forward()))
