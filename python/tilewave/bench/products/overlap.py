"""`tilewave bench overlap`: its flags and its run, alone or under torchrun."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tilewave._commands import launch
from tilewave._commands.terminal import CommandError, progress_bar
from tilewave.bench import flags, output
from tilewave.bench.output import Json
from tilewave.bench.products import overlap_report, shapes
from tilewave.bench.products.host_link import HostLink
from tilewave.bench.products.overlap_case import measure_case
from tilewave.bench.products.shapes import Sizes
from tilewave.distributed import _paths
from tilewave.distributed._call import Collective
from tilewave.distributed._model import COLLECTIVES
from tilewave.distributed._planner import Planner
from tilewave.distributed._room import NoRoomError

# On the host link, its product and its transfer take about as long as each other.
_BALANCED = Sizes(4096, 8192, 14336)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` the overlap benchmark's."""
    parser.description = (
        "Time products that overlap their collective, beside cuBLAS and NCCL in turn. Start it as "
        "`torchrun --nproc-per-node 8 -m tilewave bench overlap`. A single process sends its "
        "product to pinned host memory instead."
    )
    flags.add_shape(parser, Sizes._fields, example=_BALANCED)
    flags.add_dtype(parser)
    parser.add_argument(
        "--collective",
        choices=COLLECTIVES,
        nargs="+",
        action="extend",
        help="only these (default: all four); it needs several ranks",
    )
    parser.add_argument(
        "--exhaustive", action="store_true", help="also check the model by timing every cut"
    )
    flags.add_plot(parser, "the bandwidth curves", ("png", "svg", "pdf"))


def run(arguments: argparse.Namespace) -> int:
    """Measure on every rank, and report on the first."""
    rank, ranks = launch.rank_and_ranks()
    leads = rank == 0
    all_sizes = [Sizes(*each) for each in arguments.shape or [_BALANCED, *shapes.standard_sizes()]]
    collectives = _collectives(arguments.collective, ranks, all_sizes)
    if leads:
        output.check_files(arguments)
    flags.need_hopper()

    with _connected(ranks) as planner:
        try:
            report = _measure(planner, collectives, all_sizes, arguments, shows_progress=leads)
        except (torch.OutOfMemoryError, NoRoomError) as error:
            raise CommandError("the GPU ran out of memory; try a smaller --shape") from error
    if leads:
        output.publish(report, arguments, overlap_report.print_report, overlap_report.plot_curves)
    return 0


def _collectives(
    chosen: list[Collective] | None, ranks: int, all_sizes: list[Sizes]
) -> list[Collective]:
    if ranks == 1 and chosen:
        raise CommandError("--collective needs several ranks: start the benchmark with torchrun")
    collectives = list(dict.fromkeys(chosen or COLLECTIVES)) if ranks > 1 else [HostLink.collective]
    for sizes in all_sizes:
        if sizes.n % 8 or sizes.k % 8:
            raise CommandError(f"n and k must be multiples of 8, got {sizes}")
        if sizes.m % ranks and collectives != ["all_reduce"]:
            raise CommandError(f"m must be a multiple of the {ranks} ranks, got {sizes}")
    return collectives


@contextmanager
def _connected(ranks: int) -> Iterator[Planner]:
    device = launch.take_own_gpu()
    with launch.whole_group("nccl") as group:
        if (planner := _paths.planner_for(group, device)) is None:
            raise CommandError("every rank needs tilewave's kernels, and there can be at most 128")
        yield planner if ranks > 1 else Planner(HostLink(group, device), planner.can_signal)


def _measure(
    planner: Planner,
    collectives: list[Collective],
    all_sizes: list[Sizes],
    arguments: argparse.Namespace,
    *,
    shows_progress: bool,
) -> Json:
    dtype, cases, curves = flags.DTYPES[arguments.dtype], [], {}
    with progress_bar(len(collectives) * len(all_sizes), visible=shows_progress) as begin:
        for collective in collectives:
            for sizes in all_sizes:
                begin(f"{collective} {sizes}")
                cases.append(measure_case(planner, collective, sizes, dtype, arguments.exhaustive))
            curves[collective] = {cap: c._asdict() for cap, c in planner.curves(collective).items()}
            planner.forget_decisions()  # Each collective has the whole limit on memory.
    return output.report_header("overlap") | {
        "dtype": arguments.dtype,
        "link": planner.link.name,
        "ranks": planner.link.group.size,
        "cases": cases,
        "curves": curves,
    }
