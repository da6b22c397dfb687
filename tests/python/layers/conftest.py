"""Fixtures for the tests of `fuse`."""

from functools import partial

import pytest
import torch

from fusing import cpu_counts_as_gpu
from tilewave._fuse import linear, tensors


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        yield "cuda"
    else:
        with cpu_counts_as_gpu():
            yield "cpu"


@pytest.fixture
def cpu():
    with cpu_counts_as_gpu():
        yield "cpu"


@pytest.fixture
def small_heads(monkeypatch):
    """Has a head with an odd vocabulary served for any number of tokens."""
    monkeypatch.setattr(linear, "_MIN_LOGITS", 1)


@pytest.fixture
def autocast(device, monkeypatch):
    def dtype():
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    monkeypatch.setattr(tensors, "autocast_dtype", dtype)
    return partial(torch.autocast, device, torch.bfloat16)
