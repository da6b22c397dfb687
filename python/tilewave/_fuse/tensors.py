"""Which tensors the layers' kernels take, and the count of calls that they don't."""

from collections import Counter
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewave._library import ops

DTYPES = torch.bfloat16, torch.float16, torch.float32
MAX_WIDTH = 2**23  # kMaxLayerWidth
PLAIN = Tensor, torch.nn.Parameter


class Signature(NamedTuple):
    """All that a traced function can learn of a tensor."""

    dtype: torch.dtype
    device: torch.device
    rank: int
    width: int


def is_ordinary(value: Any) -> bool:
    return type(value) in PLAIN and value.layout is torch.strided and not value.is_nested


def has_rows(tensor: Tensor) -> bool:
    """Whether a kernel reads it where it lies, and lays the result out as PyTorch would."""
    strides = tensor.stride()
    return strides[-1:] == (1,) and (len(strides) <= 4 or tensor.is_contiguous())


def is_plain(value: Any) -> bool:
    return is_ordinary(value) and has_rows(value)


def signature_of(tensor: Tensor) -> Signature:
    shape = tensor.shape
    # The constructor of a named tuple would double the time.
    return tuple.__new__(
        Signature, (tensor.dtype, tensor.device, len(shape), shape[-1] if shape else 0)
    )


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


@cache
def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def why_refused(signature: Signature) -> str | None:
    if not has_kernels(signature.device):
        return f"device {signature.device}"
    if signature.dtype not in DTYPES:
        return f"dtype {signature.dtype}"
    return None if 0 < signature.width <= MAX_WIDTH else f"rows of {signature.width}"


NOT_EAGER = "a transform, a trace or a torch function mode"
NOT_PLAIN = "a tensor subclass, or rows that are not dense"

# Calls by the name of their class or function, and the reason.
handed_back: Counter[tuple[str, str]] = Counter()


def count_handed_back(name: str, reason: str) -> None:
    ops._count("layers.handed_back")
    handed_back[name, reason] += 1
