"""Whether the kernels can run on this machine."""

import torch

from tilewave import _library

HOPPER = (9, 0)


def why_no_kernels() -> str | None:
    """Say why the kernels cannot run on the current CUDA device; None if they can."""
    if lack := _library.build.lack():
        return f"{lack} {_library.build.advice()}"
    return why_no_hopper()


def why_no_hopper() -> str | None:
    """Say in a sentence why the current CUDA device is not one for the kernels; None if it is."""
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device on this machine."
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) != HOPPER:
        return (
            f"The {torch.cuda.get_device_name()} has compute capability {major}.{minor}, "
            "and the kernels need 9.0 (H100, H200)."
        )
    return None
