"""The measuring instruments: everything in the benchmark that needs a GPU."""

# PyTorch has no annotations for its events and its cuDNN version.
# mypy: allow-untyped-calls

import itertools
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

import tilewave
from tilewave._internals.timing import gpu_sleep

Call = Callable[[], object]
T = TypeVar("T")

HEAD_START_SECONDS = 0.01  # A host that has just slept can take over 0.5 ms to queue one call.
_LONGER_HEAD_START = 5
_CYCLES_PER_SECOND = 2e9
_CALLS_IN_FLIGHT = 3
_FLUSH_L2_SIZES = 4


class Sample(NamedTuple):
    """A call's time on the device, and whether it was wholly queued before the device got to it."""

    seconds: float
    host_was_ahead: bool


class SustainedTurn(NamedTuple):
    """Calls in a row, and the SM clock and power near their end, if those can be read."""

    samples: list[Sample]
    sm_mhz: float | None
    watts: float | None


@dataclass(frozen=True)
class Replay:
    """Replays a CUDA graph. That holds bare addresses, so `source` keeps its inputs alive."""

    graph: torch.cuda.CUDAGraph
    source: Call

    def __call__(self) -> None:
        self.graph.replay()


class Gpu:
    """The current CUDA device."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        l2_bytes = torch.cuda.get_device_properties(self.device).L2_cache_size
        self._flush = torch.zeros(_FLUSH_L2_SIZES * l2_bytes, dtype=torch.uint8, device=self.device)

    def rest(self, seconds: float) -> None:
        """Let the device finish, then leave it idle."""
        torch.cuda.synchronize()
        time.sleep(seconds)

    def device_times(
        self, call: Call, count: int, head_start_seconds: float = HEAD_START_SECONDS
    ) -> list[Sample]:
        """Time `count` calls on the device, each from a cold L2.

        If the device caught up with the host, they are timed again after a longer head start.
        """
        for seconds in (head_start_seconds, _LONGER_HEAD_START * head_start_seconds):
            samples = self._times_after(round(seconds * _CYCLES_PER_SECOND), call, count)
            if all(sample.host_was_ahead for sample in samples):
                break
        return samples

    def _times_after(self, head_start_cycles: int, call: Call, count: int) -> list[Sample]:
        pending = []
        # One thread spins while the host queues the calls, so no launch gap falls between events.
        gpu_sleep(head_start_cycles)
        for _ in range(count):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._flush.zero_()
            start.record()
            call()
            end.record()
            pending.append((start, end, not start.query()))
        torch.cuda.synchronize()
        return [Sample(start.elapsed_time(end) / 1e3, ahead) for start, end, ahead in pending]

    def capture(self, call: Callable[[], T], count: int) -> tuple[Call, T]:
        """A replay of `count` calls as one CUDA graph, and the results that it fills in the last.

        Autograd runs a backward pass on the streams where the forward pass ran and where its leaves
        were first used, so a `call` that differentiates must make leaves of its own.
        """
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            call()  # Builds plans and loads kernels, which a capture does not allow.
            try:
                with torch.cuda.graph(graph, stream=stream):
                    for _ in range(count - 1):
                        call()
                    results = call()
            except torch.AcceleratorError as error:
                torch.cuda.synchronize()  # A real fault is raised again here.
                raise RuntimeError(f"it could not be captured: {error}") from error
        return Replay(graph, call), results

    def keep_busy(self, call: Call, seconds: float) -> SustainedTurn:
        """Repeat a call for about this long, with the next ones always queued, and time each."""

        def mark() -> torch.cuda.Event:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event

        marks, ahead = [mark()], []
        deadline = time.perf_counter() + seconds
        while len(marks) <= _CALLS_IN_FLIGHT or time.perf_counter() < deadline:
            call()
            marks.append(mark())
            ahead.append(not marks[-2].query())
            if len(marks) > _CALLS_IN_FLIGHT:
                marks[-1 - _CALLS_IN_FLIGHT].synchronize()
        # The last calls are still running.
        sm_mhz, milliwatts = _read(torch.cuda.clock_rate), _read(torch.cuda.power_draw)
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]
        watts = None if milliwatts is None else milliwatts / 1e3
        return SustainedTurn(list(map(Sample, times, ahead)), sm_mhz, watts)

    def wall_seconds(self, call: Call) -> float:
        """The time from an idle device, through the call, to an idle device."""
        return wall_seconds(call, self.device)

    def peak_bytes(self, call: Call) -> int:
        """The most memory that the call holds at once, its results included."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def warm_allocator(self, size_bytes: int) -> None:
        """Leave this much memory in the allocator's cache."""
        # Blocks of up to 1 MiB come from a pool of their own.
        sizes = [size_bytes] + [2**20] * 32
        blocks = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes]
        blocks.clear()


def wall_seconds(call: Call, device: torch.device) -> float:
    """The time from an idle device, through the call, to an idle device. It may be the CPU."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def synchronize(device: torch.device) -> None:
    """Wait until it is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize()


def describe(on_gpu: bool) -> dict[str, str | None]:
    """The current card and the software versions."""
    versions = {"tilewave": tilewave.__version__, "torch": str(torch.__version__)}
    if not on_gpu:
        return {"gpu": None, **versions}
    cudnn = torch.backends.cudnn.version() or 0
    return {
        "gpu": torch.cuda.get_device_name(),
        **versions,
        "cuda": str(torch.version.cuda),
        "cudnn": f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
        "python": platform.python_version(),
    }


def _read(sensor: Callable[[], int]) -> int | None:
    try:
        return sensor()
    except Exception:  # pynvml is optional, and raises errors of its own.
        return None
