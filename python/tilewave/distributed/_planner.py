"""Decides whether a call overlaps, and how.

Ranks with different plans would hang or mix rows up. So a decision follows only from sizes that the
ranks have compared, and from measurements that rank 0 has handed to all.
"""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from tilewave.distributed import _calibration, _model
from tilewave.distributed._call import Call, Collective
from tilewave.distributed._link import Link
from tilewave.distributed._model import Curve, Curves, Model, Plan, Shape, even_plan, wave_ns
from tilewave.distributed._records import Records
from tilewave.distributed._timing import calls_per_turn, race

# In percent: what a plan must gain when it was timed, and when it is only predicted.
_TIMED_MARGIN = 3
_PREDICTED_MARGIN = 10
_ROUNDS = 7
_PINNED_COMM_SMS = 8
# What the host needs to enqueue a signalled call, and each of its bands.
_HOST_NS, _HOST_NS_PER_BAND = 50_000, 25_000


class Decision(NamedTuple):
    plan: Plan | None  # None for the baseline.
    why: str


class Trial(NamedTuple):
    """What was measured for one collective, dtype, n and k. Times are in ns."""

    m: int
    outer: int
    cublas: int
    wave: int
    baseline: int
    best_time: int
    best_plan: list[int]


def shape_of(call: Call, ranks: int) -> Shape:
    rows, k = call.a.shape
    m = rows * ranks if call.collective == "all_gather" else rows
    return Shape(call.collective, ranks, m, call.b.shape[1], k)


class Planner:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._records = Records(link)
        self._curves: dict[Collective, Curves] = {}
        self._trials: dict[Hashable, tuple[Trial, bool]] = {}
        self._decisions: dict[Hashable, Decision] = {}
        self._uneven_calls: Counter[Hashable] = Counter()

    def decide(self, call: Call) -> Decision:
        """For a call with n and k from 1, and rows from 1 unless its shares are uneven."""
        is_uneven = call.send_rows is not None
        rows = None if is_uneven else len(call.a)
        key = (call.collective, call.a.dtype, rows, call.b.shape, call.outer, call.bands)
        if (decision := self._decisions.get(key)) is not None:
            return decision
        if call.bands is not None:
            decision = Decision(self._pinned(call, call.bands), "pinned")
        elif is_uneven:
            return self._decide_uneven(call, key)
        else:
            decision = self._choose(call, shape_of(call, self.link.group.size))
        self._decisions[key] = decision
        return decision

    def curves(self, collective: Collective) -> Curves:
        if collective not in self._curves:
            stored, _ = self._records.recall(
                {"curves": collective}, lambda: _calibration.measure_curves(self.link, collective)
            )
            self._curves[collective] = {int(cap): Curve(*fields) for cap, fields in stored.items()}
        return self._curves[collective]

    def model(self, call: Call, shape: Shape) -> Model:
        trial, _ = self._trial(call, shape)
        return Model(self._records.sms, trial.wave, self.curves(call.collective))

    def _pinned(self, call: Call, bands: int) -> Plan:
        ranks, bands = self.link.group.size, min(bands, _model.limits().bands)
        if call.send_rows is None:
            return even_plan(shape_of(call, ranks), bands, _PINNED_COMM_SMS)
        return Plan(_PINNED_COMM_SMS, tuple(range(1, min(bands, self.link.most_bands(call)) + 1)))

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
        trial, was_cached = self._trial(call, shape)
        if (trial.m, trial.outer) != (shape.m, call.outer):
            return self._extrapolate(call, shape, trial)
        wins = trial.baseline * 100 >= trial.best_time * (100 + _TIMED_MARGIN)
        why = f"{'cached' if was_cached else 'timed'} at {trial.baseline / trial.best_time:.2f}x"
        if wins:
            return Decision(Plan.from_numbers(trial.best_plan), why)
        return Decision(None, f"the best plan was {why}, under the margin of {_TIMED_MARGIN}%")

    def _extrapolate(self, call: Call, shape: Shape, trial: Trial) -> Decision:
        """The timed plan's SMs with new cuts. The model's error at the timed m is corrected, but
        only in the baseline's favour.
        """
        model = self.model(call, shape)
        timed_shape, timed_plan = shape._replace(m=trial.m), Plan.from_numbers(trial.best_plan)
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
            ns * trial.best_time // model.predict(timed_shape, timed_plan),
            _HOST_NS + _HOST_NS_PER_BAND * len(plan.band_ends),
        )
        why = f"predicted at {baseline / ns:.2f}x from m = {trial.m}"
        if baseline * 100 >= ns * (100 + _PREDICTED_MARGIN):
            return Decision(plan, why)
        return Decision(None, f"the best plan is {why}, under the margin of {_PREDICTED_MARGIN}%")

    def _candidates(self, call: Call, shape: Shape, model: Model) -> list[Plan]:
        most = self.link.most_bands(call)
        return [
            plan if len(plan.band_ends) <= most else even_plan(shape, most, plan.comm_sms)
            for plan in model.best_plans(shape)
        ]

    def _trial(self, call: Call, shape: Shape) -> tuple[Trial, bool]:
        topic = {
            "collective": call.collective,
            "dtype": str(call.a.dtype),
            "n": shape.n,
            "k": shape.k,
            "uneven": call.send_rows is not None,
            "in_pieces": call.outer > 1,
        }
        key = tuple(topic.values())
        if key not in self._trials:
            fields, was_cached = self._records.recall(
                topic, lambda: self._try(call, shape)._asdict()
            )
            self._trials[key] = Trial(**fields), was_cached
        return self._trials[key]

    def _try(self, call: Call, shape: Shape) -> Trial:
        """Time the model's best plans beside the baseline, on the call's own operands."""
        link, sms = self.link, self._records.sms
        curves = self.curves(call.collective)
        cublas, ours = _calibration.measure_gemms(link, call, shape)
        wave = wave_ns(shape, sms, ours)
        model = Model(sms, wave, curves)
        plans = self._candidates(call, shape, model)
        baseline, *times = race(
            link,
            [partial(link.baseline, call), *(partial(link.signalled, call, p) for p in plans)],
            rounds=_ROUNDS,
            calls=calls_per_turn(cublas + model.collective(shape)),
        )
        timed = zip(times, (plan.numbers() for plan in plans), strict=True)
        return Trial(shape.m, call.outer, cublas, wave, baseline, *min(timed))
