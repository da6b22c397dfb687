"""`tilewave demo`: its flags, and its run."""

import argparse
import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

import tilewave
from tilewave import _device
from tilewave._commands.terminal import (
    CommandError,
    check_meter_settings,
    plain_console,
    progress_bar,
    whole_number,
)
from tilewave.demo import report
from tilewave.demo.recipe import CPU_RECIPE, GPU_RECIPE, Recipe, make_batches
from tilewave.demo.text import bundled_text, read_text
from tilewave.demo.training import Run, fused, metered_run, warm_up

_MIN_STEPS = 2 * len(GPU_RECIPE.lengths)  # Each length is timed when new and when repeated.
_MAX_STEPS = 10_000  # All batches are made beforehand, on the device.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` the demo's."""
    parser.description = (
        "Train a small Llama on batches of changing length, stock and under tilewave.enable() and "
        "tilewave.fuse(model), compare the losses and step times, and print the FLOP meter's "
        "report. Without a Hopper GPU, a tiny model trains on the CPU and the kernels do not run."
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="the text to train on (default: the language reference that ships with Python)",
    )
    parser.add_argument(
        "--steps",
        type=whole_number(_MIN_STEPS, _MAX_STEPS),
        metavar="N",
        help=f"the steps of each run (default: {GPU_RECIPE.steps}, or {CPU_RECIPE.steps} on a CPU)",
    )
    parser.add_argument(
        "--seed",
        type=whole_number(0, 2**32 - 1),
        default=0,
        metavar="N",
        help="the seed of the weights and the batches, which both runs share (default: 0)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Train, and print the comparison."""
    check_meter_settings()
    text = read_text(arguments.text) if arguments.text else bundled_text()
    source = repr(str(arguments.text)) if arguments.text else "Python's language reference"
    obstacle = _device.why_no_kernels()
    recipe = CPU_RECIPE if obstacle else GPU_RECIPE
    recipe = replace(recipe, steps=arguments.steps or recipe.steps, seed=arguments.seed)
    console = plain_console()

    pytorch, ours = Run(recipe, nullcontext), Run(recipe, fused)
    console.print(f"Text:    {len(text):,} bytes of {source}", soft_wrap=True)
    console.print(_describe(recipe, ours.parameters), soft_wrap=True)
    with fused(ours.model) as fusion:
        console.print(f"\n{fusion}", soft_wrap=True)
    _train(recipe, text, pytorch, ours)
    stats = tilewave.stats()
    meter_report = metered_run(recipe, make_batches(text, recipe)[: len(recipe.lengths)])

    for table in (
        report.loss_table(pytorch.steps, ours.steps),
        report.time_table(pytorch.steps, ours.steps, kernels_ran=not obstacle),
        report.calls_table(ours.attention_calls, stats),
        report.layers_table(stats),
    ):
        console.print("", table)
    console.print(f"\ntilewave.stats() = {stats}", soft_wrap=True)
    console.print("\nA third run, on tilewave under tilewave.FlopMeter:\n")
    console.print(meter_report, soft_wrap=True)

    if obstacle:
        console.print(
            f"\ntilewave's kernels did not run. {obstacle}\n"
            "Both runs used PyTorch's operators on the CPU, so the times say nothing of tilewave.",
            style="bold",
            soft_wrap=True,
        )
    elif dict(ours.attention_calls) != stats["served"]:
        raise CommandError("the kernels did not serve every attention call of the model")
    elif not stats["layers"]["served"]:
        raise CommandError("the kernels did not serve any layer of the model")
    if not all(math.isfinite(step.loss) for step in ours.steps):
        raise CommandError("the loss on tilewave is not finite")
    return 0


def _describe(recipe: Recipe, parameters: int) -> str:
    device = "CPU" if recipe.device == "cpu" else torch.cuda.get_device_name()
    return (
        f"Model:   Llama, {parameters:,} parameters, {recipe.layers} layers, {recipe.heads} heads "
        f"({recipe.kv_heads} KV) of dim {recipe.head_dim}\n"
        f"Batches: {recipe.steps}, of {recipe.batch} x {min(recipe.lengths):,} to "
        f"{max(recipe.lengths):,} tokens; {len(recipe.lengths)} lengths; seed {recipe.seed}\n"
        f"Device:  {device}"
    )


def _train(recipe: Recipe, text: bytes, pytorch: Run, ours: Run) -> None:
    with progress_bar(recipe.steps) as begin:
        begin("warming up")
        tilewave.disable()
        warm_up(recipe)
        tilewave.stats(reset=True)
        for index, tokens in enumerate(make_batches(text, recipe)):
            # The runs swap places each time, so that they share the card's heat.
            for run in (ours, pytorch) if index % 2 else (pytorch, ours):
                run.step(tokens)
            begin(f"PyTorch {pytorch.steps[-1].loss:.3f}, tilewave {ours.steps[-1].loss:.3f}")
