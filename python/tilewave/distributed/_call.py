"""One call of a fused operation, as every path takes it: checked, and flattened to matrices."""

from typing import Literal, NamedTuple

from torch import Tensor

Collective = Literal["all_reduce", "reduce_scatter", "all_to_all", "all_gather"]


class Call(NamedTuple):
    collective: Collective
    a: Tensor  # [rows, k], with any strides.
    b: Tensor  # [k, n], with any strides.
    bias: Tensor | None  # As the user gave it, on every rank.
    # The product of a's sizes before `dim`. The unsharded rows are [outer, ranks, inner], and a
    # rank's shard is [outer, inner].
    outer: int
    send_rows: tuple[int, ...] | None  # Of an all-to-all with splits, in flattened rows.
    receive_rows: tuple[int, ...] | None
    bands: int | None
    keep_gathered: bool  # All-gather only.


class Result(NamedTuple):
    out: Tensor  # [rows, n], contiguous.
    gathered: Tensor | None  # All of a, [rows, k] in the standard order, if `keep_gathered`.
