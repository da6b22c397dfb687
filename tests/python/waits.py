"""Finds the places where the host waits for a GPU."""

from contextlib import contextmanager

import torch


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
