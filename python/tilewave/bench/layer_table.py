"""The rows of `kernel_table.py` for the layers' kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewave
from tilewave._library import ops
from tilewave.bench.kernels import Calls, Kernel, Shape

_BOTH = "both passes"


class _Layer(NamedTuple):
    theirs: Callable[[], Tensor]
    ours: Callable[[], Tensor]
    others: Sequence[Tensor] = ()  # What gets a gradient, beside x.


def _norm(x: Tensor) -> _Layer:
    weight = torch.randn_like(x[0], requires_grad=True)
    return _Layer(
        lambda: F.rms_norm(x, weight.shape, weight, 1e-6),
        lambda: ops._norm(x, weight, None, 1e-6, False, 0, False, x.dtype, False)[0],
        [weight],
    )


def _layer_norm(x: Tensor) -> _Layer:
    weight, bias = (torch.randn_like(x[0], requires_grad=True) for _ in range(2))
    return _Layer(
        lambda: F.layer_norm(x, weight.shape, weight, bias, 1e-5),
        lambda: ops._norm(x, weight, bias, 1e-5, True, 0, False, x.dtype, False)[0],
        [weight, bias],
    )


def _rotary(x: Tensor) -> _Layer:
    cos, sin = (torch.randn_like(x[:, :1]) for _ in range(2))
    half = x.size(-1) // 2
    return _Layer(
        lambda: x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin,
        lambda: ops._rotary(x, cos, sin, [], x.size(-1), False, True, x.dtype, False),
    )


def _swiglu(x: Tensor) -> _Layer:
    up = torch.randn_like(x, requires_grad=True)
    return _Layer(lambda: F.silu(x) * up, lambda: ops._activation(x, up, None, 0, x.dtype), [up])


def _loss(x: Tensor) -> _Layer:
    labels = torch.randint(x.size(1), x.shape[:1], device=x.device)
    # The check allows one rounding of the result's dtype, which is too little for a float32 sum.
    return _Layer(
        lambda: F.cross_entropy(x.float(), labels, reduction="none").to(x.dtype),
        lambda: ops._cross_entropy(x, labels, 0, -100)[0].to(x.dtype),
    )


def _calls(
    layer_on: Callable[[Tensor], _Layer],
    arrays: dict[str, int],
    shape: Shape,
    layout: str,
    dtype: torch.dtype,
    device: torch.device,
) -> Calls:
    x = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    theirs, ours, others = layer_on(x)
    grad = torch.randn_like(theirs())

    def run(forward: Callable[[], Tensor]) -> Tensor:
        out = forward()
        return torch.autograd.grad(out, [x, *others], grad)[0] if layout == _BOTH else out.detach()

    # A copy reads and writes each byte. It starts with the result, to pass the check.
    result = run(theirs)
    source = result.new_zeros(max(result.numel(), arrays[layout] * x.numel() // 2))
    source[: result.numel()] = result.flatten()
    target = torch.empty_like(source)
    return {
        "PyTorch": partial(run, theirs),
        "tilewave": partial(run, ours),
        "copy": lambda: target.copy_(source)[: result.numel()].view_as(result),
    }


def _row(
    name: str,
    what: str,
    layer_on: Callable[[Tensor], _Layer],
    passes: tuple[int, int],
    dims: Sequence[str],
    shapes: Sequence[Shape],
) -> Kernel:
    """`passes` has the arrays of the size of x that each pass must read or write."""
    arrays = {"forward": passes[0], _BOTH: sum(passes)}
    return Kernel(
        name=name,
        summary=f"time {what} beside PyTorch's and a copy",
        dims=dims,
        shapes=shapes,
        layouts=list(arrays),
        calls=partial(_calls, layer_on, arrays),
        served=lambda: tilewave.stats()["layers"]["served"],
        unit="GB/s",
        work=lambda shape: 2 * math.prod(shape) / 1e9,
        multiples=arrays,
        usual_rate=3000,
        costs={"over_copy": ("tilewave", "copy")},
    )


_ROWS, _HEADS = ["rows", "width"], ["tokens", "heads", "head_dim"]
LAYERS = [
    _row("norm", "RMSNorm", _norm, (2, 3), _ROWS, [(16384, 4096), (8192, 2048), (131072, 128)]),
    _row("layernorm", "LayerNorm", _layer_norm, (2, 3), _ROWS, [(16384, 4096), (12288, 768)]),
    _row("rotary", "rotary", _rotary, (2, 2), _HEADS, [(8192, 32, 128), (8192, 32, 64)]),
    _row("swiglu", "SwiGLU", _swiglu, (3, 5), _ROWS, [(8192, 14336), (8192, 3072)]),
    _row("loss", "cross-entropy", _loss, (1, 2), _ROWS, [(8192, 128256), (12288, 50257)]),
]
