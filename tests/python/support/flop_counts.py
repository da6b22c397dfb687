"""Runs a call under the FLOP meter, and reads its three counts by phase."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

import tilewave

cpu_and_meta = pytest.mark.parametrize("device", ["cpu", "meta"])


class Counts(NamedTuple):
    useful: int = 0
    conventional: int = 0
    executed: int = 0


def alike(flops):
    return Counts(flops, flops, flops)


def in_phase(figures, phase):
    return Counts(**figures["by_phase"].get(phase, {}))


class Reading:
    def __init__(self, report):
        region = report["region"]
        self.forward = in_phase(region, "forward")
        self.backward = in_phase(region, "backward")
        self.passes = self.forward, self.backward
        self.by_op = {op: Counts(**counts) for op, counts in region["by_op"].items()}
        self.dtypes = set(region["by_dtype"])
        self.is_upper_bound = any("upper bound" in note for note in report["notes"])


def backpropagate(result):
    """Runs the backward of a call's first result, if it has one."""
    out = result
    while isinstance(out, tuple):
        out = out[0]
    if out.requires_grad:
        out.backward(torch.ones_like(out))


def measure(call, /, *arguments, **options):
    """Meters a call and its backward, in which nothing may be uncounted or in another phase."""
    __tracebackhide__ = True
    with tilewave.FlopMeter() as meter:
        backpropagate(call(*arguments, **options))
    report = meter.to_dict()
    reading = Reading(report)
    assert report["uncounted"] == {}
    assert [meter.total(count) for count in Counts._fields] == [
        forward + backward for forward, backward in zip(*reading.passes, strict=True)
    ]
    return reading


@contextmanager
def cpu_stubs(**kernels):
    """Gives CPU kernels to operators that have only CUDA ones."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
        yield
