"""Samples of a model's gradients, by which one contender is checked against another."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch

# By a parameter's name, without its layer's number. One norm over them all would not notice a
# missing gradient of the queries or the keys, which with random weights is a few percent of it.
Sample = dict[str, torch.Tensor]

_ELEMENTS_PER_PARAMETER = 2**14
_PACKED_QKV = "attn.c_attn.weight"


def sample_gradients(model: torch.nn.Module) -> Sample:
    """Elements from all over each trained parameter, in float32 on the CPU."""
    parts = defaultdict(list)
    for name, gradient in _gradients(model):
        stride = gradient.numel() // _ELEMENTS_PER_PARAMETER | 1  # An odd one meets every head.
        parts[re.sub(r"\.\d+\.", ".*.", name)].append(gradient.flatten()[::stride])
    return {name: torch.cat(each).float().cpu() for name, each in parts.items()}


def _gradients(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in model.named_parameters():
        if not weight.requires_grad or weight.numel() == 1:  # A lone sum can be all rounding.
            continue
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        if name.endswith(_PACKED_QKV):
            names = (f"{name} ({third})" for third in "qkv")
            yield from zip(names, gradient.chunk(3, dim=1), strict=True)
        else:
            yield name, gradient


def furthest(sample: Sample, expected: Sample) -> tuple[float, str]:
    """The largest relative distance, and its parameter."""

    def distance(name: str) -> float:
        apart = (sample[name] - expected[name]).norm()
        return float(apart / expected[name].norm()) if apart else 0.0  # LoRA's A has only zeros.

    return max((distance(name), name) for name in expected)
