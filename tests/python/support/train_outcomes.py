"""What the tests of `tilewave bench train` share: a second CPU backend, and made-up results."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewave.bench.contenders import PYTORCH_DEFAULT
from tilewave.bench.train import measure
from tilewave.bench.train.breakdown import Breakdown
from tilewave.bench.train.runs import Step

CPU = torch.device("cpu")
MATH = replace(PYTORCH_DEFAULT, name="math", scope=partial(sdpa_kernel, SDPBackend.MATH))


def outcome(times, repeats=None, served=4, peak_bytes=1000):
    steps = [
        Step(10, 100, ms, repeat, peak_bytes)
        for ms, repeat in zip(times, repeats or [None] * len(times), strict=True)
    ]
    calls = {"forward": 4, "backward": 4}
    profile = Breakdown(1.0, 0.1, 5.0, ["cuDNN"])
    return measure.Measured(steps, 0.4, 0.0, profile, calls, calls | {"backward": served})
