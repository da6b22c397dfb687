"""The measurements of one product with one collective. All ranks make them together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewave import distributed
from tilewave._commands.terminal import CommandError
from tilewave.bench.products import exhaustive, shapes
from tilewave.bench.products.shapes import Sizes
from tilewave.distributed import _calibration, _paths, _plain
from tilewave.distributed._arguments import NAMES
from tilewave.distributed._call import Call, Collective
from tilewave.distributed._model import Plan
from tilewave.distributed._planner import Planner, shape_of
from tilewave.distributed._timing import calls_per_turn, race

_ROUNDS = 25


def _describe(plan: Plan | None) -> dict[str, Any] | None:
    return None if plan is None else plan._asdict()


def measure_case(
    planner: Planner, collective: Collective, sizes: Sizes, dtype: torch.dtype, is_exhaustive: bool
) -> dict[str, Any]:
    """Times are in microseconds."""
    link = planner.link
    group = link.group
    rows = sizes.m // group.size if collective == "all_gather" else sizes.m
    a, b = shapes.operands(sizes._replace(m=rows), "x @ w.T", dtype, seed=group.rank)
    call = Call(collective, a, b, None, 1, None, None, None, False)
    shape = shape_of(call, group.size)

    planned: Callable[[], torch.Tensor] = partial(getattr(distributed, NAMES[collective]), a, b)
    sent = a if collective == "all_gather" else a.new_zeros(sizes.m, sizes.n)
    send: Callable[[], object] = partial(_plain.communicate, group.process_group, call, sent)
    if group.size == 1:
        planned = lambda: _paths.run_planned(planner, call).out  # noqa: E731
        send = partial(link.transfer(collective, sent), 0)
    _check(planner, call, planned, sizes)

    decision = planner.decide(call)
    cublas, ours = _calibration.measure_gemms(link, call, shape, rounds=5)
    (collective_ns,) = race(link, [send], rounds=5, calls=2, is_queued=True)
    calls = calls_per_turn(cublas + collective_ns)
    baseline, overlapped = race(
        link, [partial(link.baseline, call), planned], rounds=_ROUNDS, calls=calls
    )
    case = {
        "collective": collective,
        **sizes._asdict(),
        "cublas_us": cublas / 1e3,
        "gemm_us": ours / 1e3,
        "collective_us": collective_ns / 1e3,
        "baseline_us": baseline / 1e3,
        "overlapped_us": overlapped / 1e3,
        "speed_up": baseline / overlapped,
        "ceiling": baseline / max(cublas, collective_ns),
        "plan": _describe(decision.plan),
        "why": decision.why,
    }
    if is_exhaustive:
        case["exhaustive"] = _search(planner, call, calls)
    return case


def _check(planner: Planner, call: Call, planned: Callable[[], torch.Tensor], sizes: Sizes) -> None:
    def on_device(result: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        copy = result.to(call.a.device, copy=True)
        result.fill_(torch.nan)  # The next result may lie in the same memory.
        return copy

    group = planner.link.group
    planner.decide(call)  # Its trials write results too.
    expected = on_device(planner.link.baseline(call).out)
    if not all(group.exchange(shapes.is_close(on_device(planned()), expected, group.size))):
        raise CommandError(f"tilewave's result for {call.collective} at {sizes} is wrong")


def _search(planner: Planner, call: Call, calls: int) -> dict[str, Any] | None:
    """The model's first choice, untimed, beside the best of all. None if nothing can overlap."""
    link = planner.link
    shape = shape_of(call, link.group.size)
    if planner.obstacle(call, shape) is not None:
        return None
    model = planner.model(call, shape)
    predicted = model.best_plans(shape)
    plans = exhaustive.every_plan(shape, [cap for cap in planner.curves(call.collective) if cap])
    last = [predicted[0], *exhaustive.finalists(link, call, plans, calls)]
    times = race(
        link, [partial(link.signalled, call, p) for p in last], rounds=_ROUNDS, calls=calls
    )
    best_time, best_plan = min(zip(times, last, strict=True))
    return {
        "plans": len(plans),
        "predicted_plan": _describe(predicted[0]),
        "model_us": model.predict(shape, predicted[0]) / 1e3,
        "predicted_plan_us": times[0] / 1e3,
        "best_plan": _describe(best_plan),
        "best_us": best_time / 1e3,
    }
