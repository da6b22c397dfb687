"""One contender's steps on a job's shared model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

import tilewave
from tilewave.bench.contenders import Contender
from tilewave.bench.output import Json
from tilewave.bench.train.batches import Batch
from tilewave.bench.train.breakdown import Breakdown, profile_step
from tilewave.bench.train.gradients import Sample
from tilewave.bench.train.training import Training


class Run:
    """`model_calls` and `served_calls` cover all its steps, and the `meter` the timed ones."""

    def __init__(self, contender: Contender, training: Training, batches: Sequence[Batch]) -> None:
        self.name = contender.name
        self.batches = batches
        self.meter = tilewave.FlopMeter()
        self.model_calls = Counter(forward=0, backward=0)
        self.served_calls = Counter(forward=0, backward=0)
        self._scope, self._training = contender.scope, training
        self._forwards = training.new_forwards()
        self._upcoming = iter(batches)

    def first_step(self, batch: Batch) -> Sample:
        """It loads kernels and compiles. Returns what `Training.first_step` does."""
        with self._turn(), self.meter:
            return self._training.first_step(batch)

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
        with self._turn():
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
                mallocs_before = _cuda_mallocs()
            with self.meter:
                step["ms"] = training.step(batch) * 1e3
                self.meter.step()
                if on_gpu:
                    step["peak_bytes"] = torch.cuda.max_memory_allocated()
                    step["cuda_mallocs"] = _cuda_mallocs() - mallocs_before
                if training.job.new_lengths:
                    step["repeat_ms"] = training.step(batch) * 1e3
        return step

    def profiled_step(self, batch: Batch) -> Breakdown:
        """Where its time on the device goes."""
        with self._turn():
            return profile_step(lambda: self._training.step(batch), self._training.device)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._training.use(self._forwards)
        self._training.attention_calls.clear()
        before = tilewave.stats()["served"]
        with self._scope():
            yield
        after = tilewave.stats()["served"]
        self.model_calls.update(self._training.attention_calls)
        self.served_calls.update(
            forward=after["forward"] - before["forward"],
            backward=after["backward"] - before["backward"],
        )


def _cuda_mallocs() -> int:
    return int(torch.cuda.memory_stats()["num_device_alloc"])
