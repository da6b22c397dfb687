"""A rank's connection to its group on one GPU: the three ways to run a call, and the link alone."""

import weakref
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from tilewave._library import ops
from tilewave.distributed import _chunked, _plain
from tilewave.distributed._call import Call, Collective, Result
from tilewave.distributed._communicators import Communicators
from tilewave.distributed._group import Group
from tilewave.distributed._model import COLLECTIVES, Plan, limits
from tilewave.distributed._nccl import Use


def uses_of(collective: Collective, plan: Plan) -> set[Use]:
    if plan.is_chunked:
        return set()
    last_sms = plan.comm_sms if collective == "all_gather" else plan.last_sms
    return {(plan.comm_sms, collective), (last_sms, collective)}


class Link:
    """All ranks make it together. It makes its communicators when they are first needed."""

    name = "nccl"

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group: Group = weakref.proxy(group)  # The group owns its links.
        self.device = device
        self.communicators = Communicators(group, device)
        self._fused = ops._fused.default  # A build without the kernels has none, and makes no link.

    def check(self) -> None:
        """Raise if the group has failed."""
        self.communicators.check()

    def run(self, call: Call, plan: Plan | None) -> Result:
        if plan is not None and not plan.is_chunked:
            return self.signalled(call, plan)
        self.check()
        return self.baseline(call) if plan is None else self.chunked(call, plan)

    def baseline(self, call: Call) -> Result:
        return _plain.run(self.group.process_group, call)

    def chunked(self, call: Call, plan: Plan) -> Result:
        return _chunked.run(self.group.process_group, call, plan)

    def most_bands(self, call: Call) -> int:
        """With which the kernel can still address the ranks' shares where they lie."""
        return limits().runs // self.group.size - call.outer + 1

    def signalled(self, call: Call, plan: Plan) -> Result:
        if call.outer == 1 or len(plan.band_ends) <= self.most_bands(call):
            return self._run(call, plan)
        ranks, outer = self.group.size, call.outer
        if call.collective == "reduce_scatter":
            by_rank = _plain.swap_blocks(call.a, outer, ranks)
            return self._run(call._replace(a=by_rank, outer=1), plan)
        out, gathered = self._run(call._replace(outer=1), plan)
        if gathered is not None:
            gathered = _plain.swap_blocks(gathered, ranks, outer)
        return Result(_plain.swap_blocks(out, ranks, outer), gathered)

    def transfer(self, collective: Collective, rows: Tensor) -> Callable[[int], object]:
        """The collective alone, given a cap on its SMs. `rows` is a rank's whole buffer.

        With a cap of 0 it is the process group's own, which is what the baseline runs.
        """
        share = rows[: len(rows) // self.group.size]
        source = share.clone() if collective == "all_gather" else rows
        target = rows
        if collective in ("reduce_scatter", "all_to_all"):
            target = torch.empty_like(share if collective == "reduce_scatter" else rows)
        call = Call(collective, source, source, None, 1, None, None, None, False)

        def send(cap: int) -> None:
            if cap == 0:
                _plain.communicate(self.group.process_group, call, source)
            else:
                self.communicate(collective, source, target, cap)

        return send

    def side_by_side(self, first: Callable[[], object], second: Callable[[], object]) -> None:
        """Enqueue both, the second on another stream, and join them."""
        stream = torch.cuda.current_stream(self.device)
        self._side_stream.wait_stream(stream)
        first()
        with torch.cuda.stream(self._side_stream):
            second()
        stream.wait_stream(self._side_stream)

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def communicate(self, collective: Collective, source: Tensor, target: Tensor, cap: int) -> None:
        handle = self.communicators.handle_for({(cap, collective)})
        ops._communicate(source, target, handle, COLLECTIVES[collective], cap)

    def _run(self, call: Call, plan: Plan, sink: Tensor | None = None) -> Result:
        out, staged = self._fused(
            call.a,
            call.b,
            call.bias,
            self.group.size,
            self.communicators.handle_for(uses_of(call.collective, plan)),
            COLLECTIVES[call.collective],
            call.outer,
            call.send_rows or (),
            call.receive_rows or (),
            plan.comm_sms,
            plan.band_ends,
            plan.last_sms,
            sink,
        )
        if not call.keep_gathered:
            return Result(out, None)
        return Result(
            out, _chunked.in_row_order(staged, plan.band_ends, self.group.size, call.outer)
        )
