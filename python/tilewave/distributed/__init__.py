"""Matrix products that overlap their collectives, for tensor and expert parallelism."""

from tilewave.distributed._functions import (
    all_gather_matmul,
    matmul_all_reduce,
    matmul_all_to_all,
    matmul_reduce_scatter,
)

__all__ = [
    "all_gather_matmul",
    "matmul_all_reduce",
    "matmul_all_to_all",
    "matmul_reduce_scatter",
]
