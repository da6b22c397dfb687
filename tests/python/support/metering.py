"""A small model whose FLOPs are plain to see, for the meter's tests."""

import torch
from torch import nn

ROWS, WIDTH = 6, 8
PRODUCT = 2 * ROWS * WIDTH * WIDTH


def stack_of_linears(layers=3, device="cpu"):
    """On `batch()`, each layer takes one PRODUCT forward and two backward."""
    parts = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*parts).to(device)


def batch(device="cpu"):
    return torch.randn(ROWS, WIDTH, device=device, requires_grad=True)


def product(times=1, **options):
    for _ in range(times):
        torch.ones(ROWS, WIDTH, **options) @ torch.ones(WIDTH, WIDTH, **options)


def split(meter, by, count="executed"):
    summary = meter.to_dict()
    section = summary["per_step"] or summary["region"]
    return {label: sums[count] for label, sums in section[f"by_{by}"].items()}


def notes(meter):
    return " ".join(meter.to_dict()["notes"])
