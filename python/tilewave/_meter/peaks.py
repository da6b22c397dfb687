"""The dense peak rates of devices, in TFLOP/s."""

import math
import os
import re
from collections.abc import Mapping
from functools import cache
from numbers import Real
from typing import Any

import torch

from tilewave._internals.meter import is_in_bad_fork

GivenPeaks = float | Mapping[Any, float] | None

_VARIABLE = "TILEWAVE_PEAK_TFLOPS"


def _card(
    half: float, fp8: float | None, int8: float, tf32: float, fp32: float, fp64: float
) -> dict[str, float]:
    return {
        **dict.fromkeys(("bfloat16", "float16", "complex32"), half),
        **(dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), fp8) if fp8 else {}),
        "int8": int8,
        "tf32": tf32,
        **dict.fromkeys(("float32", "complex64"), fp32),
        **dict.fromkeys(("float64", "complex128"), fp64),
    }


# NVIDIA's figures without sparsity, for sums in float32, and on tensor cores where those take the
# dtype. Each pattern is for the whole name that the driver gives, so it fits no MIG slice.
_CARDS = {
    r"H100 80GB HBM3|H200|GH200 \d+GB?( HBM3e?)?": _card(989, 1979, 1979, 495, 67, 67),
    r"H[12]00 NVL": _card(835, 1671, 1671, 418, 60, 60),
    r"H100 PCIe": _card(756, 1513, 1513, 378, 51, 51),
    r"H800": _card(989, 1979, 1979, 495, 67, 1),
    r"H800 PCIe": _card(756, 1513, 1513, 378, 51, 0.8),
    r"H20(-3e)?": _card(148, 296, 296, 74, 44, 1),
    r"A100(-SXM4-\d0GB|-PCIE-40GB| 80GB PCIe)": _card(312, None, 624, 156, 19.5, 19.5),
    r"B200": _card(2250, 4500, 4500, 1100, 75, 37) | {"float4_e2m1fn_x2": 9000},
    r"L40S": _card(362, 733, 733, 183, 91.6, 1.4),
    r"GeForce RTX 4090": _card(165.2, 330.3, 660.6, 82.6, 82.6, 1.3),
}


@cache
def _peaks_of(name: str) -> dict[str, float]:
    fits = (peaks for card, peaks in _CARDS.items() if re.fullmatch(f"(NVIDIA )?({card})", name))
    return next(fits, {})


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
        return given or _peaks_of(device_name(device)).get(dtype)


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
