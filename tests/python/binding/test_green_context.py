"""Calls in a green context, which holds a share of the SMs."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

# In a process of its own, since a failure leaves the wrong context current.
SCRIPT = """
import threading, torch, tilewave
from torch.cuda.green_contexts import GreenContext

x = torch.randn(4, 8, 1000, 64, device="cuda", dtype=torch.bfloat16)
mask = torch.rand(1000, 1000, device="cuda") < 0.5

def work():
    q = x.detach().requires_grad_()
    out = tilewave.attention(q, x, x, mask=mask, deterministic=True)
    plain = tilewave.scaled_dot_product_attention(x, x, x)
    return out, plain, *torch.autograd.grad(out, q, x), tilewave.gemm(x.view(-1, 64), x[0, 0].T)

def in_green_context(results, has_own_stream=True):
    torch.cuda.synchronize()
    context = GreenContext.create(16, 0)
    context.set_context()
    # To PyTorch all contexts' default streams are one, so no other thread may use that.
    torch.autograd.set_multithreading_enabled(has_own_stream)
    with torch.cuda.stream(context.Stream() if has_own_stream else None):
        found = [work() for _ in range(10)]
        torch.cuda.synchronize()
    context.pop_context()
    torch.cuda.synchronize()
    results.append((context, found))

results = []
in_green_context(results, has_own_stream=False)
expected = work()
threads = [threading.Thread(target=in_green_context, args=(results,)) for _ in range(2)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert len(results) == 3
for _, found in results:
    assert all(all(map(torch.equal, each, expected)) for each in found)
assert tilewave.stats()["served"] == {"forward": 62, "backward": 31}
"""


def test_results_are_those_of_the_whole_gpu():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
