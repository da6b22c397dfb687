"""Plans, and the library's model of how long they take."""

from functools import cache
from typing import NamedTuple, get_args

from tilewave._library import ops
from tilewave.distributed._call import Collective

# The library's numbers for them.
COLLECTIVES: dict[Collective, int] = {name: at for at, name in enumerate(get_args(Collective))}


class Limits(NamedTuple):
    bands: int
    runs: int  # Of consecutive rows, in one launch of the kernel.
    tile_rows: int
    tile_columns: int
    sms: int  # The model's default, which all ranks know without an exchange.


@cache
def limits() -> Limits:
    """Only a build with the kernels has them."""
    return Limits(*ops._plan_limits())


class Curve(NamedTuple):
    """One collective, under one cap on NCCL's SMs."""

    points: list[list[int]]  # [bytes, ns], by rising size.
    drag_percent: int  # Of the collective's time: what a product loses beside it.


# By cap, and 0 for none.
Curves = dict[int, Curve]


class Shape(NamedTuple):
    """One rank's product. For an all-gather, m counts the gathered rows."""

    collective: Collective
    ranks: int
    m: int
    n: int
    k: int

    def numbers(self) -> list[int]:
        return [COLLECTIVES[self.collective], *self[1:]]


class Plan(NamedTuple):
    """The ends count the product's rows for an all-reduce, and otherwise a rank's share's."""

    comm_sms: int  # 0 for a chunked plan: PyTorch's product, and the process group's collective.
    band_ends: tuple[int, ...]
    last_sms: int = 0  # The cap for the band that follows the product. 0 is none.

    @property
    def is_chunked(self) -> bool:
        return self.comm_sms == 0

    @classmethod
    def from_numbers(cls, numbers: list[int]) -> "Plan":
        return cls(numbers[0], tuple(numbers[1:]))

    def numbers(self) -> list[int]:
        return [self.comm_sms, *self.band_ends]

    def __str__(self) -> str:
        sizes = [end - begin for begin, end in zip((0, *self.band_ends), self.band_ends)]  # noqa: B905
        way = "on PyTorch's product" if self.is_chunked else f"{self.comm_sms} SMs for NCCL"
        return f"bands of {', '.join(map(str, sizes))} rows, {way}"


def even_plan(shape: Shape, bands: int, comm_sms: int) -> Plan:
    """Bands of about equal size: `bands` of them, or as many as the rows allow."""
    return Plan.from_numbers(ops._even_plan(shape.numbers(), bands, comm_sms))


def wave_ns(shape: Shape, sms: int, gemm_ns: int) -> int:
    """The model's figure for a product of `shape` that took `gemm_ns` on all SMs."""
    return int(ops._wave_ns(shape.numbers(), sms, gemm_ns))


def _sustainable(points: list[list[int]]) -> list[list[int]]:
    """With no more bandwidth than the largest has: small, repeated transfers stay in caches."""
    most_bytes, most_ns = points[-1]
    return [[size, max(ns, size * most_ns // most_bytes)] for size, ns in points]


class Model:
    """For one collective, n and k. Times are in ns."""

    def __init__(self, sms: int, wave_ns: int, curves: Curves) -> None:
        self._table = [[sms, wave_ns]] + [
            [cap, drag, *(number for point in _sustainable(points) for number in point)]
            for cap, (points, drag) in sorted(curves.items())
        ]

    def gemm(self, shape: Shape) -> int:
        return int(ops._predict_gemm(shape.numbers(), self._table))

    def collective(self, shape: Shape) -> int:
        return int(ops._predict_collective(shape.numbers(), self._table))

    def predict(self, shape: Shape, plan: Plan) -> int:
        return int(ops._predict(shape.numbers(), self._table, plan.numbers()))

    def best_plans(self, shape: Shape) -> list[Plan]:
        """One for each cap, fastest first."""
        return [Plan.from_numbers(row) for row in ops._best_plans(shape.numbers(), self._table)]
