"""The tensor-parallel example, as its docstring runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

from ranks import LOOPBACK

EXAMPLE = Path(__file__).parents[3] / "examples" / "tensor_parallel_llama.py"


def test_the_loss_falls_on_two_cpu_ranks():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", f"--rdzv-endpoint={LOOPBACK}:0", f"--local-addr={LOOPBACK}"]
    done = subprocess.run(
        [*torchrun, *local, EXAMPLE, "--device=cpu", "--steps=8"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(losses) == 8
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.9 * losses[0]
    assert "'served'" in done.stdout
