"""The `tilewave` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from tilewave import __version__
from tilewave._commands import doctor, run
from tilewave._commands.terminal import CommandError
from tilewave.bench.attention import command as bench_attention
from tilewave.bench.meter import command as bench_meter
from tilewave.bench.products import gemm as bench_gemm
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


def build_parser() -> argparse.ArgumentParser:
    """Each command sets `run`, which takes the parsed arguments and returns the exit status."""
    parser = _Parser(
        prog="tilewave",
        description="Attention, overlapped GEMMs and a FLOP meter for PyTorch on Hopper GPUs.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    run.add_arguments(commands.add_parser("run", help="run a Python script with tilewave enabled"))
    demo.add_arguments(
        commands.add_parser(
            "demo", help="train a small Llama on PyTorch's attention and on tilewave's"
        )
    )
    doctor.add_arguments(
        commands.add_parser("doctor", help="check the installation, the GPU and the kernels")
    )
    benchmarks = commands.add_parser("bench", help="time tilewave beside its peers").add_subparsers(
        title="benchmarks", required=True
    )
    bench_attention.add_arguments(
        benchmarks.add_parser("attention", help="time attention, forward and backward")
    )
    bench_gemm.add_arguments(benchmarks.add_parser("gemm", help="time the GEMM beside cuBLAS"))
    bench_overlap.add_arguments(
        benchmarks.add_parser("overlap", help="time the GEMM with its collective")
    )
    bench_meter.add_arguments(
        benchmarks.add_parser("meter", help="time what the FLOP meter costs a training step")
    )
    bench_train.add_arguments(
        benchmarks.add_parser("train", help="time whole training steps of transformers models")
    )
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
