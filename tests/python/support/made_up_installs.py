"""Folders that a build takes for a CUDA toolkit, or for an environment with a torch."""

import venv


def add_nvcc(toolkit, release):
    nvcc = toolkit / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda tools, release {release}, V1'\n")
    nvcc.chmod(0o755)


def make_environment(folder, torch=None, cuda=None):
    """Returns its folder of packages."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    if torch:
        (packages / "torch").mkdir()
        (packages / "torch" / "__init__.py").touch()
        (packages / "torch" / "version.py").write_text(f"__version__, cuda = {torch!r}, {cuda!r}")
    return packages
