"""The measurements of one product with one collective. All ranks make them together."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations

import torch

from tilewave import distributed
from tilewave._commands.terminal import CommandError
from tilewave.bench.kernels import is_close
from tilewave.bench.output import Json
from tilewave.bench.products import async_tp
from tilewave.bench.products.shapes import Sizes, operands
from tilewave.bench.turns import take_turns
from tilewave.distributed import _calibration, _paths
from tilewave.distributed._arguments import NAMES
from tilewave.distributed._call import Call, Collective
from tilewave.distributed._link import Link
from tilewave.distributed._model import Plan, Shape, even_plan
from tilewave.distributed._planner import Planner, shape_of
from tilewave.distributed._timing import calls_per_turn, race, slowest_medians, turn_ns

_ROUNDS = 25
_EXHAUSTIVE_PARTS = 8  # They can be grouped into bands in 128 ways.
_FINALISTS = 4


def _times_ns(
    link: Link, contenders: Sequence[Callable[[], object]], calls: int, rounds: int = _ROUNDS
) -> list[int]:
    """An error ends the run, since a rank that went on alone would wait for the others forever."""
    turns = {index: partial(turn_ns, link, each, calls) for index, each in enumerate(contenders)}
    return slowest_medians(link, take_turns(turns, rounds=rounds, seed="overlap").values())


def _describe(plan: Plan | None) -> Json | None:
    return None if plan is None else plan._asdict()


def measure_case(
    planner: Planner, collective: Collective, sizes: Sizes, dtype: torch.dtype, is_exhaustive: bool
) -> Json:
    """Times are in microseconds."""
    link = planner.link
    group = link.group
    rows = sizes.m // group.size if collective == "all_gather" else sizes.m
    a, b = operands(sizes._replace(m=rows), "x @ w.T", dtype, link.device, seed=group.rank)
    call = Call(collective, a, b, None, 1, None, None, None, False)
    shape = shape_of(call, group.size)

    planned: Callable[[], torch.Tensor] = partial(getattr(distributed, NAMES[collective]), a, b)
    sent = a.new_zeros(sizes.m, sizes.k if collective == "all_gather" else sizes.n)
    send = partial(link.transfer(collective, sent), 0)
    if group.size == 1:
        planned = lambda: _paths.run_planned(planner, call).out  # noqa: E731
    chunked = _best_chunked(planner, call)
    _check(planner, call, planned, sizes)
    peers: dict[str, Callable[[], object]] = {}
    if chunked is not None:
        _check(planner, call, lambda: link.chunked(call, chunked).out, sizes)
        peers["chunked"] = partial(link.chunked, call, chunked)
    if not isinstance(theirs := async_tp.contender(link, call), str):
        peers["async_tp"] = theirs

    decision = planner.decide(call)
    cublas, ours = _calibration.measure_gemms(link, call, shape, rounds=5)
    (collective_ns,) = race(link, [send], rounds=5, calls=2, is_queued=True)
    calls = calls_per_turn(cublas + collective_ns)
    contenders: list[Callable[[], object]] = [
        partial(link.baseline, call),
        planned,
        *peers.values(),
    ]
    baseline, overlapped, *others = _times_ns(link, contenders, calls)
    peers_us = {name: ns / 1e3 for name, ns in zip(peers, others, strict=True)}
    case = {
        "collective": collective,
        **sizes._asdict(),
        "cublas_us": cublas / 1e3,
        "gemm_us": ours / 1e3,
        "collective_us": collective_ns / 1e3,
        "baseline_us": baseline / 1e3,
        "overlapped_us": overlapped / 1e3,
        "chunked_us": peers_us.get("chunked"),
        "async_tp_us": peers_us.get("async_tp"),
        "speed_up": baseline / overlapped,
        "ceiling": baseline / max(cublas, collective_ns),
        "plan": _describe(decision.plan),
        "why": decision.why,
        "chunked_plan": _describe(chunked),
        "why_no_async_tp": theirs if isinstance(theirs, str) else None,
    }
    if is_exhaustive:
        case["exhaustive"] = _search(planner, call, calls)
    return case


def _best_chunked(planner: Planner, call: Call) -> Plan | None:
    if not (plans := planner.chunked_plans(call)):
        return None
    link = planner.link
    times = _times_ns(link, [partial(link.chunked, call, plan) for plan in plans], 2, rounds=3)
    return min(zip(times, plans, strict=True))[1]


def _check(planner: Planner, call: Call, planned: Callable[[], torch.Tensor], sizes: Sizes) -> None:
    def on_device(result: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        copy = result.to(call.a.device, copy=True)
        result.fill_(torch.nan)  # The next result may lie in the same memory.
        return copy

    group = planner.link.group
    planner.decide(call)  # Its trials write results too.
    expected = on_device(planner.link.baseline(call).out)
    if not all(group.exchange(is_close(on_device(planned()), expected, group.size))):
        raise CommandError(f"tilewave's result for {call.collective} at {sizes} is wrong")


def every_plan(shape: Shape, caps: list[int]) -> list[Plan]:
    """All groupings of up to eight even parts of the rows into bands, under each cap."""
    *cuts, end = even_plan(shape, _EXHAUSTIVE_PARTS, caps[0]).band_ends
    return [
        Plan(cap, (*chosen, end))
        for cap in caps
        for count in range(len(cuts) + 1)
        for chosen in combinations(cuts, count)
    ]


def _search(planner: Planner, call: Call, calls: int) -> Json | None:
    """The model's first choice, untimed, beside the best of all. None if nothing can overlap."""
    link = planner.link
    shape = shape_of(call, link.group.size)
    if planner.obstacle(call, shape) is not None or not (caps := planner.caps(call.collective)):
        return None
    model = planner.model(call, shape)
    predicted = [planner.with_last_cap(call.collective, p) for p in model.best_plans(shape)]
    plans = [planner.with_last_cap(call.collective, p) for p in every_plan(shape, caps)]
    # The fastest few after one turn each are timed again, since luck chose them too.
    times = _times_ns(link, [partial(link.signalled, call, p) for p in plans], calls, rounds=1)
    finalists = [plan for _, plan in sorted(zip(times, plans, strict=True))[:_FINALISTS]]
    last = [predicted[0], *finalists]
    times = _times_ns(link, [partial(link.signalled, call, p) for p in last], calls)
    best_time, best_plan = min(zip(times, last, strict=True))
    return {
        "plans": len(plans),
        "predicted_plan": _describe(predicted[0]),
        "model_us": model.predict(shape, predicted[0]) / 1e3,
        "predicted_plan_us": times[0] / 1e3,
        "best_plan": _describe(best_plan),
        "best_us": best_time / 1e3,
    }
