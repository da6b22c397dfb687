"""Fixtures for the tests of `fuse`."""

import pytest

from fusing import cpu_counts_as_gpu
from tilewave._fuse import linear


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
