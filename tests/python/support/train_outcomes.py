"""What the tests of `tilewave bench train` share: a second CPU backend, and made-up results."""

from dataclasses import replace
from functools import partial

from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewave.bench.contenders import PYTORCH_DEFAULT
from tilewave.bench.train.report import step_figures

MATH = replace(PYTORCH_DEFAULT, name="math", scope=partial(sdpa_kernel, SDPBackend.MATH))


def outcome(times, repeats=None, served=4, peak_bytes=1000, layers=(0, 0), first_ms=500):
    steps = [
        {"tokens": 100, "ms": ms, "repeat_ms": repeat, "peak_bytes": peak_bytes}
        for ms, repeat in zip(times, repeats or [None] * len(times), strict=True)
    ]
    calls = {"forward": 4, "backward": 4}
    return step_figures(steps) | {
        "status": "ok",
        "mfu": 0.4,
        "mfu_bound": None,
        "profile": {"attention_ms": 1.0, "copies_ms": 0.1, "backends": ["cuDNN"]},
        "first_step_ms": first_ms,
        "layer_calls": dict(zip(("served", "handed_back"), layers, strict=True)),
        "optimizer_calls": {"served": 0, "handed_back": 0},
        "fusion": None,
        "model_calls": calls,
        "served_calls": calls | {"backward": served},
    }
