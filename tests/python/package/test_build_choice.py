"""When the build leaves out the kernels, and which nvcc it takes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from made_up_installs import add_nvcc

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.skipif(shutil.which("cmake") is None, reason="needs cmake on PATH")


@pytest.fixture
def choose(tmp_path):
    """Runs the choice as a script of CMake's, with made-up releases of nvcc in these places."""

    def run(cuda=13, wish="auto", with_torch="ON", named=None, **releases):
        places = {name: tmp_path / name for name in ("cxx", "path", "home", "pypi")}
        for name, release in releases.items():
            add_nvcc(places[name] / ("nvidia/cu13" if name == "pypi" else ""), release)
        script = tmp_path / "script.cmake"
        script.write_text(
            "cmake_minimum_required(VERSION 3.25)\n"
            f'include("{ROOT}/cmake/choose_kernels.cmake")\n'
            'message("kernels ${TILEWAVE_HAS_KERNELS} ${CMAKE_CUDA_COMPILER}")'
        )
        settings = {
            "Python_EXECUTABLE": f"{Path(sys.executable).resolve()}",
            "TILEWAVE_BUILD_TORCH": with_torch,
            "TILEWAVE_KERNELS": wish,
            "TILEWAVE_TORCH_CUDA": cuda,
            "TILEWAVE_TORCH_VERSION": "2.11.0",
        } | ({"CMAKE_CUDA_COMPILER": places[named] / "bin/nvcc"} if named else {})
        variables = {
            "CUDACXX": places["cxx"] / "bin/nvcc" if "cxx" in releases else "",
            "PATH": places["path"] / "bin",
            "CUDA_HOME": places["home"],
            "PYTHONPATH": places["pypi"],
        }
        line = [shutil.which("cmake"), *(f"-D{n}={v}" for n, v in settings.items()), "-P", script]
        done = subprocess.run(line, env=variables, capture_output=True, text=True, check=False)
        return done.returncode, " ".join(done.stderr.replace(f"{tmp_path}/", "").split())

    return run


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"cxx": "13.0", "path": "13.1", "home": "13.2", "pypi": "13.0"}, "cxx"),
        ({"path": "13.1", "home": "13.2", "pypi": "13.0", "wish": "1"}, "path"),
        ({"path": "12.8", "home": "13.2", "pypi": "13.0"}, "home"),
        ({"path": "14.0", "home": "12.9", "pypi": "13.0"}, "pypi/nvidia/cu13"),
        ({"path": "13.0", "home": "12.8", "cuda": 12}, "home"),
        ({"path": "12.6", "home": "12.10", "cuda": 12}, "home"),
        ({"path": "13.0", "home": "13.0", "named": "home"}, "home"),
        ({"home": "12.8", "with_torch": "OFF"}, "home"),
    ],
    ids=str,
)
def test_the_first_nvcc_that_fits_builds_the_kernels(options, place, choose):
    assert choose(**options) == (0, f"kernels ON {place}/bin/nvcc")


@pytest.mark.parametrize(
    ("options", "cause", "remedy"),
    [
        ({}, "for CUDA 13, but no nvcc was found", "Leave build isolation on"),
        ({"path": "12.8"}, "path/bin/nvcc is from CUDA 12.8", "a CUDA 13 toolkit"),
        ({"path": "13.0", "home": "12.8", "named": "home"}, "is from CUDA 12.8", "CUDA 13 toolkit"),
        ({"cuda": 12}, "no nvcc was found", "cuda-nvcc cuda-version=12.8"),
        ({"cuda": 12, "path": "12.6"}, "is from CUDA 12.6", "CUDA 12.8, or of a later 12.x"),
        ({"cuda": 14, "path": "13.0"}, "is from CUDA 13.0", "CUDA 14.0, or of a later 14.x"),
        ({"cuda": 0, "wish": "1"}, "torch 2.11.0 has no CUDA", "Install a torch for CUDA"),
        ({"path": "unknown"}, "names no release of CUDA", "TILEWAVE_KERNELS=0"),
        ({"wish": "yes"}, "got 'yes'", "must be auto, 1 or 0"),
    ],
    ids=str,
)
def test_an_obstacle_is_an_error_that_says_what_to_do(options, cause, remedy, choose):
    status, text = choose(**options)
    assert status == 1
    assert cause in text
    assert remedy in text


@pytest.mark.parametrize(
    ("options", "reason"), [({"wish": "0"}, "TILEWAVE_KERNELS was 0"), ({"cuda": 0}, "has no CUDA")]
)
def test_the_meter_alone_is_for_a_torch_without_cuda_or_on_request(options, reason, choose):
    status, text = choose(path="13.0", **options)
    assert (status, reason in text, text.endswith("kernels OFF")) == (0, True, True)
