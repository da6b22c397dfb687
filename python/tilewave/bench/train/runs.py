"""One contender's steps on a job's shared model."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

import tilewave
from tilewave.bench.contenders import Contender
from tilewave.bench.gpu import synchronize
from tilewave.bench.output import Json
from tilewave.bench.train.batches import Batch
from tilewave.bench.train.breakdown import Breakdown, profile_step
from tilewave.bench.train.compiling import compiled_scope
from tilewave.bench.train.gradients import Sample
from tilewave.bench.train.training import Training


class Run:
    """`model_calls` and `counted` cover all its steps, and the `meter` the timed ones.

    `scope_says` is what the contender's scope gave at its first step, as text.
    """

    def __init__(self, contender: Contender, training: Training, batches: Sequence[Batch]) -> None:
        self.name = contender.name
        self.batches = batches
        self.meter = tilewave.FlopMeter()
        self.model_calls = Counter(forward=0, backward=0)
        self.first_step_ms = 0.0
        self.scope_says = ""
        self._scope, self._training = contender.scope, training
        is_compiled = training.job.compiled
        self._blocks = compiled_scope(training, loss=False) if is_compiled else nullcontext
        self._stats: Counter[tuple[str, str]] = Counter()
        self._resting_bytes = 0  # Of the model, the optimizer and what this contender keeps.
        self._upcoming = iter(batches)

    def counted(self, group: str, *keys: str) -> dict[str, int]:
        """By how much its turns have raised these counters of `tilewave.stats()[group]`."""
        return {key: self._stats[group, key] for key in keys}

    def first_step(self, batch: Batch) -> Sample:
        """It patches, loads kernels and compiles. Returns what `Training.first_step` does."""
        training = self._training
        before_bytes = training.settle()
        start = time.perf_counter()
        with self._turn() as given, self.meter:
            sample = training.first_step(batch)
            synchronize(training.device)
            self.first_step_ms = (time.perf_counter() - start) * 1e3
            self.scope_says = str(given)
        self._resting_bytes = training.resting_bytes + training.settle() - before_bytes
        return sample

    def untimed_step(self, batch: Batch) -> None:
        """It lets the allocator settle."""
        with self._turn():
            self._training.step(batch)

    def timed_step(self) -> Json:
        """On its next batch. At a new length it is taken again at once, which gives `repeat_ms`."""
        batch, training = next(self._upcoming), self._training
        on_gpu = training.device.type == "cuda"
        step: Json = {"length": batch.length, "tokens": batch.tokens}
        step |= dict.fromkeys(("ms", "repeat_ms", "peak_bytes", "cuda_mallocs"))
        # What other contenders have left on the device is no part of this one's peak.
        others_bytes = torch.cuda.memory_allocated() - self._resting_bytes if on_gpu else 0
        with self._turn():
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
                mallocs_before = _cuda_mallocs()
            with self.meter:
                step["ms"] = training.step(batch) * 1e3
                self.meter.step()
                if on_gpu:
                    step["peak_bytes"] = torch.cuda.max_memory_allocated() - others_bytes
                    step["cuda_mallocs"] = _cuda_mallocs() - mallocs_before
                if training.job.new_lengths:
                    step["repeat_ms"] = training.step(batch) * 1e3
        return step

    def profiled_step(self, batch: Batch) -> Breakdown:
        """Where its time on the device goes."""
        with self._turn():
            return profile_step(lambda: self._training.step(batch), self._training.device)

    @contextmanager
    def _turn(self) -> Iterator[object]:
        self._training.attention_calls.clear()
        before = _counters()
        with self._scope() as given, self._blocks():
            yield given
        self.model_calls.update(self._training.attention_calls)
        self._stats += _counters() - before


def _counters() -> Counter[tuple[str, str]]:
    groups = {name: each for name, each in tilewave.stats().items() if isinstance(each, dict)}
    return Counter({(name, key): n for name, each in groups.items() for key, n in each.items()})


def _cuda_mallocs() -> int:
    return int(torch.cuda.memory_stats()["num_device_alloc"])
