"""Decides whether a call overlaps, and how.

Ranks with different plans would hang or mix rows up. So a decision follows only from sizes that the
ranks have compared, and from measurements that rank 0 has handed to all.
"""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

from tilewave.distributed import _calibration, _chunked, _model
from tilewave.distributed._call import Call, Collective
from tilewave.distributed._communicators import MOST_BYTES
from tilewave.distributed._link import Link, uses_of
from tilewave.distributed._model import Curve, Curves, Model, Plan, Shape, even_plan, wave_ns
from tilewave.distributed._records import Records
from tilewave.distributed._room import NoRoomError, reserve
from tilewave.distributed._timing import calls_per_turn, race

# In percent: what a plan must gain when it was timed, and when it is only predicted.
_TIMED_MARGIN = 3
_PREDICTED_MARGIN = 10
_ROUNDS = 7
_PINNED_COMM_SMS = 8
_CHUNKED_BANDS = (2, 4, 8)
_KERNELS_DTYPES = (torch.bfloat16, torch.float16)
# What the host needs to enqueue a signalled call, and each of its bands.
_HOST_NS, _HOST_NS_PER_BAND = 50_000, 25_000


class Decision(NamedTuple):
    plan: Plan | None  # None for the baseline.
    why: str


class Trial(NamedTuple):
    """What was measured for one collective, dtype, n and k. Times are in ns."""

    m: int
    outer: int
    cublas: int  # This and `wave` are for the model, and 0 if our kernel was no candidate.
    wave: int
    baseline: int
    best_plans: list[Any]  # Each plan's time and its fields, fastest first.


class Topic(NamedTuple):
    """Calls that differ only in their rows share one trial."""

    collective: Collective
    dtype: torch.dtype
    n: int
    k: int
    uneven: bool
    in_pieces: bool
    keeps_gathered: bool


def _topic(call: Call) -> Topic:
    (k, n), is_uneven = call.b.shape, call.send_rows is not None
    return Topic(call.collective, call.a.dtype, n, k, is_uneven, call.outer > 1, call.keep_gathered)


def shape_of(call: Call, ranks: int) -> Shape:
    rows, k = call.a.shape
    m = rows * ranks if call.collective == "all_gather" else rows
    return Shape(call.collective, ranks, m, call.b.shape[1], k)


def _judge(plan: Plan, baseline: int, ns: int, was_cached: bool) -> Decision:
    why = f"{'cached' if was_cached else 'timed'} at {baseline / ns:.2f}x"
    if baseline * 100 >= ns * (100 + _TIMED_MARGIN):
        return Decision(plan, why)
    return Decision(None, f"the best plan was {why}, under the margin of {_TIMED_MARGIN}%")


def _scratch_bytes(call: Call, shape: Shape) -> int:
    """The most that any plan holds at once: the result, staging and reordered copies."""
    rows = max(shape.m, sum(call.receive_rows or ()))
    return (3 * rows * (shape.n + shape.k) + shape.n * shape.k) * call.a.itemsize


class Planner:
    """Without `can_signal`, or for other dtypes than the kernel's, its only plans are chunked."""

    def __init__(self, link: Link, can_signal: bool = True) -> None:
        self.link = link
        self.can_signal = can_signal
        self._records = Records(link)
        self._curves: dict[Collective, Curves] = {}
        self._trials: dict[Hashable, tuple[Trial, bool] | str] = {}  # Or why there is none.
        self._decisions: dict[Hashable, Decision] = {}
        self._uneven_calls: Counter[Hashable] = Counter()

    def decide(self, call: Call) -> Decision:
        """For a call with n and k from 1, and rows from 1 unless its shares are uneven."""
        is_uneven = call.send_rows is not None
        rows = None if is_uneven else len(call.a)
        key = (_topic(call), rows, call.outer, call.bands)
        if (decision := self._decisions.get(key)) is not None:
            return decision
        if call.bands is not None:
            plan = self._pinned(call, call.bands)
            self.link.communicators.adopted |= uses_of(call.collective, plan)
            decision = self._decisions[key] = Decision(plan, "pinned")
        elif is_uneven:
            decision = self._decide_uneven(call, key)
        else:
            shape = shape_of(call, self.link.group.size)
            decision = self._decisions[key] = self._choose(call, shape)
        if lost := self.link.communicators.keep_only_adopted():
            try:
                _calibration.connect(self.link, lost)
            except NoRoomError:  # Each plan then has to find its memory again.
                self.forget_decisions()
                return self.decide(call)
        return decision

    def forget_decisions(self) -> None:
        """And free their communicators. What was measured stays."""
        self._decisions.clear()
        self.link.communicators.adopted.clear()
        self.link.communicators.keep_only_adopted()

    def caps(self, collective: Collective) -> list[int]:
        """Those that hold, and whose communicator alone is within the limit on memory."""
        communicators = self.link.communicators
        caps = communicators.settings.caps if self.can_signal else []
        return [
            cap for cap in caps if communicators.projected_bytes({(cap, collective)}) <= MOST_BYTES
        ]

    def curves(self, collective: Collective) -> Curves:
        if collective not in self._curves:
            caps = self.caps(collective)
            stored, _ = self._records.recall(
                {"curves": collective, "caps": caps},
                lambda: _calibration.measure_curves(self.link, collective, caps),
            )
            self._curves[collective] = {int(cap): Curve(*fields) for cap, fields in stored.items()}
        return self._curves[collective]

    def model(self, call: Call, shape: Shape) -> Model:
        trial, _ = self._trial(call, shape)
        return Model(self._records.sms, trial.wave, self.curves(call.collective))

    def chunked_plans(self, call: Call) -> list[Plan]:
        plans = {_chunked.even_plan(call, self.link.group.size, bands) for bands in _CHUNKED_BANDS}
        return sorted(plan for plan in plans if len(plan.band_ends) > 1)

    def with_last_cap(self, collective: Collective, plan: Plan) -> Plan:
        """All SMs are free for the last band, so it gets the widest cap that memory allows. That
        leaves at least half of the limit to the plans of other shapes.
        """
        communicators = self.link.communicators
        caps = [
            cap
            for cap in self.caps(collective)
            if 2 * communicators.projected_bytes({(cap, collective)}) <= MOST_BYTES
            and communicators.could_adopt(uses_of(collective, plan._replace(last_sms=cap)))
        ]
        return plan._replace(last_sms=max([plan.comm_sms, *caps]))

    def _has_kernel_for(self, call: Call) -> bool:
        return self.can_signal and call.a.dtype in _KERNELS_DTYPES

    def _pinned(self, call: Call, bands: int) -> Plan:
        ranks, bands, cap = (
            self.link.group.size,
            min(bands, _model.limits().bands),
            _PINNED_COMM_SMS,
        )
        if not self._has_kernel_for(call) or cap not in self.link.communicators.settings.caps:
            return _chunked.even_plan(call, ranks, bands)
        if call.send_rows is None:
            return even_plan(shape_of(call, ranks), bands, cap)._replace(last_sms=cap)
        return Plan(cap, tuple(range(1, min(bands, self.link.most_bands(call)) + 1)), cap)

    def _decide_uneven(self, call: Call, key: Hashable) -> Decision:
        """No rank knows the others' rows, so the first call that is large enough decides for all.

        To find it, the ranks compare their rows on calls 1, 2, 4, 8 and so on.
        """
        self._uneven_calls[key] += 1
        if self._uneven_calls[key].bit_count() == 1:
            ranks = self.link.group.size
            share = -(-max(self.link.group.exchange(len(call.a))) // ranks)
            shape = shape_of(call, ranks)._replace(m=share * ranks)
            if self.obstacle(call, shape) is None:
                decision = self._decisions[key] = self._choose(call, shape)
                return decision
        return Decision(None, "no call so far could overlap")

    def obstacle(self, call: Call, shape: Shape) -> str | None:
        """Why the call is not worth measuring, if it is not."""
        limits = _model.limits()
        # Within one wave, no band is finished before the others.
        if shape.m * shape.n <= limits.sms * limits.tile_rows * limits.tile_columns:
            return "the product is a single wave of tiles"
        if shape.n % 8 or shape.k % 8:
            return "n or k is no multiple of 8, which would take copies"
        if call.outer > 1 and shape.m % (shape.ranks * call.outer * limits.tile_rows):
            return "a rank's rows lie in pieces that are not whole tiles"
        if self.link.most_bands(call) < 2:
            return "the ranks' rows lie in too many pieces"
        if len(even_plan(shape, 2, 2).band_ends) < 2:
            return "the rows are too few for two bands"
        return None

    def _choose(self, call: Call, shape: Shape) -> Decision:
        if (obstacle := self.obstacle(call, shape)) is not None:
            return Decision(None, obstacle)
        communicators, why = self.link.communicators, "no plan is left within the limit on memory"
        try:
            trial, was_cached = self._trial(call, shape)
            for ns, (comm_sms, ends, last_sms) in trial.best_plans:
                plan = Plan(comm_sms, tuple(ends), last_sms)
                if not communicators.could_adopt(uses := uses_of(call.collective, plan)):
                    continue
                if plan.is_chunked and shape.m < trial.m:  # It has no model.
                    why = f"the plans that are left are chunked, and were timed for m = {trial.m}"
                    continue
                if (trial.m, trial.outer) == (shape.m, call.outer):
                    decision = _judge(plan, trial.baseline, ns, was_cached)
                else:
                    decision = self._extrapolate(call, shape, trial, plan, ns)
                if decision.plan is not None:
                    reserve(self.link, 0, uses)
                    communicators.adopted |= uses
                return decision
        except NoRoomError as error:
            return Decision(None, str(error))
        return Decision(None, why)

    def _extrapolate(
        self, call: Call, shape: Shape, trial: Trial, timed_plan: Plan, timed_ns: int
    ) -> Decision:
        if not timed_plan.is_chunked:
            plan, baseline, ns = self._predict(call, shape, trial, timed_plan, timed_ns)
        else:  # Larger bands only waste less.
            plan = _chunked.even_plan(call, shape.ranks, len(timed_plan.band_ends))
            baseline, ns = trial.baseline, timed_ns
        why = f"predicted at {baseline / ns:.2f}x from m = {trial.m}"
        if baseline * 100 >= ns * (100 + _PREDICTED_MARGIN):
            return Decision(plan, why)
        return Decision(None, f"the best plan is {why}, under the margin of {_PREDICTED_MARGIN}%")

    def _predict(
        self, call: Call, shape: Shape, trial: Trial, timed_plan: Plan, timed_ns: int
    ) -> tuple[Plan, int, int]:
        """The timed plan's SMs with new cuts, the baseline's time, and the plan's. The model's
        error at the timed m is corrected, but only in the baseline's favour.
        """
        model, timed_shape = self.model(call, shape), shape._replace(m=trial.m)
        # cuBLAS's time may follow the rows or, if the timed m left SMs idle, the waves.
        cublas = min(
            trial.cublas * shape.m // trial.m,
            trial.cublas * model.gemm(shape) // model.gemm(timed_shape),
        )
        baseline = cublas + model.collective(shape)
        expected = trial.cublas + model.collective(timed_shape)
        baseline = min(baseline, baseline * trial.baseline // expected)

        (plan,) = (
            p for p in self._candidates(call, shape, model) if p.comm_sms == timed_plan.comm_sms
        )
        ns = model.predict(shape, plan)
        ns = max(
            ns,
            ns * timed_ns // model.predict(timed_shape, timed_plan),
            _HOST_NS + _HOST_NS_PER_BAND * len(plan.band_ends),
        )
        return plan._replace(last_sms=timed_plan.last_sms), baseline, ns

    def _candidates(self, call: Call, shape: Shape, model: Model) -> list[Plan]:
        most = self.link.most_bands(call)
        return [
            plan if len(plan.band_ends) <= most else even_plan(shape, most, plan.comm_sms)
            for plan in model.best_plans(shape)
        ]

    def _trial(self, call: Call, shape: Shape) -> tuple[Trial, bool]:
        """With whether it was cached. One that lacked memory is not tried again in this process."""
        if (topic := _topic(call)) not in self._trials:
            caps = self.caps(call.collective) if self._has_kernel_for(call) else []
            # What this run has adopted may rule some out, which a run with room must still try.
            plans = [self.with_last_cap(call.collective, Plan(cap, ())) for cap in caps]
            last_caps = {
                plan.comm_sms: plan.last_sms
                for plan in plans
                if self.link.communicators.could_adopt(uses_of(call.collective, plan))
            }
            try:
                fields, was_cached = self._records.recall(
                    topic._asdict() | {"dtype": str(topic.dtype), "caps": last_caps},
                    lambda: self._try(call, shape, last_caps)._asdict(),
                )
                self._trials[topic] = Trial(**fields), was_cached
            except NoRoomError as error:
                self._trials[topic], was_cached = f"{error} to measure", False
            if not was_cached:
                torch.cuda.empty_cache()  # Of the measurement's buffers.
        if isinstance(found := self._trials[topic], str):
            raise NoRoomError(found)
        return found

    def _try(self, call: Call, shape: Shape, last_caps: dict[int, int]) -> Trial:
        """Time the model's best plans and the chunked ones beside the baseline, on the call's own
        operands. `last_caps` has each cap to try, with that of its last band.
        """
        link, collective = self.link, call.collective
        # First, so that the process group has its connections before we see what memory is left.
        (serial,) = race(link, [partial(link.baseline, call)], rounds=1, calls=1)
        plans, cublas, wave = self.chunked_plans(call), 0, 0
        if last_caps:
            curves, sms = self.curves(collective), self._records.sms
            reserve(link, _scratch_bytes(call, shape), set())
            cublas, ours = _calibration.measure_gemms(link, call, shape)
            wave = wave_ns(shape, sms, ours)
            best = self._candidates(call, shape, Model(sms, wave, curves))
            plans += [
                p._replace(last_sms=last_caps[p.comm_sms]) for p in best if p.comm_sms in last_caps
            ]
        uses = {use for plan in plans for use in uses_of(collective, plan)}
        reserve(link, _scratch_bytes(call, shape), uses)
        contenders = [partial(link.run, call, plan) for plan in (None, *plans)]
        baseline, *times = race(link, contenders, rounds=_ROUNDS, calls=calls_per_turn(serial))
        ranking = sorted(zip(times, plans, strict=True))
        return Trial(shape.m, call.outer, cublas, wave, baseline, ranking)
