"""The doctor's comparison of the layers' kernels with PyTorch, on whichever card is at hand."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewave
from tilewave.bench.failures import WrongResultError

_TOKENS, _WIDTH, _HEAD_DIM, _VOCABULARY = 333, 1024, 64, 1001
_LAYER_CALLS = 5


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


def _gate(x: Tensor, up: Tensor) -> Tensor:
    return F.silu(x) * up


class _EveryLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rms_norm, self.layer_norm = nn.RMSNorm(_WIDTH, eps=1e-6), nn.LayerNorm(_WIDTH)
        self.up, self.head = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _VOCABULARY)

    def forward(self, x: Tensor, angles: Tensor, labels: Tensor) -> Tensor:
        heads = self.rms_norm(x).view(1, _TOKENS, -1, _HEAD_DIM)
        x = _rotate(heads, angles.cos().to(x.dtype), angles.sin().to(x.dtype)).view(_TOKENS, -1)
        return F.cross_entropy(self.head(self.layer_norm(_gate(x, self.up(x)))), labels)


def compare_layers(device: torch.device) -> None:
    """Raises WrongResultError if a gradient is much further from float32's than PyTorch's is."""
    x = torch.randn(_TOKENS, _WIDTH, device=device).bfloat16()
    angles = torch.randn(_TOKENS, _HEAD_DIM, device=device)
    labels = torch.randint(_VOCABULARY, (_TOKENS,), device=device)
    model = _EveryLayer().to(device, torch.bfloat16)

    def gradients(module: nn.Module, rows: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(module(rows, angles, labels), list(module.parameters()))

    exact, stock = gradients(copy.deepcopy(model).float(), x.float()), gradients(model, x)
    before = tilewave.stats()["layers"]["served"]
    with tilewave.fuse(model):
        fused = gradients(model, x)
    names = (name for name, _ in model.named_parameters())
    for name, *both, right in zip(names, fused, stock, exact, strict=True):
        ours, theirs = (float((each - right).norm() / right.norm()) for each in both)
        if not ours <= 1.5 * theirs + 4e-3:
            raise WrongResultError(
                f"{name}'s gradient is off by {ours:.1e}, PyTorch's by {theirs:.1e}"
            )
    if (served := tilewave.stats()["layers"]["served"] - before) != _LAYER_CALLS:
        raise WrongResultError(f"the kernels served {served} of {_LAYER_CALLS} layers")
