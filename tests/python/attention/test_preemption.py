"""Results stay the same while another process takes turns on the GPU.

Each switch of process stops the warps at arbitrary places, so this finds races that are otherwise
too rare for a test, such as a stage that is refilled before a warp's reads of it are done.
"""

import subprocess
import sys

import pytest
import torch

from cases import Case, OptionCase
from checks import assert_served
from overflow import overflowing

# It ends by itself if the test's process is killed.
RIVAL = """
import os, torch
parent = os.getppid()
x = torch.zeros(2**26, device="cuda")
print("running", flush=True)
while os.getppid() == parent:
    x.sin_()
"""
RUNS = 1000
# Without groups of heads, only the gradient of q is summed in any order.
REPEATABLE = ("out", "grad_k", "grad_v")
BASE = Case(batch=2, kv_heads=16, q_len=512, kv_len=1024)
CASES = (
    BASE.but(head_dim=512, batch=4),
    BASE.but(head_dim=512, mask="bool"),
    OptionCase(head_dim=512, group=1, q_len=(5, *[0] * 200)),  # Most clusters end with no item.
    BASE.but(head_dim=256),
    BASE.but(head_dim=128, mask="bias"),
    BASE.but(head_dim=64, mask="bias"),
    BASE.but(head_dim=64, batch=16, q_len=384, kv_len=384),
    BASE.but(head_dim=64, dtype=torch.float32),
)


@pytest.fixture
def rival():
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            yield
        finally:
            process.kill()


def runs_that_differ(call):
    first, count = call.run(), 0
    for _ in range(RUNS):
        results = call.run()
        count += torch.stack([(results[name] != first[name]).any() for name in REPEATABLE]).any()
    return int(count)


@pytest.mark.gpu
@pytest.mark.usefixtures("rival")
def test_every_run_gives_the_same_bits():
    counts = {case: runs_that_differ(case.call()) for case in CASES}
    assert counts == dict.fromkeys(CASES, 0)
    calls = len(CASES) * (RUNS + 1)
    assert_served(calls, calls, copies=None)


@pytest.mark.gpu
@pytest.mark.usefixtures("rival")
def test_no_block_ends_before_its_partners_last_arrival():
    """That fails the launch, with "CTA Not Present". It is too rare to see unless dS overflows."""
    call = OptionCase(dtype=torch.float16, head_dim=512, batch=40, causal=True, magnitude=2).call()
    runs = 200
    for _ in range(runs):
        results = call.run(overflowing)
    assert all(result.isfinite().all() for result in results.values())
    assert_served(runs, runs, copies=None)
