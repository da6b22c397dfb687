"""For every test: strict mode, a clean state, and a visible skip where there is no Hopper GPU."""

import os

import pytest
import torch

import tilewave
from tilewave._device import why_no_kernels

os.environ.setdefault("TILEWAVE_STRICT", "1")

# Workers that each took every core would spend their time waiting for one another's threads.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "0")):
    threads = max(1, len(os.sched_getaffinity(0)) // workers)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU, and is skipped without one")


def pytest_collection_modifyitems(items):
    if (reason := why_no_kernels()) is None:
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _fresh_state():
    """Every test starts disabled, with the counters at zero and the same random numbers."""
    torch.manual_seed(0)
    tilewave.stats(reset=True)
    with tilewave.disable():
        yield


@pytest.fixture
def lenient(monkeypatch):
    """Allows calls on CUDA tensors to be handed back."""
    monkeypatch.delenv("TILEWAVE_STRICT", raising=False)


@pytest.fixture(params=["direct", "enabled"])
def attention(request):
    """Each of the two ways to call tilewave."""
    if request.param == "direct":
        yield tilewave.scaled_dot_product_attention
    else:
        with tilewave.enable():
            yield torch.nn.functional.scaled_dot_product_attention
