"""Which figures are only bounds, and in which direction."""

from collections.abc import Iterable, Mapping
from typing import Literal

from tilewave._meter.native import COUNTS, Count, Row

# "either" is for a figure that both misses some work and holds too much of other work.
Bound = Literal["lower", "upper", "either"]

SHARES: dict[Count, str] = {"useful": "mfu", "conventional": "conventional_mfu", "executed": "hfu"}


def bounds_of_counts(rows: Iterable[Row], *, misses_calls: bool = False) -> dict[Count, Bound]:
    """An exact count has no entry. `misses_calls` says that some calls may have left no row."""
    bounds: dict[Count, Bound] = dict.fromkeys(COUNTS, "lower") if misses_calls else {}
    for row in rows:
        if row.basis == "exact":
            continue
        bound: Bound = "lower" if row.basis == "no formula" else "upper"
        for count in COUNTS if row.phase in ("forward", "backward") else COUNTS[2:]:
            if (count, row.basis) != ("conventional", "unread mask"):
                bounds[count] = bound if bounds.get(count, bound) == bound else "either"
    return bounds


def with_rates(counts: Mapping[Count, Bound], *, has_model_flops: bool) -> dict[str, Bound]:
    """By the name of each figure: the counts, and the rates and shares that follow from them."""
    figures: dict[str, Bound] = {}
    for count, bound in counts.items():
        figures[count] = bound
        if not (has_model_flops and count == "useful"):
            figures |= {f"{count}_tflops": bound, SHARES[count]: bound}
    return figures


def marked(figure: str, bound: Bound | None) -> str:
    """For a table."""
    return {None: "", "lower": ">= ", "upper": "<= ", "either": "~ "}[bound] + figure


def in_words(bound: Bound) -> str:
    return {"lower": "at least", "upper": "at most", "either": "roughly"}[bound]
