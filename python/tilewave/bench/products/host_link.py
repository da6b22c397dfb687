"""A real, slow link for one GPU: NCCL's own kernels send the product to pinned host memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewave.distributed import _chunked
from tilewave.distributed._call import Call, Collective, Result
from tilewave.distributed._group import Group
from tilewave.distributed._link import Link
from tilewave.distributed._model import Plan


class HostLink(Link):
    """For a group of one rank, whose all-to-all is a send to itself. Results share one buffer."""

    name = "host"
    collective: Collective = "all_to_all"

    def __init__(self, group: Group, device: torch.device) -> None:
        super().__init__(group, device)
        self._pinned = torch.empty(0, dtype=torch.int16)
        # In place of the process group, which cannot send to the host: a communicator with no cap.
        self._uncapped = Link(group, device)

    def sink(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """Where a result of these sizes goes."""
        if len(self._pinned) < rows * columns:
            torch.cuda.synchronize(self.device)  # The allocator does not know who writes to it.
            self._pinned = torch.empty(rows * columns, dtype=torch.int16, pin_memory=True)
        return self._pinned[: rows * columns].view(dtype).view(rows, columns)

    def baseline(self, call: Call) -> Result:
        product = torch.mm(call.a, call.b)
        self.transfer(call.collective, product)(0)
        return Result(self.sink(len(product), product.shape[1], product.dtype), None)

    def chunked(self, call: Call, plan: Plan) -> Result:
        product = call.a.new_empty((len(call.a), call.b.shape[1]))
        sink, stream = (
            self.sink(len(product), product.shape[1], product.dtype),
            torch.cuda.current_stream(self.device),
        )
        for rows in _chunked.cut(len(product), plan.band_ends):
            torch.mm(call.a[rows], call.b, out=product[rows])
            self._side_stream.wait_stream(stream)
            with torch.cuda.stream(self._side_stream):
                self._uncapped.communicate(call.collective, product[rows], sink[rows], 0)
        stream.wait_stream(self._side_stream)
        return Result(sink, None)

    def signalled(self, call: Call, plan: Plan) -> Result:
        sink = self.sink(len(call.a), call.b.shape[1], call.a.dtype)
        self._run(call, plan, sink)
        return Result(sink, None)

    def transfer(self, collective: Collective, rows: Tensor) -> Callable[[int], None]:
        sink = self.sink(len(rows), rows.shape[1], rows.dtype)
        return lambda cap: (self if cap else self._uncapped).communicate(
            collective, rows, sink, cap
        )
