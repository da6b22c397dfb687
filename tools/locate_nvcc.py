"""Usage: locate_nvcc.py MAJOR [NVCC]

Print the path of the first nvcc that fits a torch for this major version of CUDA. Only NVCC is
tried if it is given. Exits with a message that says what to install if none fits.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

OLDEST = (12, 8)
# By major version, the release that the kernels are tested with. PyPI has no nvcc for CUDA 12.
ON_PYPI = {13: "cuda-toolkit[nvcc,cccl,cudart]==13.0.*"}
# Where in a virtual environment `make` puts that, since torch pins other releases of its parts.
FETCHED = "cuda-toolkit"


def candidates(major: int) -> Iterator[str]:
    yield os.environ.get("CUDACXX", "")
    yield "nvcc"
    homes = [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    for home in homes or ["/usr/local/cuda"]:
        yield f"{home}/bin/nvcc"
    for packages in (Path(sys.prefix, FETCHED), *sys.path):
        yield f"{packages}/nvidia/cu{major}/bin/nvcc"


def release_of(nvcc: str) -> tuple[int, int]:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    if (found := re.search(r"release (\d+)\.(\d+)", banner.stdout)) is None:
        sys.exit(f"{nvcc} --version names no release of CUDA: {banner.stdout}{banner.stderr}")
    return int(found[1]), int(found[2])


def remedy(major: int) -> str:
    if major in ON_PYPI:
        return (
            f"Leave build isolation on, so that the build fetches one, or put the nvcc of a CUDA "
            f"{major} toolkit on PATH"
        )
    release = ".".join(map(str, max(OLDEST, (major, 0))))
    return (
        f"Put the nvcc of CUDA {release}, or of a later {major}.x, on PATH: install NVIDIA's "
        f"toolkit, or run `conda install -c conda-forge cuda-nvcc cuda-version={release}`"
    )


def main() -> None:
    major, named = int(sys.argv[1]), sys.argv[2:]
    misfits = {}
    for nvcc in filter(None, map(shutil.which, named or candidates(major))):
        release = release_of(nvcc)
        if release >= OLDEST and release[0] == major:
            print(Path(nvcc).absolute())
            return
        misfits[nvcc] = "{} is from CUDA {}.{}".format(nvcc, *release)
    found = " and ".join(misfits.values()) or "no nvcc was found"
    sys.exit(f"torch is for CUDA {major}, but {found}. {remedy(major)}.")


if __name__ == "__main__":
    main()
