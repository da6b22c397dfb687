"""PyTorch's async tensor parallelism, as a contender. It copies through the peers' memory."""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewave._internals.timing import async_all_gather_matmul, async_matmul_reduce_scatter
from tilewave.bench.failures import first_line
from tilewave.bench.kernels import is_close
from tilewave.distributed._call import Call
from tilewave.distributed._link import Link


def _obstacle(link: Link) -> str | None:
    """Asked first, since a rank that fails in PyTorch's set-up leaves the others waiting."""
    card: Any = torch.cuda.get_device_properties(link.device)
    places = link.group.exchange([socket.gethostname(), str(card.uuid), link.device.index])
    hosts, cards, indices = (set(column) for column in zip(*places, strict=True))
    if len(hosts) > 1 or min(len(cards), len(indices)) < max(2, link.group.size):
        return "it needs several GPUs on one machine, one for each rank and all visible"
    peers = indices - {link.device.index}
    reaches = all(torch.cuda.can_device_access_peer(link.device, peer) for peer in peers)
    return (
        None if all(link.group.exchange(reaches)) else "the GPUs cannot reach each other's memory"
    )


def _run(call: Call, group: str) -> Tensor:
    if call.collective == "all_gather":
        out: Tensor = async_all_gather_matmul(call.a, [call.b], 0, group, return_A=False)[1][0]
    else:
        out = async_matmul_reduce_scatter(call.a, call.b, "sum", 0, group)
    return out


def contender(link: Link, call: Call) -> Callable[[], Tensor] | str:
    """Its call, which has given the right result, or why there is none. The same on every rank."""
    if call.collective not in ("all_gather", "reduce_scatter"):
        return "it has only all-gather and reduce-scatter"
    if (obstacle := _obstacle(link)) is not None:
        return obstacle
    run = partial(_run, call, link.group.process_group.group_name)
    expected, problem = link.baseline(call).out, None
    try:
        if not is_close(run(), expected, link.group.size):
            problem = "its result is wrong"
    except Exception as error:  # A peer's failure must not end our benchmark.
        problem = f"it failed: {first_line(error)}"
    return next(filter(None, link.group.exchange(problem)), run)
