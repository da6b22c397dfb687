"""Chooses the path that serves a call, from facts that are the same on every rank."""

import torch
import torch.distributed as dist

from tilewave._device import HOPPER
from tilewave._library import has_kernels, ops
from tilewave.distributed import _plain
from tilewave.distributed._call import Call, Result
from tilewave.distributed._group import Group
from tilewave.distributed._link import Link
from tilewave.distributed._model import limits
from tilewave.distributed._planner import Planner

_DTYPES = (torch.bfloat16, torch.float16)
_count = ops._count.default


def planner_for(group: Group, device: torch.device) -> Planner | None:
    """None unless every rank has the kernels, NCCL and a Hopper GPU. A first call is collective."""
    if device not in group.overlaps:
        is_able = (
            has_kernels
            and "nccl" in dist.get_backend_config(group.process_group)
            and group.size <= limits().runs
            and torch.cuda.get_device_capability(device) == HOPPER
            and ops._nccl_version() > 0
        )
        all_are = all(group.exchange(is_able))
        group.overlaps[device] = Planner(Link(group, device)) if all_are else None
    planner: Planner | None = group.overlaps[device]
    return planner


def _may_overlap(group: Group, call: Call) -> bool:
    if call.b.numel() == 0 or (call.send_rows is None and len(call.a) == 0):
        return False
    if torch.cuda.is_current_stream_capturing():
        return False
    # The planner's timings differ between runs, and with its plan the order of a sum.
    return call.bands is not None or (
        group.size > 1 and not torch.are_deterministic_algorithms_enabled()
    )


def run_planned(planner: Planner, call: Call) -> Result:
    plan = planner.decide(call).plan
    if plan is None:
        planner.link.check()
        result = planner.link.baseline(call)
    else:
        result = planner.link.signalled(call, plan)
    _count("overlap.baseline" if plan is None else "overlap.signalled")
    return result


def run(group: Group, call: Call) -> Result:
    a = call.a
    planner = planner_for(group, a.device) if a.is_cuda and a.dtype in _DTYPES else None
    if planner is not None and _may_overlap(group, call):
        return run_planned(planner, call)
    if planner is not None:
        planner.link.check()
    result = _plain.run(group.process_group, call)
    _count("overlap.plain" if planner is None else "overlap.baseline")
    return result
