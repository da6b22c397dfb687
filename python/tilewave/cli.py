"""The `tilewave` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from tilewave import __version__
from tilewave._commands import doctor, run
from tilewave._commands.terminal import CommandError
from tilewave.bench import flags
from tilewave.bench.attention import command as bench_attention
from tilewave.bench.kernel_table import KERNELS
from tilewave.bench.meter import command as bench_meter
from tilewave.bench.products import overlap as bench_overlap
from tilewave.bench.train import command as bench_train
from tilewave.demo import command as demo

_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a similar flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _add(group: Any, name: str, command: Any, summary: str) -> argparse.ArgumentParser:
    """A command has `add_arguments(parser)`, and `run(arguments)`, which gives the exit status."""
    parser: argparse.ArgumentParser = group.add_parser(name, help=summary)
    command.add_arguments(parser)
    parser.set_defaults(run=command.run)
    return parser


def build_parser() -> argparse.ArgumentParser:
    """The parsed arguments have the chosen command's `run`."""
    parser = _Parser(
        prog="tilewave",
        description="Attention, fused layers, overlapped GEMMs and a FLOP meter for Hopper GPUs.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    _add(commands, "run", run, "run a Python script with tilewave enabled")
    _add(commands, "demo", demo, "train a small Llama, stock and with tilewave's fused step")
    _add(commands, "doctor", doctor, "check the installation, the GPU and the kernels")
    bench = commands.add_parser("bench", help="time tilewave beside its peers")
    benchmarks = bench.add_subparsers(title="benchmarks", required=True)
    for name, command, summary in (
        ("attention", bench_attention, "time attention, forward and backward"),
        *((kernel.name, kernel, kernel.summary) for kernel in KERNELS),
        ("overlap", bench_overlap, "time the GEMM with its collective"),
        ("meter", bench_meter, "time what the FLOP meter costs a training step"),
        ("train", bench_train, "time whole training steps of transformers models"),
    ):
        flags.add_json(_add(benchmarks, name, command, summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except CommandError as error:
        print(f"tilewave: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        print("tilewave: the GPU ran out of memory; is another process using it?", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
