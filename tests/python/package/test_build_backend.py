"""Which torch a build is for, and what it has fetched, under each kind of build isolation."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from made_up_installs import add_nvcc, make_environment

ROOT = Path(__file__).parents[3]
TOOLKIT = "cuda-toolkit[nvcc,cccl,cudart]==13.0.*"

ASK = """
import json, sys
sys.path.insert(0, "tools")
import build_backend
provider = build_backend.TorchRelease()
provider.build_state(sys.argv[1])
asked = build_backend.get_requires_for_build_wheel() if sys.argv[1] == "wheel" else []
print(json.dumps([asked, provider.dynamic_metadata({}, {})["dependencies"]]))
"""


def add_backend(packages):
    """Stands in for scikit-build-core, and asks for nothing."""
    (packages / "scikit_build_core").mkdir(parents=True)
    hook = "def get_requires_for_build_wheel(settings): return []"
    (packages / "scikit_build_core" / "build.py").write_text(hook)


@pytest.fixture
def build(tmp_path):
    """Gives what a build asks for and what its wheel requires, or else its error."""

    def run(tool, state="wheel", active=(), **variables):
        variables = {"CUDA_HOME": tmp_path / "cuda", "PWD": tmp_path} | variables
        if tool == "pip":
            folder = tmp_path / "user"
            add_backend(variables.setdefault("PYTHONPATH", tmp_path / "overlay"))
        else:
            folder = tmp_path / "build"
            add_backend(make_environment(folder))
        variables["PATH"] = os.pathsep.join(f"{tmp_path / name}/bin" for name in (folder, *active))
        line = [folder / "bin" / "python", "-B", "-c", ASK, state]
        done = subprocess.run(line, cwd=ROOT, env=variables, capture_output=True, check=False)
        return done.stderr.decode() if done.returncode else tuple(json.loads(done.stdout))

    return run


@pytest.mark.parametrize(
    ("torch", "cuda", "nvcc", "wish", "expected"),
    [
        (None, None, None, "auto", ["torch==2.11.0", TOOLKIT]),
        (None, None, "13.1", "auto", ["torch==2.11.0"]),
        ("2.14.1", None, None, "auto", []),
        ("2.14.1", "13.2", None, "auto", [TOOLKIT]),
        ("2.14.1", "13.2", "12.8", "1", [TOOLKIT]),
        ("2.14.1", "13.2", "13.0", "auto", []),
        ("2.14.1", "13.2", None, "0", []),
        ("2.14.1", "12.8", None, "auto", []),
    ],
)
def test_a_build_asks_only_for_what_is_missing(torch, cuda, nvcc, wish, expected, build, tmp_path):
    make_environment(tmp_path / "user", torch, cuda)
    if nvcc:
        add_nvcc(tmp_path / "cuda", nvcc)
    assert build("pip", TILEWAVE_KERNELS=wish)[0] == expected


@pytest.mark.parametrize(("state", "expected"), [("wheel", ["torch==2.14.*"]), ("sdist", [])])
def test_only_a_wheel_is_tied_to_a_release(state, expected, build, tmp_path):
    make_environment(tmp_path / "user", "2.14.1+cpu")
    assert build("pip", state) == ([], expected)


def test_an_old_torch_is_refused_and_not_replaced(build, tmp_path):
    make_environment(tmp_path / "user", "2.9.1")
    assert "torch 2.9.1 is installed, but tilewave needs 2.11" in build("pip")


@pytest.mark.parametrize(
    ("options", "release"),
    [
        ({"active": ["active"]}, "2.13"),
        ({"active": ["active"], "TILEWAVE_PYTHON": "../../named one/bin/python"}, "2.14"),
    ],
    ids=str,
)
def test_a_tool_with_its_own_environment_builds_for_the_users(options, release, build, tmp_path):
    for name, torch in {".venv": "2.12.0", "active": "2.13.0", "named one": "2.14.0"}.items():
        make_environment(tmp_path / name, torch)
    (below := tmp_path / "src" / "package").mkdir(parents=True)
    assert build("uv", PWD=below, **options) == ([], [f"torch=={release}.*"])


@pytest.mark.parametrize("options", [{"active": ["bare"]}, {"TILEWAVE_PYTHON": "bare/bin/python"}])
def test_such_a_tool_stops_if_that_environment_has_no_torch(options, build, tmp_path):
    make_environment(tmp_path / "bare")
    assert "bare/bin/python has no torch to build for" in build("uv", **options)


def test_such_a_tool_stops_at_once_if_none_is_active(build, tmp_path):
    make_environment(tmp_path / ".venv", "2.12.0")  # The install may be into another.
    assert "export TILEWAVE_PYTHON=" in build("uv")


def test_an_sdist_needs_no_torch(build):
    assert build("uv", "sdist") == ([], [])


def test_a_python_that_is_not_there_is_an_error(build):
    assert "/none/python is no program" in build("uv", TILEWAVE_PYTHON="/none/python")
