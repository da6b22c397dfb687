"""The dense peak rates of devices, in TFLOP/s."""

import math
import os
from collections.abc import Mapping
from functools import cache
from numbers import Real
from typing import Any

import torch

from tilewave._internals.meter import is_in_bad_fork

GivenPeaks = float | Mapping[Any, float] | None

_VARIABLE = "TILEWAVE_PEAK_TFLOPS"


def _card(*, half: float, eight_bit: float, tf32: float, plain: float) -> dict[str, float]:
    return {
        **dict.fromkeys(("bfloat16", "float16", "complex32"), half),
        **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "int8"), eight_bit),
        "tf32": tf32,
        # Float64 on tensor cores is as fast as float32 without them.
        **dict.fromkeys(("float32", "complex64", "float64", "complex128"), plain),
    }


# NVIDIA's figures without sparsity, by the name that the driver gives. A MIG slice has another.
_H100_SXM = _card(half=989, eight_bit=1979, tf32=495, plain=67)
_H100_NVL = _card(half=835, eight_bit=1671, tf32=418, plain=60)
_CARDS = {
    "NVIDIA H100 80GB HBM3": _H100_SXM,
    "NVIDIA H200": _H100_SXM,
    "NVIDIA H100 NVL": _H100_NVL,
    "NVIDIA H200 NVL": _H100_NVL,
    "NVIDIA H100 PCIe": _card(half=756, eight_bit=1513, tf32=378, plain=51),
}


@cache
def device_name(device: str) -> str:
    # A forked child cannot ask about its parent's GPU.
    can_ask = device.startswith("cuda") and not is_in_bad_fork()
    return torch.cuda.get_device_name(device) if can_ask else device


class Peaks:
    """The table's peaks, unless the user gave one for all dtypes or for the one in question."""

    def __init__(self, given: GivenPeaks) -> None:
        self._for_all: float | None = None
        self._by_dtype: dict[str, float] = {}
        if isinstance(given, Mapping):
            self._by_dtype = {_dtype_name(key): _checked(peak) for key, peak in given.items()}
        elif given is not None:
            self._for_all = _checked(given)
        elif setting := os.environ.get(_VARIABLE):
            try:
                self._for_all = _checked(float(setting))
            except ValueError:
                raise ValueError(
                    f"{_VARIABLE} must be a number of TFLOP/s, such as 989, got {setting!r}"
                ) from None

    def of(self, device: str, dtype: str) -> float | None:
        given = self._by_dtype.get(dtype, self._for_all)
        return given or _CARDS.get(device_name(device), {}).get(dtype)


def _dtype_name(key: object) -> str:
    dtype = getattr(torch, key, None) if isinstance(key, str) else key
    if isinstance(dtype, torch.dtype):
        return str(dtype).removeprefix("torch.")
    if key == "tf32":
        return "tf32"
    raise ValueError(
        f"FlopMeter: a key of peak_tflops must be a torch.dtype, its name or 'tf32', got {key!r}"
    )


def _checked(peak: object) -> float:
    if isinstance(peak, bool) or not isinstance(peak, Real):
        raise TypeError(
            f"FlopMeter: peak_tflops must be a number, or a dict of them by dtype, got {peak!r}"
        )
    # No device comes near the upper limit, but any peak in FLOP/s is past it.
    if not (math.isfinite(peak) and 0 < float(peak) < 1e9):
        raise ValueError(
            f"FlopMeter: peak_tflops must be above 0 and below 1e9, in TFLOP/s (989 for an H100), "
            f"got {peak!r}"
        )
    return float(peak)
