"""The model and the optimizer that a job's contenders share."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewave
from tilewave._commands.blocks import count_attention_calls
from tilewave.bench.failures import WrongResultError
from tilewave.bench.gpu import wall_seconds
from tilewave.bench.train.batches import Batch, make_batch
from tilewave.bench.train.gradients import Sample, sample_gradients
from tilewave.bench.train.jobs import Job
from tilewave.bench.train.models import build_model

# They keep nothing for a length, and are neither the default's backend nor ours.
_NEUTRAL_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SHORTEST_START_UP = 16


class Training:
    """The learning rate is 0: AdamW does all its work, and every step meets the same weights.

    `attention_calls` is a live count of the "forward" and "backward" passes through the blocks.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.model = build_model(job, device)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
        self.attention_calls = count_attention_calls(self.model, checkpointed=job.lora)
        self.resting_bytes = 0

    def start_up(self) -> None:
        """Pay in a short step for what all share: CUDA's libraries, the meter, AdamW's state.

        What stays allocated after it is `resting_bytes`.
        """
        length = max(_SHORTEST_START_UP, self.job.checked_length // 8)
        with sdpa_kernel(_NEUTRAL_BACKENDS), tilewave.FlopMeter():
            self.first_step(make_batch(self.job, self.model.config, length, self.device))
        self.resting_bytes = self.settle()

    def settle(self) -> int:
        """Free garbage and the allocator's cache. Returns the bytes that stay on the GPU."""
        if self.device.type != "cuda":
            return 0
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    def step(self, batch: Batch) -> float:
        """Train on a batch. Returns the seconds from an idle device to an idle device."""
        arguments = batch.arguments()

        def train() -> None:
            try:
                self._differentiate(arguments)
                self._optimizer.step()
            finally:
                self._optimizer.zero_grad()

        return wall_seconds(train, self.device)

    def first_step(self, batch: Batch) -> Sample:
        """Returns a sample of the gradients, or raises if any of them is not finite.

        The optimizer then sits out, since it would spoil the weights for everyone.
        """
        try:
            self._differentiate(batch.arguments())
            gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
            if not torch.nn.utils.get_total_norm(gradients).isfinite():
                raise WrongResultError("its gradients are not finite")
            sample = sample_gradients(self.model)
            if not self._optimizer.state:  # Or the state would pin the activations' large blocks.
                torch.cuda.empty_cache()
            self._optimizer.step()
            return sample
        finally:
            self._optimizer.zero_grad()

    def warm_up_cublas(self, batches: Iterable[Batch]) -> None:
        """Take cuBLAS through the batches' shapes, or whoever met one first would pay for it.

        One block is enough.
        """
        self.model.config.num_hidden_layers = 1
        try:
            with sdpa_kernel(_NEUTRAL_BACKENDS):
                for batch in batches:
                    self._differentiate(batch.arguments())
        finally:
            self.model.config.num_hidden_layers = self.job.layers
            self._optimizer.zero_grad()

    def _differentiate(self, arguments: dict[str, Any]) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.job.autocast):
            loss = self.model(**arguments).loss  # The logits are let go here.
        loss.backward()
