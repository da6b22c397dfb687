"""The products that are timed, and random operands for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewave.bench.workloads import read_section

# The three products of a linear layer, and whether each stores a and b by columns.
LAYOUTS = {"x @ w.T": (False, True), "g @ w": (False, False), "g.T @ x": (True, False)}


class Sizes(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


def standard_sizes() -> list[Sizes]:
    """The `gemm` workloads."""
    return [Sizes(**row) for row in read_section("gemm")]


def operands(
    sizes: Sizes, layout: str, dtype: torch.dtype, device: torch.device, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Normal, since zeros run faster than real data."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(rows: int, columns: int, by_columns: bool) -> Tensor:
        if by_columns:
            return normal(columns, rows, False).T
        return torch.randn(rows, columns, generator=generator, dtype=dtype, device=device)

    m, n, k = sizes
    return normal(m, k, LAYOUTS[layout][0]), normal(k, n, LAYOUTS[layout][1])
