"""For every test: strict mode, a clean state, and a visible skip where there is no Hopper GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewave
from tilewave import _device
from tilewave._library import build

os.environ.setdefault("TILEWAVE_STRICT", "1")
# For the tests that run as scripts.
_paths = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("support"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

# Workers that each took every core would spend their time waiting for one another's threads.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "0")):
    threads = max(1, len(os.sched_getaffinity(0)) // workers)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU, and is skipped without one")
    config.addinivalue_line("markers", "kernels: needs a build with the kernels, but no GPU")


def pytest_collection_modifyitems(items):
    obstacles = {"gpu": _device.why_no_kernels(), "kernels": build.lack()}
    for item in items:
        for marker, reason in obstacles.items():
            if reason and item.get_closest_marker(marker):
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


@pytest.fixture
def no_gpu(monkeypatch):
    """Has the commands find no Hopper GPU."""
    monkeypatch.setattr(_device, "why_no_kernels", lambda: "No card.")


@pytest.fixture
def fresh_compiler():
    """Forgets what earlier tests compiled."""
    torch.compiler.reset()
    # The tests' graphs have next to nothing to compile, so a pool of workers would only cost time.
    with torch._inductor.config.patch(compile_threads=1):
        yield


@pytest.fixture(params=["direct", "enabled"])
def attention(request):
    """Each of the two ways to call tilewave."""
    if request.param == "direct":
        yield tilewave.scaled_dot_product_attention
    else:
        with tilewave.enable():
            yield torch.nn.functional.scaled_dot_product_attention


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder of its own."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("TILEWAVE", "RANK")}

    def run(*arguments, **variables):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=inherited | variables,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    return run
