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


def visible(q_len, kv_len, left=None, right=None, from_end=False):
    """The keys within `left` before and `right` after each query's place on the diagonal."""
    ahead = torch.arange(kv_len) - torch.arange(q_len)[:, None] - from_end * (kv_len - q_len)
    mask = torch.ones(q_len, kv_len, dtype=torch.bool)
    if left is not None:
        mask &= ahead >= -left
    if right is not None:
        mask &= ahead <= right
    return mask


def fused(masks, heads, key_dim, value_dim):
    """Both passes of a kernel that skips hidden pairs, and forms the scores again in backward."""
    seen, every = sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)
    scores, mixing = 2 * heads * key_dim, 2 * heads * value_dim
    useful, conventional = seen * (scores + mixing), every * (scores + mixing)
    return (
        Counts(useful, conventional, useful),
        Counts(2 * useful, 2 * conventional, 2 * useful + seen * scores),
    )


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
        self.is_upper_bound = report["bounds"].get("useful") == "upper"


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
