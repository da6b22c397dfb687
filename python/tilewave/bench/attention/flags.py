"""The flags of `tilewave bench attention`, and the workloads that they select."""

import argparse

from tilewave._commands.terminal import CommandError, whole_number
from tilewave.bench import flags
from tilewave.bench.workloads import (
    Workload,
    feature_workloads,
    standard_workloads,
    unusual_workloads,
)

_MAX_SIZE = 2**31 - 1
_SIZE_FLAGS = {
    "--q-len": "query tokens (required)",
    "--kv-len": "key and value tokens (default: --q-len)",
    "--batch": "sequences (default: 1)",
    "--heads": "query heads (default: 32)",
    "--kv-heads": "key and value heads (default: --heads)",
    "--head-dim": "elements in a head (default: 128); also narrows --sweep to one head dim",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` the attention benchmark's."""
    parser.description = (
        "Time attention, forward and backward, beside cuDNN, FlashAttention-2 and, if it can be "
        "imported, FlashAttention-3; or with masks, dropout, float32 and decoding, beside "
        "PyTorch's default and FlexAttention; or with packed sequences, a window, a soft cap and "
        "sinks; or with unusual head dims, biases and logits. Needs a Hopper GPU."
    )
    plain, features = list(standard_workloads()), list(feature_workloads())
    unusual = list(unusual_workloads())
    parser.add_argument(
        "--workload",
        action="extend",
        nargs="+",
        choices=plain + features + unusual,
        metavar="NAME",
        help="the workloads to time: any that --features or --unusual lists, or of the default: "
        + ", ".join(plain),
    )
    for flag, meaning in {
        "--features": f"time these workloads: {', '.join(features)}",
        "--unusual": f"time these, beside PyTorch's backends: {', '.join(unusual)}",
        "--options": "time packed sequences, a sliding window, a soft cap and sinks",
        "--deterministic": "also time tilewave's deterministic backward, on the plain workloads",
        "--sweep": "time lengths from 128 to 32,768 at head dims 64, 128 and 256, causal and full",
        "--sustained": "time the plain workloads with no rest, at the power limit, not in bursts",
        "--host": "also measure a new length's cost, the host's time in a call, and peak memory",
    }.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    flags.add_plot(parser, "the sweep")
    flags.add_dtype(parser)
    shape = parser.add_argument_group("a shape of your own, in place of all the workloads")
    for flag, meaning in _SIZE_FLAGS.items():
        shape.add_argument(flag, type=whole_number(1, _MAX_SIZE), metavar="N", help=meaning)
    shape.add_argument("--causal", action="store_true", help="mask keys after the query's position")


def is_plain(workload: Workload) -> bool:
    """Whether it is of neither `--features` nor `--unusual`."""
    return workload.name not in feature_workloads() | unusual_workloads()


def check_together(arguments: argparse.Namespace) -> None:
    """Refuse a flag that the others would leave without effect."""
    if arguments.plot and not arguments.sweep:
        raise CommandError("--plot draws the sweep, so it needs --sweep")
    if arguments.deterministic and arguments.sustained:
        raise CommandError("--deterministic is timed in bursts, so it cannot go with --sustained")
    if not any(map(is_plain, select_workloads(arguments))):
        for flag in ("deterministic", "sustained"):
            if getattr(arguments, flag):
                raise CommandError(f"--{flag} is for the plain workloads, and none is selected")


def select_workloads(arguments: argparse.Namespace) -> list[Workload]:
    """The named workloads and the shape given by flags; if nothing is asked, the plain ones."""
    standard, features = standard_workloads(), feature_workloads()
    unusual = unusual_workloads()
    names = [*(arguments.workload or ()), *(features if arguments.features else ())]
    names += unusual if arguments.unusual else ()
    chosen = [(standard | features | unusual)[name] for name in dict.fromkeys(names)]
    if arguments.q_len is None:
        for flag in (*_SIZE_FLAGS, "--causal"):
            if flag == "--head-dim" and arguments.sweep:
                continue
            if getattr(arguments, flag.removeprefix("--").replace("-", "_")):
                raise CommandError(f"{flag} describes a shape of your own, which needs --q-len")
        has_its_own = (arguments.options or arguments.sweep) and not arguments.sustained
        return chosen if chosen or has_its_own else list(standard.values())

    heads = arguments.heads or 32
    kv_heads = arguments.kv_heads or heads
    if heads % kv_heads:
        raise CommandError(f"--heads ({heads}) must be a multiple of --kv-heads ({kv_heads})")
    custom = Workload(
        name="custom",
        batch=arguments.batch or 1,
        heads=heads,
        kv_heads=kv_heads,
        q_len=arguments.q_len,
        kv_len=arguments.kv_len or arguments.q_len,
        head_dim=arguments.head_dim or 128,
        causal=arguments.causal,
    )
    return [*chosen, custom]
