"""Matrix products that overlap their collectives, for tensor and expert parallelism."""

from tilewave.distributed._functions import (
    all_gather_matmul,
    matmul_all_reduce,
    matmul_all_to_all,
    matmul_reduce_scatter,
)
from tilewave.distributed._input_style import PrepareModuleInput
from tilewave.distributed._styles import ColwiseParallel, RowwiseParallel

__all__ = [
    "ColwiseParallel",
    "PrepareModuleInput",
    "RowwiseParallel",
    "all_gather_matmul",
    "matmul_all_reduce",
    "matmul_all_to_all",
    "matmul_reduce_scatter",
]
