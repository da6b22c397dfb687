"""The installed package: its public names, and the library that it loads."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import tilewave
from tilewave import _library
from tilewave._build import Build, choose
from tilewave._device import why_no_kernels

PACKAGE = Path(tilewave.__file__).parent
RELEASE = ".".join(torch.__version__.split(".")[:2])
CORE = PACKAGE / "lib" / "libtilewave_core.so"
BINDING = PACKAGE / "lib" / f"torch-{RELEASE}" / "libtilewave_torch.so"


def readelf(option, library):
    command = ["readelf", "--wide", option, library]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_public_names():
    attention = {"disable", "enable", "scaled_dot_product_attention", "stats"}
    meter = {"FlopMeter", "register_flop_formula"}
    assert set(tilewave.__all__) == {
        "__version__",
        "attention",
        "fuse",
        "gemm",
        "linear_cross_entropy",
        *attention,
        *meter,
    }
    assert re.fullmatch(r"\d+\.\d+\.\d+", tilewave.__version__)


@pytest.mark.parametrize("library", [CORE, BINDING], ids=["core", "binding"])
def test_library_needs_no_python_no_driver_and_no_path_of_the_build_machine(library):
    symbols, dynamic = readelf("--dyn-syms", library), readelf("--dynamic", library)
    assert " UND " in symbols
    assert re.findall(r" UND (_?Py\w*)", symbols) == []
    assert re.findall(r"libcuda\.so|libtorch_python", dynamic) == []
    assert set(re.findall(r"PATH.*\[(.*)\]", dynamic)) <= {"$ORIGIN/.."}


def test_only_the_binding_needs_torch():
    assert "libtorch_cpu.so" in readelf("--dynamic", BINDING)
    assert re.findall(r"libtorch|libc10", readelf("--dynamic", CORE)) == []


@pytest.mark.parametrize(
    ("version", "cuda"), [("2.12.0+cu130", "13.0"), ("2.11.0+cu128", "12.8"), ("2.11.0+cpu", None)]
)
def test_another_torch_is_refused_in_one_sentence(version, cuda):
    build = Build("2.11.0+cu130", "13")
    assert choose([build], "2.11.1+cu132", "13.2") is build
    with pytest.raises(
        ImportError, match=rf"built for torch 2\.11\.0.*is torch {re.escape(version)}"
    ):
        choose([build], version, cuda)


def test_of_several_bindings_the_one_that_fits_is_chosen():
    builds = [Build(f"2.{minor}.0+cu130", "13") for minor in (12, 100, 11)]
    assert choose(builds, "2.12.1+cu132", "13.2") is builds[0]
    assert choose(builds, "2.11.0.post1", "13.0") is builds[2]
    sentence = r"torch 2\.11 to 2\.100 with CUDA 13, but this is torch 3\.0\.0 .*from source\.$"
    with pytest.raises(ImportError, match=sentence):
        choose(builds, "3.0.0", "13.0")


@pytest.mark.parametrize("version", ["2.11.0a0+eb65b36.nv26.2", "2.11.0.dev20260101", "2.11.0rc1"])
def test_a_pre_release_of_torch_takes_only_a_binding_of_its_own(version):
    assert Build(version, "13").fits(version, "13.0")
    assert not Build(version, "13").fits("2.11.0", "13.0")
    assert not Build(version, "13").fits("2.11.0a0+git1234", "13.0")
    with pytest.raises(ImportError, match="a pre-release needs its own build"):
        choose([Build("2.11.0+cu130", "13"), Build("2.12.0+cu130", "13")], version, "13.0")


def test_a_build_from_source_keeps_a_pre_release_of_the_oldest_torch():
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    need = Requirement(re.search(r'^dependencies = \["(torch.*?)"', project, re.MULTILINE)[1])
    assert need.specifier.contains("2.11.0a0+eb65b36.nv26.2", prereleases=True)


def test_a_build_without_kernels_fits_any_torch_of_its_release():
    build = Build("2.11.0+cu130", obstacle="no nvcc was found", remedy="Get one")
    assert build.fits("2.11.0+cpu", None)
    assert build.fits("2.11.1+cu128", "12.8")
    with pytest.raises(
        ImportError, match=r"for torch 2\.11\.0\+cu130, but this is torch 2\.12\.0:"
    ):
        choose([build], "2.12.0", "13.0")


def test_the_package_requires_a_release_that_it_has_a_binding_for():
    needs = [
        need for need in map(Requirement, metadata.requires("tilewave")) if need.name == "torch"
    ]
    releases = [f"2.{minor}" for minor in range(50)]
    allowed = {name for name in releases if all(f"{name}.1" in need.specifier for need in needs)}
    assert allowed == {path.name.removeprefix("torch-") for path in CORE.parent.glob("torch-*")}


@pytest.fixture
def run_with_another_torch(tmp_path):
    """Runs Python with a copy of the package that was built for an older torch."""
    copy = tmp_path / "tilewave"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__", "lib"))
    (binding := copy / "lib" / "torch-2.10").mkdir(parents=True)
    (binding / "built_for.txt").write_text("2.10.0+cu128 12\n")

    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        line = [sys.executable, *arguments]
        return subprocess.run(line, env=variables, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(
    "command",
    [[Path(sysconfig.get_path("scripts"), "tilewave")], ["-u", "-m", "tilewave"]],
    ids=["program", "module"],
)
def test_the_command_says_in_one_line_that_it_cannot_load(command, run_with_another_torch):
    done = run_with_another_torch(*command, "doctor")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"tilewave: tilewave was built for torch 2\.10\.0.*-dir\.\n", done.stderr)


def test_another_program_can_catch_the_error(run_with_another_torch, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").touch()
    (tmp_path / "app" / "__init__.py").write_text(
        "try:\n    import tilewave\nexcept ImportError as error:\n    print(error)"
    )
    done = run_with_another_torch("-m", "app", "tilewave")
    assert (done.returncode, done.stdout[:35]) == (0, "tilewave was built for torch 2.10.0")


def test_a_library_that_does_not_load_says_why_and_what_to_do(monkeypatch, tmp_path):
    copy = shutil.copytree(BINDING.parent, tmp_path / BINDING.parent.name)
    (copy / BINDING.name).write_text("cut short")
    monkeypatch.setattr(_library, "_FOLDERS", [tmp_path / "sources", tmp_path])
    with pytest.raises(ImportError, match=r"did not load \(.*too short\): build and install"):
        _library._load()


@pytest.mark.parametrize(
    ("capability", "expected"),
    [(None, "no CUDA device"), ((8, 0), "A100 has compute capability 8.0"), ((9, 0), None)],
)
def test_why_no_kernels(monkeypatch, capability, expected):
    monkeypatch.setattr(_library, "build", Build("2.11.0", "13"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A100")
    reason = why_no_kernels()
    assert reason is None if expected is None else expected in reason
