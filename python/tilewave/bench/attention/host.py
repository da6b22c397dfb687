"""What device timings hide: the cost of a new length, the host's time in a call, and memory."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import torch

from tilewave.bench.contenders import Contender
from tilewave.bench.failures import Roster
from tilewave.bench.gpu import Call, Gpu
from tilewave.bench.output import Json
from tilewave.bench.turns import take_turns
from tilewave.bench.workloads import Workload, make_inputs

_SHAPE = Workload(
    name="host", batch=2, heads=32, kv_heads=8, q_len=4096, kv_len=4096, head_dim=128, causal=True
)
_NEW_LENGTHS = range(3001, 5000, 167)
_CALL_LENGTH = 256
_MEMORY_LENGTHS = (4096, 8192, 16384)

_REPEATS = 3
_REST_SECONDS = 0.01
_CALL_ROUNDS = 10
_CALLS_PER_TURN = 100  # Few enough that the driver's launch queue never fills and blocks.
_ALLOCATOR_BYTES = 4 * 2**30


class _HostTimer:
    """Takes one contender's measurements."""

    def __init__(self, contender: Contender, offset: int, dtype: torch.dtype, gpu: Gpu) -> None:
        self.name = contender.name
        self._contender, self._dtype, self._gpu = contender, dtype, gpu
        # Two contenders may share kernels, so each gets lengths of its own, a token apart.
        self._new_lengths = [length + offset for length in _NEW_LENGTHS]

    def _calls(self, length: int) -> tuple[Call, Call]:
        """Forward alone, and forward with backward."""
        shape = replace(_SHAPE, q_len=length, kv_len=length)
        inputs = make_inputs(shape, self._dtype, self._gpu.device)
        forward = self._contender.bind(inputs)
        return forward, lambda: inputs.gradients(forward())

    def new_and_repeated(self, length: int) -> tuple[float, float]:
        """Wall seconds of forward and backward at a length, the first time and after."""
        _, familiar = self._calls(_SHAPE.q_len)
        _, step = self._calls(length)
        seconds = []
        with self._contender.scope():
            for _ in range(1 + _REPEATS):
                # The same prelude each time leaves clocks and caches in the same state.
                self._gpu.rest(_REST_SECONDS)
                familiar()
                seconds.append(self._gpu.wall_seconds(step))
        return seconds[0], median(seconds[1:])

    def call_seconds(self) -> list[float]:
        """The host's time in each of a run of warm forward calls."""
        self._gpu.rest(0)
        forward, _ = self._calls(_CALL_LENGTH)
        seconds = []
        with self._contender.scope():
            forward()
            for _ in range(_CALLS_PER_TURN):
                start = time.perf_counter()
                forward()
                seconds.append(time.perf_counter() - start)
        return seconds

    def figures(self, turns: Sequence[list[float]]) -> Json:
        """Take the remaining measurements, and reduce them all to medians."""
        pairs = [self.new_and_repeated(length) for length in self._new_lengths]
        forward, _ = self._calls(_CALL_LENGTH)
        with self._contender.scope():
            behind_busy_device = self._gpu.device_times(forward, _REPEATS)
            peak_bytes = {
                length: self._gpu.peak_bytes(self._calls(length)[1]) for length in _MEMORY_LENGTHS
            }
        return {
            "new_length_ms": 1e3 * median(new for new, _ in pairs),
            "repeated_length_ms": 1e3 * median(repeated for _, repeated in pairs),
            "new_over_repeated": median(new / repeated for new, repeated in pairs),
            "forward_call_us": 1e6 * median(seconds for turn in turns for seconds in turn),
            "waits_for_device": not any(sample.host_was_ahead for sample in behind_busy_device),
            "peak_bytes": peak_bytes,
        }


def measure_host(dtype: torch.dtype, contenders: Sequence[Contender], gpu: Gpu) -> Json:
    """The report's `host` section. The new lengths must be new to the process."""
    gpu.warm_allocator(_ALLOCATOR_BYTES)
    roster = Roster(_HostTimer(each, offset, dtype, gpu) for offset, each in enumerate(contenders))
    turns = take_turns(roster.turns(_HostTimer.call_seconds), rounds=_CALL_ROUNDS, seed="host")
    keys = ("batch", "heads", "kv_heads", "head_dim", "causal")
    return {
        "shape": {key: getattr(_SHAPE, key) for key in keys},
        "new_lengths": list(_NEW_LENGTHS),
        "call_length": _CALL_LENGTH,
        "memory_lengths": list(_MEMORY_LENGTHS),
        "results": roster.results(lambda timer: timer.figures(turns[timer])),
    }
