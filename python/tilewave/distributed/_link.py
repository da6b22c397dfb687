"""A rank's connection to its group on one GPU: the two ways to run a call, and the link alone."""

import warnings
import weakref
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from tilewave._library import ops
from tilewave.distributed import _plain
from tilewave.distributed._call import Call, Collective, Result
from tilewave.distributed._group import Group
from tilewave.distributed._model import COLLECTIVES, Plan, limits


def _close(handle: int) -> None:
    try:
        ops._check_overlap(handle)
    except RuntimeError as error:  # There may have been no later call to raise it.
        warnings.warn(f"tilewave: {error}", RuntimeWarning, stacklevel=1)
    finally:
        ops._close_overlap(handle)


class Link:
    """It makes its communicators when they are first needed, on all ranks together."""

    name = "nccl"

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group: Group = weakref.proxy(group)  # The group owns its links.
        self.device = device
        self._fused = ops._fused.default  # A build without the kernels has none, and makes no link.

    @cached_property
    def _handle(self) -> int:
        group = self.group
        identity = group.exchange(ops._new_nccl_id() if group.rank == 0 else None)[0]
        timeout_ms = max(1, round(group.timeout_seconds * 1e3))
        handle: int = ops._open_overlap(identity, group.rank, group.size, timeout_ms, self.device)
        weakref.finalize(self, _close, handle)
        return handle

    def check(self) -> None:
        """Raise if the group has failed."""
        if "_handle" in self.__dict__:
            ops._check_overlap(self._handle)

    def baseline(self, call: Call) -> Result:
        return _plain.run(self.group.process_group, call)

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

    def transfer(self, collective: Collective, rows: Tensor) -> Callable[[int], None]:
        """The collective alone, given a cap on its SMs. `rows` is a rank's whole buffer."""
        share = rows[: len(rows) // self.group.size]
        source = share.clone() if collective == "all_gather" else rows
        target = rows
        if collective in ("reduce_scatter", "all_to_all"):
            target = torch.empty_like(share if collective == "reduce_scatter" else rows)
        return partial(self._communicate, collective, source, target)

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

    def _communicate(
        self, collective: Collective, source: Tensor, target: Tensor, comm_sms: int
    ) -> None:
        ops._communicate(source, target, self._handle, COLLECTIVES[collective], comm_sms)

    def _run(self, call: Call, plan: Plan, sink: Tensor | None = None) -> Result:
        out, gathered = self._fused(
            call.a,
            call.b,
            call.bias,
            self.group.size,
            self._handle,
            COLLECTIVES[call.collective],
            call.outer,
            call.send_rows or (),
            call.receive_rows or (),
            plan.comm_sms,
            plan.band_ends,
            sink,
        )
        return Result(out, gathered if call.keep_gathered else None)
