"""Finds the places where the host waits for a GPU."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.overloadpacket.__name__)
        self.shapes.add(tuple(getattr(result, "shape", ())))
        return result

    def reads(self):
        """How many of the operators would have waited for a GPU."""
        return sum(name in ("_local_scalar_dense", "is_nonzero", "nonzero") for name in self.names)


@contextmanager
def no_waits(device):
    """On a GPU, any wait inside the block raises."""
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def while_the_gpu_sleeps():
    """Fails if the block waited for the GPU, by whatever means."""
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)  # Clock cycles: about a quarter of a second.
    slept = torch.cuda.Event()
    slept.record()
    yield
    assert not slept.query()
