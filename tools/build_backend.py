"""scikit-build-core's backend, and what a build and its wheel require of torch and CUDA.

A build asks for torch and for nvcc only where there is none. Its wheel requires the minor release
of torch that it found.
"""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import locate_torch
from build_needs import find_torch, missing_toolkit
from scikit_build_core import build as _backend

_UNKNOWN_ENVIRONMENT = """\
tilewave must be built for the torch that will load it, but this tool builds in an environment of
its own, and no other is active. Activate the environment that you install into, or name its
Python, and run the command again:

    export TILEWAVE_PYTHON=.venv/bin/python    # For --system: "$(command -v python3)"
"""


def _hides_torch() -> bool:
    """Whether the build has a virtual environment of its own, as under uv, with no torch in it."""
    is_own = sys.prefix != sys.base_prefix and Path(_backend.__file__).is_relative_to(sys.prefix)
    return is_own and not os.environ.get("TILEWAVE_PYTHON") and find_torch(sys.executable) is None


def _active_python() -> str | None:
    """Such a tool points VIRTUAL_ENV at its own environment, but only adds to PATH."""
    others = [path for path in os.get_exec_path() if not Path(path).is_relative_to(sys.prefix)]
    if (python := shutil.which("python", path=os.pathsep.join(others))) is None:
        return None
    prefix = Path(python).parent.parent
    is_conda = os.environ.get("CONDA_PREFIX") == str(prefix)
    is_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"  # uv does not install into that.
    return python if (prefix / "pyvenv.cfg").exists() or (is_conda and not is_base) else None


def _missing() -> list[str]:
    if _hides_torch():
        sys.exit(_UNKNOWN_ENVIRONMENT)
    if (torch := find_torch(sys.executable)) is None:
        return [locate_torch.DEFAULT, *missing_toolkit(sys.executable, locate_torch.DEFAULT_CUDA)]
    return missing_toolkit(sys.executable, torch.cuda)


# Each hook runs in a process of its own, and CMake inherits the variable.
if _hides_torch() and (_python := _active_python()):
    os.environ["TILEWAVE_PYTHON"] = _python


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _backend.get_requires_for_build_wheel(config_settings) + _missing()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _backend.get_requires_for_build_editable(config_settings) + _missing()


def __getattr__(hook: str) -> Any:
    """The other hooks are scikit-build-core's own."""
    return getattr(_backend, hook)


class TorchRelease:
    """The provider of dynamic metadata that pyproject.toml names."""

    _is_for_sdist = False

    def build_state(self, state: str) -> None:
        self._is_for_sdist = state == "sdist"

    def dynamic_metadata(self, _settings: object, _project: object) -> dict[str, list[str]]:
        # Where torch is missing, CMake goes on to say so.
        if self._is_for_sdist or (torch := find_torch(sys.executable)) is None:
            return {"dependencies": []}
        major, minor = torch.version.split(".")[:2]
        return {"dependencies": [f"torch=={major}.{minor}.*"]}

    def dynamic_wheel(self, _settings: object) -> Mapping[str, bool]:
        return {"dependencies": True}
