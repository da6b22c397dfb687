"""An operator's arguments: what one rank can check alone, and the shape of the result."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from tilewave.distributed._call import Collective

NAMES: dict[Collective, str] = {
    "all_reduce": "matmul_all_reduce",
    "reduce_scatter": "matmul_reduce_scatter",
    "all_to_all": "matmul_all_to_all",
    "all_gather": "all_gather_matmul",
}

# Decides a comparison of sizes. Under torch.compile, sizes that are read from data are unknown.
Decide = Callable[[bool], bool]


class Arguments(NamedTuple):
    collective: Collective
    a: Tensor
    b: Tensor
    bias: Tensor | None
    ranks: int
    bands: int | None
    dim: int = 0
    output_split_sizes: Sequence[int] | None = None
    input_split_sizes: Sequence[int] | None = None

    @property
    def has_splits(self) -> bool:
        return self.output_split_sizes is not None or self.input_split_sizes is not None

    def out_shape(self) -> list[int]:
        shape = [*self.a.shape]
        shape[-1] = self.b.shape[1]
        if self.collective == "reduce_scatter":
            shape[self.dim] //= self.ranks
        elif self.collective == "all_gather":
            shape[self.dim] *= self.ranks
        elif self.output_split_sizes is not None:
            shape[0] = sum(self.output_split_sizes)
        return shape


def bands_problem(bands: object) -> str | None:
    if bands is None or (isinstance(bands, int) and not isinstance(bands, bool) and bands >= 1):
        return None
    return f"bands ({bands!r}) must be None or an int from 1"


def splits_problem(arguments: Arguments, holds: Decide = bool) -> str | None:
    received, sent = arguments.output_split_sizes, arguments.input_split_sizes
    if received is None or sent is None:
        return (
            f"output_split_sizes ({received}) and input_split_sizes ({sent}) must be given "
            "together, or both be None"
        )
    for name, sizes in (("output_split_sizes", received), ("input_split_sizes", sent)):
        if len(sizes) != arguments.ranks:
            return f"{name} ({sizes}) must have one size for each of the {arguments.ranks} ranks"
        for size in sizes:
            if holds(size < 0):
                return f"{name} ({sizes}) must have no negative size"
    if holds(sum(sent) != (rows := arguments.a.shape[0])):
        return f"input_split_sizes ({sent}) must add up to the size of a's dim 0 ({rows})"
    return None


def _operands_problem(a: Tensor, b: Tensor, bias: Tensor | None, holds: Decide) -> str | None:
    if a.ndim < 2:
        return f"a (shape {list(a.shape)}) must be [..., k], with at least 2 dims"
    if b.ndim != 2 or holds(b.shape[0] != a.shape[-1]):
        return f"b (shape {list(b.shape)}) must be [k, n], with a's k ({a.shape[-1]})"
    if bias is not None and (bias.ndim != 1 or holds(bias.shape[0] != b.shape[1])):
        return f"bias (shape {list(bias.shape)}) must be [n], with b's n ({b.shape[1]})"
    if not a.is_floating_point():
        return f"a ({a.dtype}) must have a floating-point dtype"
    for name, tensor in (("b", b), ("bias", bias)):
        if tensor is not None and tensor.dtype != a.dtype:
            return f"{name} ({tensor.dtype}) must have a's dtype ({a.dtype})"
        if tensor is not None and tensor.device != a.device:
            return f"{name} (on {tensor.device}) must be on a's device ({a.device})"
    return None


def find_problem(arguments: Arguments, holds: Decide = bool) -> str | None:
    """Say which rule the arguments break; None if they are valid."""
    collective, a, b, bias, ranks, bands, dim, _, _ = arguments
    if problem := _operands_problem(a, b, bias, holds) or bands_problem(bands):
        return problem
    if not -a.ndim <= dim < a.ndim - 1 or dim == -1:
        return f"dim ({dim}) must be a dim of a (shape {list(a.shape)}) other than the last"
    if arguments.has_splits:
        return splits_problem(arguments, holds)
    if collective in ("reduce_scatter", "all_to_all") and holds(a.shape[dim] % ranks != 0):
        return (
            f"the size of a's dim {dim} ({a.shape[dim]}) must be a multiple of the number of "
            f"ranks ({ranks})"
        )
    return None
