"""The compiler launcher that fails a build on register spills or serialised wgmma."""

import shutil
import subprocess
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).parents[3] / "tools" / "check_ptxas.sh"

CLEAN = """ptxas info    : Function properties for kernel
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers"""
SERIALISED = (
    "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are "
    "serialized due to insufficient register resources for the wgmma pipeline"
)
HUNGRY_KERNEL = """
__global__ void kernel(float* data, int steps) {
  data += 64 * threadIdx.x;
  float values[64];
  #pragma unroll
  for (int i = 0; i < 64; ++i) values[i] = data[i];
  for (int step = 0; step < steps; ++step) {
    #pragma unroll
    for (int i = 0; i < 64; ++i) values[i] *= values[(i + 1) % 64];
  }
  #pragma unroll
  for (int i = 0; i < 64; ++i) data[i] = values[i];
}
"""


def launch(*command):
    return subprocess.run([LAUNCHER, *command], capture_output=True, text=True, check=False)


def launch_compiler_that_says(output, status=0):
    return launch("sh", "-c", f'echo "$0" >&2; exit {status}', output)


def test_clean_kernel_passes_and_only_warnings_are_shown():
    result = launch_compiler_that_says(CLEAN + "\nwarning: unused variable")
    assert (result.returncode, result.stderr) == (0, "warning: unused variable\n")


def test_serialised_wgmma_fails():
    result = launch_compiler_that_says(f"{SERIALISED}\n{CLEAN}")
    assert result.returncode == 1
    assert SERIALISED in result.stderr


def test_compiler_error_is_passed_on():
    result = launch_compiler_that_says("error: no such type", status=2)
    assert (result.returncode, result.stderr) == (2, "error: no such type\n")


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize(("registers", "status"), [(24, 1), (128, 0)])
def test_real_spill_fails(tmp_path, registers, status):
    source = tmp_path / "kernel.cu"
    source.write_text(HUNGRY_KERNEL)
    flags = ["-arch=sm_90a", "--resource-usage", f"-maxrregcount={registers}", "-cubin"]
    result = launch("nvcc", *flags, source, "-o", tmp_path / "kernel.cubin")
    assert result.returncode == status
    assert ("bytes spill stores" in result.stderr) == bool(status)
