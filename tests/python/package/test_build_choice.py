"""When the build leaves out the kernels, and which torch it asks for."""

import runpy
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

needs_cmake = pytest.mark.skipif(shutil.which("cmake") is None, reason="needs cmake on PATH")


@pytest.fixture
def choose(tmp_path):
    """Runs the choice as a script of CMake's, with a made-up nvcc of this release, or with none."""

    def run(nvcc, cuda=13, wish="auto", with_torch="ON"):
        if nvcc:
            (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda tools, release {nvcc}, V1'\n")
            (tmp_path / "nvcc").chmod(0o755)
        script = tmp_path / "script.cmake"
        script.write_text(
            "cmake_minimum_required(VERSION 3.25)\n"
            f'include("{ROOT}/cmake/choose_kernels.cmake")\n'
            'message("kernels ${TILEWAVE_HAS_KERNELS} ${CMAKE_CUDA_COMPILER}")'
        )
        settings = {
            "CMAKE_IGNORE_PATH": "/usr/local/cuda/bin",
            "TILEWAVE_BUILD_TORCH": with_torch,
            "TILEWAVE_KERNELS": wish,
            "TILEWAVE_TORCH_CUDA": cuda,
            "TILEWAVE_TORCH_VERSION": "2.11.0",
        }
        line = [shutil.which("cmake"), *(f"-D{n}={v}" for n, v in settings.items()), "-P", script]
        done = subprocess.run(
            line, env={"CUDA_HOME": str(tmp_path)}, capture_output=True, text=True, check=False
        )
        return done.returncode, " ".join(done.stderr.split())

    return run


@needs_cmake
@pytest.mark.parametrize("wish", ["auto", "1"])
def test_a_toolkit_that_fits_gives_the_kernels(wish, choose, tmp_path):
    assert choose("13.2", wish=wish) == (0, f"kernels ON {tmp_path}/nvcc")


@needs_cmake
@pytest.mark.parametrize(
    ("nvcc", "cuda", "reason"),
    [
        (None, 13, "no nvcc was found"),
        ("12.8", 13, "is from CUDA 12, not 13"),
        ("14.0", 13, "is from CUDA 14, not 13"),
        ("12.8", 12, "torch 2.11.0 is not for CUDA 13"),
        ("13.0", 0, "torch 2.11.0 is not for CUDA 13"),
    ],
)
def test_an_obstacle_leaves_the_meter_or_with_the_switch_is_an_error(nvcc, cuda, reason, choose):
    status, text = choose(nvcc, cuda)
    assert (status, reason in text, text.endswith("kernels OFF")) == (0, True, True)
    status, text = choose(nvcc, cuda, wish="1")
    assert (status, reason in text) == (1, True)


@needs_cmake
@pytest.mark.parametrize(
    ("options", "expected_status", "words"),
    [
        ({"nvcc": "13.0", "wish": "0"}, 0, "TILEWAVE_KERNELS was 0"),
        ({"nvcc": "13.0", "wish": "yes"}, 1, "must be auto, 1 or 0, got 'yes'"),
        ({"nvcc": "unknown"}, 1, "names no release of CUDA"),
        ({"nvcc": None, "with_torch": "OFF"}, 1, "cannot be built: no nvcc"),
    ],
)
def test_other_settings(options, expected_status, words, choose):
    status, text = choose(**options)
    assert (status, words in text) == (expected_status, True)


@pytest.fixture
def backend(monkeypatch, tmp_path):
    """The build backend, for a Python with a made-up torch of this version, or with none."""
    pytest.importorskip("scikit_build_core")

    def load(version):
        venv.create(tmp_path, symlinks=True)
        if version:
            folder = next(tmp_path.glob("lib/python*/site-packages")) / "torch"
            folder.mkdir()
            (folder / "__init__.py").touch()
            (folder / "version.py").write_text(f"__version__, cuda = {version!r}, None")
        monkeypatch.chdir(ROOT)
        monkeypatch.delenv("PYTHONPATH", raising=False)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
        return runpy.run_path("tools/build_backend.py")

    return load


@pytest.mark.parametrize(("version", "expected"), [(None, ["torch==2.11.0"]), ("2.14.1+cpu", [])])
def test_a_build_asks_for_torch_only_where_there_is_none(version, expected, backend):
    asked = backend(version)["get_requires_for_build_wheel"]()
    assert [package for package in asked if package.startswith("torch")] == expected


@pytest.mark.parametrize(("state", "expected"), [("wheel", ["torch==2.14.*"]), ("sdist", [])])
def test_only_a_wheel_is_tied_to_a_release(state, expected, backend):
    provider = backend("2.14.1+cpu")["TorchRelease"]()
    provider.build_state(state)
    assert provider.dynamic_metadata({}, {}) == {"dependencies": expected}


def test_an_old_torch_is_refused_and_not_replaced(backend):
    with pytest.raises(SystemExit, match=r"torch 2\.9\.1 is installed, but tilewave needs 2\.11"):
        backend("2.9.1")["get_requires_for_build_wheel"]()
