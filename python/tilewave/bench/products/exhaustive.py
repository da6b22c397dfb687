"""Checks the planner's prediction by timing every way to cut the rows."""

from functools import partial
from itertools import combinations

from tilewave.distributed._call import Call
from tilewave.distributed._link import Link
from tilewave.distributed._model import Plan, Shape, even_plan
from tilewave.distributed._timing import race

# They can be grouped in 128 ways.
_PIECES = 8
_FINALISTS = 4


def every_plan(shape: Shape, caps: list[int]) -> list[Plan]:
    """All groupings of up to eight even pieces into bands, under each cap."""
    *cuts, end = even_plan(shape, _PIECES, caps[0]).band_ends
    return [
        Plan(cap, (*chosen, end))
        for cap in caps
        for count in range(len(cuts) + 1)
        for chosen in combinations(cuts, count)
    ]


def finalists(link: Link, call: Call, plans: list[Plan], calls: int) -> list[Plan]:
    """The fastest few after one turn each. They need timing again, since luck chose them too."""
    times = race(link, [partial(link.signalled, call, p) for p in plans], rounds=1, calls=calls)
    return [plan for _, plan in sorted(zip(times, plans, strict=True))[:_FINALISTS]]
