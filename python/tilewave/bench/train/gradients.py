"""Samples of a model's gradients, by which one contender is checked against another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

# By a block's class and a matrix's name in it. One norm over them all would not notice a missing
# gradient of the queries or the keys, which with random weights is a few percent of the whole.
Sample = dict[str, torch.Tensor]

_ELEMENTS_PER_MATRIX = 2**14
_PACKED_QKV = "attn.c_attn.weight"


def sample_gradients(blocks: Iterable[torch.nn.Module]) -> Sample:
    """Elements from all over each trained matrix, in float32 on the CPU."""
    parts = defaultdict(list)
    for block in blocks:
        for name, gradient in _matrices(block):
            stride = gradient.numel() // _ELEMENTS_PER_MATRIX | 1  # An odd one meets every head.
            parts[f"{type(block).__name__}.{name}"].append(gradient.flatten()[::stride])
    return {name: torch.cat(each).float().cpu() for name, each in parts.items()}


def _matrices(block: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in block.named_parameters():
        if weight.grad is None or weight.dim() != 2:
            continue
        if name == _PACKED_QKV:
            names = (f"{name} ({third})" for third in "qkv")
            yield from zip(names, weight.grad.chunk(3, dim=1), strict=True)
        else:
            yield name, weight.grad


def furthest(sample: Sample, expected: Sample) -> tuple[float, str]:
    """The largest relative distance, and its matrix."""

    def distance(name: str) -> float:
        apart = (sample[name] - expected[name]).norm()
        return float(apart / expected[name].norm()) if apart else 0.0  # LoRA's A has only zeros.

    return max((distance(name), name) for name in expected)
