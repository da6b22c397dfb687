"""Chooses the path that serves a call, from facts that are the same on every rank."""

import os

import torch
import torch.distributed as dist

from tilewave._device import HOPPER
from tilewave._library import has_kernels, ops
from tilewave.distributed import _chunked, _plain
from tilewave.distributed._call import Call, Result
from tilewave.distributed._group import Group
from tilewave.distributed._link import Link
from tilewave.distributed._model import Plan, limits
from tilewave.distributed._planner import Planner

# Set to 0, it has a Hopper GPU plan as other GPUs do.
_GEMM_VARIABLE = "TILEWAVE_OVERLAP_GEMM"
_count = ops._count.default


def planner_for(group: Group, device: torch.device) -> Planner | None:
    """None unless every rank has the kernels' build and NCCL. A first call is collective."""
    if device not in group.overlaps:
        can_plan = (
            has_kernels
            and "nccl" in dist.get_backend_config(group.process_group)
            and group.size <= limits().runs
        )
        can_signal = (
            can_plan
            and torch.cuda.get_device_capability(device) == HOPPER
            and ops._nccl_version() > 0
            and os.environ.get(_GEMM_VARIABLE) != "0"
        )
        all_plan, all_signal = map(all, zip(*group.exchange([can_plan, can_signal]), strict=True))
        group.overlaps[device] = Planner(Link(group, device), all_signal) if all_plan else None
    planner: Planner | None = group.overlaps[device]
    return planner


def _may_overlap(group: Group, call: Call) -> bool:
    if call.b.numel() == 0 or (call.send_rows is None and len(call.a) == 0):
        return False
    if call.a.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    # The planner's timings differ between runs, and with its plan the order of a sum.
    return call.bands is not None or (
        group.size > 1 and not torch.are_deterministic_algorithms_enabled()
    )


def _run_plan(link: Link, call: Call, plan: Plan | None) -> Result:
    result = link.run(call, plan)
    path = "baseline" if plan is None else "chunked" if plan.is_chunked else "signalled"
    _count(f"overlap.{path}")
    return result


def run_planned(planner: Planner, call: Call) -> Result:
    return _run_plan(planner.link, call, planner.decide(call).plan)


def _run_without_planner(group: Group, call: Call) -> Result:
    if call.bands is None or not _may_overlap(group, call):
        result, path = _plain.run(group.process_group, call), "overlap.plain"
    else:
        plan = _chunked.even_plan(call, group.size, call.bands)
        result, path = _chunked.run(group.process_group, call, plan), "overlap.chunked"
    _count(path)
    return result


def run(group: Group, call: Call) -> Result:
    if not call.a.is_cuda:
        return _run_without_planner(group, call)
    # A script need not have set its device. Any use of the current one would then open a context
    # on GPU 0 from every rank.
    with torch.cuda.device(device := call.a.device):
        if (planner := planner_for(group, device)) is None:
            return _run_without_planner(group, call)
        if _may_overlap(group, call):
            return run_planned(planner, call)
        return _run_plan(planner.link, call, None)
