"""Lets a thread ask about events while a CUDA graph is being captured."""

# PyTorch has no annotations for `is_initialized`.
# mypy: allow-untyped-calls

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@cache
def _exchange_mode() -> Callable[[object], int]:
    # The driver's function needs no context. The runtime's would start one on the first GPU.
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


@contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """In CUDA's default mode, asking about an event from any thread ruins a capture.

    In the relaxed mode this thread may ask about any event that was recorded outside a capture.
    """
    mode = ctypes.pointer(ctypes.c_int(_RELAXED))
    has_driver = torch.cuda.is_initialized() and torch.version.cuda is not None
    # If the driver has failed, the calls in the block raise its error.
    is_changed = has_driver and _exchange_mode()(mode) == 0
    try:
        yield
    finally:
        if is_changed:
            _exchange_mode()(mode)
