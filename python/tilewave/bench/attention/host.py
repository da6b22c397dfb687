"""What device timings hide: the cost of a new length, the host's time in a call, and memory."""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from tilewave.bench.contenders import Contender
from tilewave.bench.failures import Failure, attempt
from tilewave.bench.gpu import Call, Gpu
from tilewave.bench.turns import take_turns
from tilewave.bench.workloads import Workload, make_inputs

_REPEATS = 3
_REST_SECONDS = 0.01
_CALL_ROUNDS = 10
_CALLS_PER_TURN = 100  # Few enough that the driver's launch queue never fills and blocks.
_ALLOCATOR_BYTES = 4 * 2**30


@dataclass(frozen=True, kw_only=True)
class HostPlan:
    """The shape, and the lengths at which each figure is taken."""

    shape: Workload
    new_lengths: Sequence[int]
    call_length: int
    memory_lengths: Sequence[int]


HOST_PLAN = HostPlan(
    shape=Workload(
        name="host",
        batch=2,
        heads=32,
        kv_heads=8,
        q_len=4096,
        kv_len=4096,
        head_dim=128,
        causal=True,
    ),
    new_lengths=range(3001, 5000, 167),
    call_length=256,
    memory_lengths=(4096, 8192, 16384),
)


@dataclass(frozen=True, kw_only=True)
class HostFigures:
    """One contender's figures. The field names are those of the JSON report."""

    new_length_ms: float
    repeated_length_ms: float
    new_over_repeated: float
    forward_call_us: float
    waits_for_device: bool
    peak_bytes: dict[int, int]


class _Subject:
    """Takes one contender's measurements."""

    def __init__(self, contender: Contender, plan: HostPlan, dtype: torch.dtype, gpu: Gpu) -> None:
        self._contender, self._plan, self._dtype, self._gpu = contender, plan, dtype, gpu

    def _calls(self, length: int) -> tuple[Call, Call]:
        """Forward alone, and forward with backward."""
        shape = replace(self._plan.shape, q_len=length, kv_len=length)
        inputs = make_inputs(shape, self._dtype, self._gpu.device)
        forward = self._contender.bind(inputs)
        return forward, lambda: inputs.gradients(forward())

    def new_and_repeated(self, length: int) -> tuple[float, float]:
        """Wall seconds of forward and backward at a length, the first time and after."""
        _, familiar = self._calls(self._plan.shape.q_len)
        _, step = self._calls(length)
        seconds = []
        with self._contender.scope():
            for _ in range(1 + _REPEATS):
                # The same prelude each time leaves clocks and caches in the same state.
                self._gpu.rest(_REST_SECONDS)
                familiar()
                seconds.append(self._gpu.wall_seconds(step))
        return seconds[0], statistics.median(seconds[1:])

    def call_seconds(self) -> list[float]:
        """The host's time in each of a run of warm forward calls."""
        forward, _ = self._calls(self._plan.call_length)
        seconds = []
        with self._contender.scope():
            forward()
            for _ in range(_CALLS_PER_TURN):
                start = time.perf_counter()
                forward()
                seconds.append(time.perf_counter() - start)
        return seconds

    def figures(self, call_seconds: Sequence[float], new_lengths: Sequence[int]) -> HostFigures:
        """Take the remaining measurements, and reduce them all to medians."""
        pairs = [self.new_and_repeated(length) for length in new_lengths]
        forward, _ = self._calls(self._plan.call_length)
        with self._contender.scope():
            behind_busy_device = self._gpu.device_times(forward, _REPEATS)
            peak_bytes = {
                length: self._gpu.peak_bytes(self._calls(length)[1])
                for length in self._plan.memory_lengths
            }
        return HostFigures(
            new_length_ms=1e3 * statistics.median(new for new, _ in pairs),
            repeated_length_ms=1e3 * statistics.median(repeated for _, repeated in pairs),
            new_over_repeated=statistics.median(new / repeated for new, repeated in pairs),
            forward_call_us=1e6 * statistics.median(call_seconds),
            waits_for_device=not any(sample.host_was_ahead for sample in behind_busy_device),
            peak_bytes=peak_bytes,
        )


def measure_host(
    plan: HostPlan, dtype: torch.dtype, contenders: Sequence[Contender], gpu: Gpu
) -> dict[str, HostFigures | Failure]:
    """Every contender's figures, by name. The plan's new lengths must be new to the process."""
    gpu.warm_allocator(_ALLOCATOR_BYTES)
    subjects = {contender.name: _Subject(contender, plan, dtype, gpu) for contender in contenders}
    call_seconds = take_turns(
        {name: subject.call_seconds for name, subject in subjects.items()},
        rounds=_CALL_ROUNDS,
        rest=partial(gpu.rest, 0),
        rng=random.Random(0),
    )
    outcomes: dict[str, HostFigures | Failure] = {}
    for offset, (name, seconds) in enumerate(call_seconds.items()):
        if isinstance(seconds, Failure):
            outcomes[name] = seconds
            continue
        # Two contenders may share kernels, so each gets lengths of its own, a token apart.
        lengths = [length + offset for length in plan.new_lengths]
        outcomes[name] = attempt(partial(subjects[name].figures, seconds, lengths))
    return outcomes
