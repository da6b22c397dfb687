"""The products that are timed, their flags, and random operands for them."""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave._commands.terminal import CommandError
from tilewave._device import why_no_kernels
from tilewave.bench.workloads import read_section

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The three products of a linear layer, and whether each stores a and b by columns.
LAYOUTS = {"x @ w.T": (False, True), "g @ w": (False, False), "g.T @ x": (True, False)}
_LARGEST_SIZE = 2**20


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


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--shape`, whose value is None or a list of Sizes, and `--dtype`."""
    parser.add_argument(
        "--shape",
        type=_sizes,
        nargs="+",
        action="extend",
        metavar="MxNxK",
        help="products of your own, such as 4096x8192x14336, in place of the workloads",
    )
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="default: bf16")


def _sizes(text: str) -> Sizes:
    parts = text.split("x")
    if len(parts) != 3 or not all(p.isdecimal() and 0 < int(p) <= _LARGEST_SIZE for p in parts):
        raise argparse.ArgumentTypeError(
            f"must be MxNxK with each from 1 to {_LARGEST_SIZE}, got {text!r}"
        )
    return Sizes(*map(int, parts))


def need_hopper() -> None:
    """Refuse to go on without one."""
    if (reason := why_no_kernels()) is not None:
        raise CommandError(f"the benchmark needs a Hopper GPU. {reason}")


def operands(sizes: Sizes, layout: str, dtype: torch.dtype, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Normal, since zeros run faster than real data."""
    generator = torch.Generator("cuda").manual_seed(seed)

    def normal(rows: int, columns: int, by_columns: bool) -> Tensor:
        if by_columns:
            return normal(columns, rows, False).T
        return torch.randn(rows, columns, generator=generator, dtype=dtype, device="cuda")

    m, n, k = sizes
    return normal(m, k, LAYOUTS[layout][0]), normal(k, n, LAYOUTS[layout][1])


def is_close(result: Tensor, expected: Tensor, roundings: int = 1) -> bool:
    """Whether two results differ by no more than the rounding of each."""
    error = torch.linalg.vector_norm(result - expected, dtype=torch.float32)
    size = torch.linalg.vector_norm(expected, dtype=torch.float32)
    return bool(error <= roundings * torch.finfo(result.dtype).eps * size)
