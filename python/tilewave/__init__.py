"""For PyTorch on Hopper GPUs: faster attention, products that overlap NCCL, and a FLOP meter."""

from importlib import import_module as _import_module
from importlib.metadata import version as _version

from tilewave._attention import scaled_dot_product_attention
from tilewave._gemm import gemm
from tilewave._meter.formulas import register_flop_formula
from tilewave._meter.meter import FlopMeter
from tilewave._stats import stats
from tilewave._switch import disable, enable

__all__ = [
    "FlopMeter",
    "__version__",
    "disable",
    "enable",
    "gemm",
    "register_flop_formula",
    "scaled_dot_product_attention",
    "stats",
]

__version__ = _version("tilewave")


def __getattr__(name: str) -> object:
    if name == "distributed":  # It is slow to import.
        return _import_module("tilewave.distributed")
    raise AttributeError(f"module 'tilewave' has no attribute {name!r}")
