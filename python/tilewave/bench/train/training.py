"""The model and the optimizer that a job's contenders share."""

# The compiler's registry has no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewave._commands.blocks import blocks_of, count_attention_calls
from tilewave._internals.timing import lookup_backend, without_autograd_cache
from tilewave.bench.failures import WrongResultError
from tilewave.bench.gpu import wall_seconds
from tilewave.bench.train.batches import Batch
from tilewave.bench.train.gradients import Sample, sample_gradients
from tilewave.bench.train.jobs import Job
from tilewave.bench.train.models import build_model

Forwards = list[Callable[..., Any]]


class Training:
    """The learning rate is 0: AdamW does all its work, and every step meets the same weights.

    `attention_calls` is a live count of the "forward" and "backward" passes through the blocks.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.model = build_model(job, device)
        self._blocks = blocks_of(self.model)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
        self.attention_calls = count_attention_calls(self.model, checkpointed=job.lora)
        self._eager: Forwards = [block.forward for block in self._blocks]

    def new_forwards(self) -> Forwards:
        """The blocks' forward functions for one contender. They compile when first called."""
        if not self.job.compiled:
            return self._eager
        # Inductor would need a C++ compiler for the CPU, and many seconds.
        backend = _own_backend("inductor" if self.device.type == "cuda" else "aot_eager")
        return [
            torch.compile(forward, backend=backend, fullgraph=True, dynamic=False)
            for forward in self._eager
        ]

    def use(self, forwards: Forwards) -> None:
        """From now on. The blocks' hooks stay outside the compiled code."""
        for block, forward in zip(self._blocks, forwards, strict=True):
            block.forward = forward

    def step(self, batch: Batch) -> float:
        """Train on a batch. Returns the seconds from an idle device to an idle device."""

        def train() -> None:
            try:
                self._differentiate(batch)
                self._optimizer.step()
            finally:
                self._optimizer.zero_grad()

        return wall_seconds(train, self.device)

    def first_step(self, batch: Batch) -> Sample:
        """Returns a sample of the blocks' gradients, or raises if any gradient is not finite.

        The optimizer then sits out, since it would spoil the weights for everyone.
        """
        try:
            self._differentiate(batch)
            gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
            if not torch.nn.utils.get_total_norm(gradients).isfinite():
                raise WrongResultError("its gradients are not finite")
            sample = sample_gradients(self._blocks)
            if not self._optimizer.state:  # Or the state would pin the activations' large blocks.
                torch.cuda.empty_cache()
            self._optimizer.step()
            return sample
        except torch.OutOfMemoryError:
            self._optimizer.state.clear()  # It may be half made.
            raise
        finally:
            self._optimizer.zero_grad()

    def warm_up_cublas(self, batches: Iterable[Batch]) -> None:
        """Take cuBLAS through the batches' shapes, or whoever met one first would pay for it.

        One block is enough. Its attention runs on a backend that keeps nothing for a length.
        """
        self.model.config.num_hidden_layers = 1
        try:
            with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                for batch in batches:
                    self._differentiate(batch)
        finally:
            self.model.config.num_hidden_layers = self.job.layers
            self._optimizer.zero_grad()

    def _differentiate(self, batch: Batch) -> None:
        loss = self.model(**batch.text, **batch.images).loss  # The logits are let go here.
        loss.backward()


def _own_backend(name: str) -> Callable[..., Any]:
    """The compiler's backend `name`, with graphs that no other contender gets.

    Tracing fixes the attention operator, but neither Dynamo's guards nor AOTAutograd's cache know
    of `sdpa_kernel`. Dynamo does tell backends apart. Inductor's own cache sees the operator.
    """

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        with without_autograd_cache():
            return lookup_backend(name)(graph, inputs)

    return backend
