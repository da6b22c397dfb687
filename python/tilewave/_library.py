"""Loads the compiled library, which registers the operators in `ops`."""

from collections.abc import Callable
from pathlib import Path

import torch

from tilewave._build import Build

_FOLDER = Path(__file__).parent


def _load() -> Build:
    library = _FOLDER / "libtilewave_torch.so"
    if not library.exists():
        raise ImportError(f"tilewave in {_FOLDER} is not built: install it with pip or make.")
    built = Build.read(_FOLDER)
    built.check_torch(torch.__version__, torch.version.cuda)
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
