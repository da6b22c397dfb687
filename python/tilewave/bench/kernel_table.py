"""The kernels that `kernels.py` times. Each row of `KERNELS` is a command of `tilewave bench`."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch

import tilewave
from tilewave._library import ops
from tilewave.bench.experts import EXPERTS
from tilewave.bench.kernels import Calls, Kernel, Shape
from tilewave.bench.layer_table import LAYERS
from tilewave.bench.products.shapes import LAYOUTS, Sizes, operands, standard_sizes
from tilewave.distributed import _model

_SIGNALLED_BANDS = 4
_ADAMW_BYTES = 14  # For each element: four arrays are read, and three written.


def _gemm_calls(shape: Shape, layout: str, dtype: torch.dtype, device: torch.device) -> Calls:
    sizes = Sizes(*shape)
    a, b = operands(sizes, layout, dtype, device)
    ends = _model.even_plan(_model.Shape("all_reduce", 1, *sizes), _SIGNALLED_BANDS, 2).band_ends
    signals = torch.zeros(32, dtype=torch.int32, device=device)
    return {
        "cuBLAS": partial(torch.mm, a, b),
        "tilewave": partial(tilewave.gemm, a, b),
        "in bands": partial(ops._banded_gemm, a, b, ends),
        "signalling": partial(ops._banded_gemm, a, b, ends, signals),
    }


GEMM = Kernel(
    name="gemm",
    summary="time the GEMM beside cuBLAS",
    dims=Sizes._fields,
    shapes=standard_sizes(),
    layouts=list(LAYOUTS),
    calls=_gemm_calls,
    served=lambda: tilewave.stats()["gemm"]["served"],
    unit="TFLOP/s",
    work=lambda shape: Sizes(*shape).flops / 1e12,
    usual_rate=625,
    costs={"bands": ("in bands", "tilewave"), "signals": ("signalling", "in bands")},
)


def _adamw_calls(shape: Shape, layout: str, dtype: torch.dtype, device: torch.device) -> Calls:
    count, size = shape[0], shape[1] * shape[2]
    start = 0.02 * torch.randn(count, size, dtype=dtype, device=device)
    shift = int(layout == "unaligned")
    grads = torch.randn(shift + count * size, dtype=dtype, device=device)[shift:].view_as(start)

    def stepper(setting: Callable[[], AbstractContextManager[None]]) -> Callable[[], torch.Tensor]:
        weights = start.clone()
        params = list(weights)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer = torch.optim.AdamW(params, eps=1e-4, fused=True)

        def step() -> torch.Tensor:
            with setting():
                optimizer.step()
            return weights

        return step

    # A copy reads and writes each byte. It starts with a first step's result, to pass the check.
    source = start.new_zeros(_ADAMW_BYTES * count * size // (2 * start.itemsize))
    source[: count * size] = stepper(tilewave.disable)().flatten()
    target = torch.empty_like(source)
    return {
        "PyTorch": stepper(tilewave.disable),
        "tilewave": stepper(tilewave.enable),
        "copy": lambda: target.copy_(source)[: count * size].view_as(start),
    }


ADAMW = Kernel(
    name="adamw",
    summary="time fused AdamW beside PyTorch's and a copy",
    dims=["tensors", "rows", "columns"],
    shapes=[(16, 4096, 4096), (1, 128256, 4096), (64, 768, 3072)],
    layouts=["aligned", "unaligned"],
    calls=_adamw_calls,
    served=lambda: tilewave.stats()["optimizer"]["served"],
    unit="GB/s",
    work=lambda shape: _ADAMW_BYTES * math.prod(shape) / 1e9,
    usual_rate=3000,
    costs={"over_copy": ("tilewave", "copy")},
)

KERNELS = [GEMM, ADAMW, *LAYERS, EXPERTS]
