"""The kernels that `kernels.py` times. Each row of `KERNELS` is a command of `tilewave bench`."""

from functools import partial

import torch

import tilewave
from tilewave._library import ops
from tilewave.bench.kernels import Calls, Kernel, Shape
from tilewave.bench.products.shapes import LAYOUTS, Sizes, operands, standard_sizes
from tilewave.distributed import _model

_SIGNALLED_BANDS = 4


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

KERNELS = [GEMM]
