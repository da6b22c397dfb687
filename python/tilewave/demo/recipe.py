"""What is trained: the model's size, the batches and the learning rate."""

import random
from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model and its schedule. The steps go through `lengths` in rounds, each shuffled anew."""

    device: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    batch: int
    lengths: range
    steps: int
    peak_learning_rate: float
    seed: int = 0  # Of the weights and the batches.

    def learning_rate(self, step: int) -> float:
        """Rises over the first fifth of the steps, then falls towards zero."""
        rising = max(1, self.steps // 5)
        share = min((step + 1) / rising, (self.steps - step) / max(1, self.steps - rising))
        return self.peak_learning_rate * share


# Long sequences and few layers keep the GPU ahead of Python's overhead, and make attention a large
# share of the step. The low rate keeps rounding differences from growing into different curves.
GPU_RECIPE = Recipe(
    device="cuda",
    layers=4,
    hidden=1024,
    heads=16,
    kv_heads=4,
    head_dim=128,
    batch=2,
    lengths=range(6000, 10000, 201),
    steps=100,
    peak_learning_rate=2e-4,
)

CPU_RECIPE = Recipe(
    device="cpu",
    layers=2,
    hidden=64,
    heads=4,
    kv_heads=2,
    head_dim=16,
    batch=4,
    lengths=range(48, 128, 9),
    steps=45,
    peak_learning_rate=5e-3,
)


def make_batches(text: bytes, recipe: Recipe) -> list[torch.Tensor]:
    """Each step's tokens, (batch, length): random windows of the text, which wraps at its end.

    The rows of a batch are equally long, so the model needs no padding mask.
    """
    rng = random.Random(recipe.seed)
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    batches: list[torch.Tensor] = []
    while len(batches) < recipe.steps:
        for length in rng.sample(recipe.lengths, len(recipe.lengths)):
            starts = torch.tensor([rng.randrange(len(text)) for _ in range(recipe.batch)])
            positions = (starts[:, None] + torch.arange(length)) % len(text)
            batches.append(tokens[positions].to(recipe.device, torch.long))
    return batches[: recipe.steps]
