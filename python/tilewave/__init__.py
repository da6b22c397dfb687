"""For PyTorch on Hopper GPUs: faster attention and layers, overlap with NCCL, and a FLOP meter."""

from importlib import import_module as _import_module
from importlib.metadata import version as _version

from tilewave import _startup  # noqa: F401

# isort: split
from tilewave import _compiler, _flop_counter, _transforms, _varlen  # noqa: F401
from tilewave._flex import hooks as _flex_hooks  # noqa: F401
from tilewave._fuse.fusion import fuse
from tilewave._meter.formulas import register_flop_formula
from tilewave._meter.meter import FlopMeter
from tilewave._ops.attention import attention
from tilewave._ops.gemm import gemm
from tilewave._ops.linear_cross_entropy import linear_cross_entropy
from tilewave._ops.scaled_dot_product_attention import scaled_dot_product_attention
from tilewave._stats import stats
from tilewave._switch import disable, enable
from tilewave._transformers.registration import register_when_imported as _register_when_imported

__all__ = [
    "FlopMeter",
    "__version__",
    "attention",
    "disable",
    "enable",
    "fuse",
    "gemm",
    "linear_cross_entropy",
    "register_flop_formula",
    "scaled_dot_product_attention",
    "stats",
]

__version__ = _version("tilewave")

_register_when_imported()


def __getattr__(name: str) -> object:
    if name in ("distributed", "flash_attn"):  # Imported on first use, since the first is slow.
        return _import_module(f"tilewave.{name}")
    raise AttributeError(f"module 'tilewave' has no attribute {name!r}")
