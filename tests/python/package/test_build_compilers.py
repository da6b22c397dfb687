"""CMake's set-up of the compilers, on a machine whose only toolkit is PyPI's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("cmake", "g++", "nvcc"))), reason="needs cmake, g++ and nvcc on PATH"
)


@pytest.fixture
def configure(tmp_path):
    """Configures the core, with a CXX that runs g++ with these flags."""

    def run(flags, *options, **variables):
        compiler = tmp_path / "named-g++"
        compiler.write_text(f'#!/bin/sh\nexec g++ {flags} "$@"\n')
        compiler.chmod(0o755)
        variables = {"PATH": os.environ["PATH"], "CXX": compiler} | variables
        line = ["cmake", "-S", ROOT, "-B", tmp_path / "build", *options]
        return subprocess.run(line, env=variables, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def pypi_nvcc(tmp_path):
    """This machine's toolkit, laid out as PyPI's: it has no lib64 and no libcudart.so."""
    toolkit = Path(shutil.which("nvcc")).resolve().parent.parent
    if not (runtime := list(toolkit.glob("lib64/libcudart.so.??"))):
        pytest.skip("needs a toolkit that is laid out as NVIDIA's installer does it")
    copy = tmp_path / "nvidia" / f"cu{runtime[0].suffix[1:]}"
    shutil.copytree(toolkit / "bin", copy / "bin", copy_function=os.symlink)
    (copy / "bin" / "nvcc").unlink()  # It finds its toolkit from its real path.
    shutil.copy(toolkit / "bin" / "nvcc", copy / "bin")
    (copy / "lib").mkdir()
    for name in (runtime[0].name, "libcudart_static.a", "libcudadevrt.a"):
        (copy / "lib" / name).symlink_to(toolkit / "lib64" / name)
    for name in ("include", "nvvm"):
        (copy / name).symlink_to(toolkit / name)
    return copy / "bin" / "nvcc"


@pytest.mark.parametrize("by_option", [True, False])
def test_pypis_nvcc_links_with_its_own_libraries_and_compiles_with_cxx(
    by_option, configure, pypi_nvcc, tmp_path
):
    options = [f"-DCMAKE_CUDA_COMPILER={pypi_nvcc}"] if by_option else []
    # The linker then leaves out /usr/local/lib, where some machines have CUDA's libraries too.
    done = configure("-Wl,-nostdlib", *options, CUDACXX="" if by_option else pypi_nvcc)
    assert done.returncode == 0, done.stderr
    commands = (tmp_path / "build" / "compile_commands.json").read_text()
    assert re.search(r"-ccbin=[^=]*/named-g\+\+", commands)


@pytest.mark.parametrize(
    "setting",
    [{"CUDAHOSTCXX": "g++"}, {"NVCC_CCBIN": "g++"}, {"NVCC_PREPEND_FLAGS": "-ccbin g++"}],
    ids=str,
)
def test_nvcc_keeps_its_own_compiler_where_cxx_is_too_new_for_it(setting, configure):
    done = configure("-U__GNUC__ -D__GNUC__=99", **setting)
    assert done.returncode == 0, done.stderr


def test_an_old_gcc_is_refused_with_what_to_do(configure):
    done = configure("-U__GNUC__ -D__GNUC__=10")
    assert done.returncode == 1
    assert "needs GCC 11 or later. Install one, set CXX" in " ".join(done.stderr.split())
