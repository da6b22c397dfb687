"""What a build with a given Python would find of torch and nvcc, and so must have fetched."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import locate_nvcc
import locate_torch


class Torch(NamedTuple):
    version: str
    cuda: int  # The major version, or 0.


def _run(python: str | Path, tool: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([python, tool, *arguments], capture_output=True, text=True, check=False)


def find_torch(python: str | Path) -> Torch | None:
    """Exits if it is too old."""
    found = _run(python, locate_torch.__file__)
    if found.returncode == locate_torch.MISSING:
        return None
    if found.returncode != 0:
        sys.exit(found.stderr.strip())
    version, cuda = found.stdout.split(";")[-2:]
    return Torch(version, int(cuda))


def missing_toolkit(python: str | Path, cuda: int) -> list[str]:
    """Nothing if PyPI has none for this CUDA: CMake goes on to say what to install."""
    is_wanted = os.environ.get("TILEWAVE_KERNELS", "").lower() not in ("0", "off")
    if not is_wanted or cuda not in locate_nvcc.ON_PYPI:
        return []
    is_there = _run(python, locate_nvcc.__file__, str(cuda)).returncode == 0
    return [] if is_there else [locate_nvcc.ON_PYPI[cuda]]
