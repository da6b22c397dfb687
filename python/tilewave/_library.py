"""Loads the compiled library, which registers the operators in `ops`."""

from collections.abc import Callable
from pathlib import Path

import torch

from tilewave._build import Build, choose

# The core, and a folder for each release of torch that has a binding.
_FOLDER = Path(__file__).with_name("lib")


def _load() -> Build:
    bindings = {Build.read(folder): folder for folder in _FOLDER.glob("torch-*")}
    if not bindings:
        raise ImportError(
            f"tilewave in {_FOLDER.parent} is not built: install it with pip or make."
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
