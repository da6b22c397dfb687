"""The most memory that a function holds at once."""

import gc

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(run, device="cuda"):
    # Autograd's thread may still hold the last backward's gradients, until it starts another.
    torch.ones((), device=device, requires_grad=True).neg().backward()
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    changes = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max())
