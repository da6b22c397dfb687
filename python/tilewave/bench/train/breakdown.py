"""One profiled step, in the terms of a report."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tilewave._profile.parts import Kind
from tilewave._profile.step import StepProfile
from tilewave._profile.trace import Recording, Trace


@dataclass(frozen=True)
class Breakdown:
    """Times on the device, and the attention backends whose operators were called."""

    products_ms: float
    attention_ms: float
    optimizer_ms: float
    copies_ms: float
    busy_ms: float
    backends: list[str]

    @classmethod
    def of(cls, trace: Trace) -> "Breakdown":
        """On the CPU, an operator's own time stands in for that of its kernels."""
        profile = StepProfile.of(trace)
        kinds = Kind.PRODUCTS, Kind.ATTENTION, Kind.OPTIMIZER, Kind.LAYOUTS
        products, attention, optimizer, copies = (profile.parts[kind] * 1e3 for kind in kinds)
        busy = sum(profile.parts.values()) * 1e3
        return cls(products, attention, optimizer, copies, busy, sorted(profile.backends))


def profile_step(step: Callable[[], object], device: torch.device) -> Breakdown:
    """Runs `step` once."""
    recording = Recording(on_gpu=device.type == "cuda")
    try:
        step()
    finally:
        recording.stop()
    return Breakdown.of(recording.traces()[0])
