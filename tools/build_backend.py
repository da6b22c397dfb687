"""scikit-build-core's backend, and what a build and its wheel require of torch.

A build asks for torch only where there is none. Its wheel requires the minor release that it found.
"""

import runpy
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scikit_build_core import build as _backend

_LOCATOR = Path(__file__).with_name("locate_torch.py")
_CONSTANTS = runpy.run_path(str(_LOCATOR))


def _torch_version() -> str | None:
    found = subprocess.run([sys.executable, _LOCATOR], capture_output=True, text=True, check=False)
    if found.returncode == _CONSTANTS["MISSING"]:
        return None
    if found.returncode != 0:
        sys.exit(found.stderr.strip())
    return found.stdout.split(";")[-2]


def _torch_if_missing() -> list[str]:
    return [] if _torch_version() else [_CONSTANTS["DEFAULT"]]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _backend.get_requires_for_build_wheel(config_settings) + _torch_if_missing()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _backend.get_requires_for_build_editable(config_settings) + _torch_if_missing()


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
        if self._is_for_sdist or (version := _torch_version()) is None:
            return {"dependencies": []}
        major, minor = version.split(".")[:2]
        return {"dependencies": [f"torch=={major}.{minor}.*"]}

    def dynamic_wheel(self, _settings: object) -> Mapping[str, bool]:
        return {"dependencies": True}
