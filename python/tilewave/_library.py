"""Loads the compiled library, which registers the operators in `ops`."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch

from tilewave._build import Build, choose

# The core, and a folder for each release of torch that has a binding. After `pip install -e`, the
# package has two folders, and these are not in the sources' one.
_FOLDERS = [Path(folder, "lib") for folder in sys.modules["tilewave"].__path__]


def _load() -> Build:
    bindings = {Build.read(folder): folder for lib in _FOLDERS for folder in lib.glob("torch-*")}
    if not bindings:
        raise ImportError(
            f"tilewave in {Path(__file__).parent} is not built: install it with pip or make."
        )
    built = choose(bindings, torch.__version__, torch.version.cuda)
    library = bindings[built] / "libtilewave_torch.so"
    try:
        torch.ops.load_library(str(library))  # type: ignore[no-untyped-call]
    except OSError as error:  # torch leaves the loader's own words in the cause.
        raise ImportError(
            f"tilewave's library did not load ({error.__cause__ or error}): build and install "
            "tilewave again, on this machine and with this torch."
        ) from error
    return built


build = _load()
has_kernels = build.obstacle is None
ops = torch.ops.tilewave
_python_kernels = torch.library.Library("tilewave", "IMPL", "CPU")  # type: ignore[no-untyped-call]


def implement(name: str, function: Callable[..., object]) -> None:
    """Make `function` the operator through which the library calls Python."""
    _python_kernels.impl(name, function)  # type: ignore[no-untyped-call]
