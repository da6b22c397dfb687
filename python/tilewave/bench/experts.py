"""The row of `kernel_table.py` for a layer of experts."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewave
from tilewave._fuse.experts import mix
from tilewave._fuse.match_experts import ExpertsPlan
from tilewave.bench.kernels import Calls, Kernel, Shape

_PRODUCTS = {"forward": 1, "both passes": 3}
_SWIGLU = ExpertsPlan(gate=(0, 0, math.inf, 0))


def _by_pytorch(x: Tensor, choices: Tensor, weights: Tensor, stored: list[Tensor]) -> Tensor:
    experts, order = choices.flatten().sort()
    numbers = torch.arange(len(stored[0]), device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // choices.size(1)], stored[0].mT, offs=ends).chunk(2, 1)
    rows = F.grouped_mm(F.silu(gate) * up, stored[1].mT, offs=ends)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(*choices.shape, -1)
    return (rows * weights.unsqueeze(2)).sum(1)


def _calls(shape: Shape, layout: str, dtype: torch.dtype, device: torch.device) -> Calls:
    tokens, width, inner, experts, top_k = shape
    normal = partial(torch.randn, dtype=dtype, device=device)
    x, grad = normal(tokens, width), normal(tokens, width)
    weights, choices = torch.randn(tokens, experts, device=device).softmax(1).topk(top_k)
    stored = [normal(experts, 2 * inner, width) * width**-0.5, normal(experts, width, inner)]
    leaves = [each.requires_grad_() for each in (x, weights.to(dtype), *stored)]

    def run(layer: Callable[..., Tensor | str]) -> Tensor:
        out = layer(x, choices, leaves[1], stored)
        if isinstance(out, str):
            raise RuntimeError(f"tilewave would hand the call back: {out}")
        return out.detach() if layout == "forward" else torch.autograd.grad(out, leaves, grad)[0]

    return {"PyTorch": partial(run, _by_pytorch), "tilewave": partial(run, partial(mix, _SWIGLU))}


EXPERTS = Kernel(
    name="experts",
    summary="time a layer of experts beside PyTorch's grouped product",
    dims=["tokens", "width", "inner", "experts", "top_k"],
    # The sizes of Qwen3-30B-A3B, gpt-oss-20b and Mixtral-8x7B.
    shapes=[(8192, 2048, 768, 128, 8), (8192, 2880, 2880, 32, 4), (8192, 4096, 14336, 8, 2)],
    layouts=list(_PRODUCTS),
    calls=_calls,
    served=lambda: tilewave.stats()["layers"]["served"],
    unit="TFLOP/s",
    work=lambda shape: 6 * math.prod(shape[:3]) * shape[4] / 1e12,
    multiples=_PRODUCTS,
    usual_rate=400,
)
