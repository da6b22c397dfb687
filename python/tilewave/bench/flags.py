"""The flags that several benchmarks have, and their need for a GPU."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from tilewave import _device
from tilewave._commands.terminal import CommandError
from tilewave.bench.output import STDOUT

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LARGEST_SIZE = 2**20


def need_hopper() -> None:
    """Refuse to go on without one."""
    if obstacle := _device.why_no_kernels():
        raise CommandError(f"the benchmark needs a Hopper GPU: {obstacle}")


def add_json(parser: argparse.ArgumentParser) -> None:
    """Every benchmark has it. The other files are None for one that has no flag for them."""
    parser.add_argument(
        "--json",
        nargs="?",
        type=Path,
        const=STDOUT,
        metavar="FILE",
        help="also write JSON to FILE; without FILE, to stdout, and the tables go to stderr",
    )
    parser.set_defaults(plot=None, against=None)


def add_plot(
    parser: argparse.ArgumentParser, subject: str, formats: Sequence[str] = ("png", "svg")
) -> None:
    """The file's extension must be one of `formats`."""
    suffixes = [f".{name}" for name in formats]

    def parse(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"must end in {' or '.join(suffixes)}, got {text!r}")
        return Path(text)

    parser.add_argument(
        "--plot", type=parse, metavar="FILE", help=f"draw {subject}: {' or '.join(formats)}"
    )


def add_dtype(parser: argparse.ArgumentParser) -> None:
    """Its value is a key of `DTYPES`."""
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="(default: bf16)")


def add_shape(parser: argparse.ArgumentParser, dims: Sequence[str], example: Sequence[int]) -> None:
    """Its value is None, or a list of tuples with a size for each of `dims`."""
    form = "x".join(dim.upper() for dim in dims)

    def parse(text: str) -> tuple[int, ...]:
        sizes = [int(part) if part.isdecimal() else 0 for part in text.split("x")]
        if len(sizes) != len(dims) or not all(0 < size <= _LARGEST_SIZE for size in sizes):
            raise argparse.ArgumentTypeError(
                f"must be {form} with each from 1 to {_LARGEST_SIZE}, got {text!r}"
            )
        return tuple(sizes)

    parser.add_argument(
        "--shape",
        type=parse,
        nargs="+",
        action="extend",
        metavar=form,
        help=f"shapes of your own, such as {shape_text(example)}, in place of the workloads",
    )


def shape_text(shape: Sequence[int]) -> str:
    """As `--shape` takes it."""
    return "x".join(map(str, shape))
