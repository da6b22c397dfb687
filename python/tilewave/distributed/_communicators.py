"""The communicators that tilewave holds on one GPU: which exist, which stay, and their memory."""

import warnings
import weakref
from collections.abc import Set

import torch

from tilewave._library import ops
from tilewave.distributed import _endings
from tilewave.distributed._group import Group
from tilewave.distributed._nccl import Settings, Use

# What the plans that the planner adopts may keep of a GPU's memory, for each process group.
MOST_BYTES = 1 << 30
# The library starts with a communicator that has no cap, and splits the others from it. It is not
# connected, so it holds little memory.
_FIRST: Use = (0, "all_gather")


def _close(handle: int, device: torch.device, was_aborted: list[bool]) -> None:
    try:
        if not was_aborted:
            ops._check_overlap(handle)
    except RuntimeError as error:  # There may have been no later call to raise it.
        warnings.warn(f"tilewave: {error}", RuntimeWarning, stacklevel=1)
    finally:
        with torch.cuda.device(device):
            ops._close_overlap(handle)


class Communicators:
    """All ranks make it together, and call its methods together, but for the last three."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group: Group = weakref.proxy(group)  # The group owns it.
        self._device = device
        self.settings = Settings.worst_of(group.exchange(Settings.of_this_rank()))
        self.adopted: set[Use] = set()
        self._connected: set[Use] = set()
        self._handle: int | None = None
        self._was_aborted: list[bool] = []

    def handle_for(self, uses: Set[Use]) -> int:
        """The library's number for the group. NCCL connects when a call first needs it."""
        if self._handle is None:
            group, device = self._group, self._device
            identity = group.exchange(ops._new_nccl_id() if group.rank == 0 else None)[0]
            timeout_ms = max(1, round(group.timeout_seconds * 1e3))
            handle = ops._open_overlap(identity, group.rank, group.size, timeout_ms, device)
            self._handle, self._connected = handle, {_FIRST}
            self._finalizer = weakref.finalize(self, _close, handle, device, self._was_aborted)
            _endings.end_with(group.process_group, self)
        self._connected |= uses
        assert self._handle is not None
        return self._handle

    def projected_bytes(self, uses: Set[Use]) -> int:
        return self.settings.projected_bytes(self._group.size, uses)

    def bytes_to_connect(self, uses: Set[Use]) -> int:
        connected = self._connected - {_FIRST}
        return self.projected_bytes(connected | uses) - self.projected_bytes(connected)

    def could_adopt(self, uses: Set[Use]) -> bool:
        """Pinned plans may have passed the limit already. What they use costs no more."""
        return uses <= self.adopted or self.projected_bytes(self.adopted | uses) <= MOST_BYTES

    def keep_only_adopted(self) -> set[Use]:
        """Returns the adopted uses that have lost their connections by it."""
        lost: set[Use] = set()
        if self.adopted and self._connected == self.adopted:
            return lost
        caps = {cap for cap, _ in self.adopted}
        staying = self.adopted | {use for use in self._connected if use[0] in caps}
        # NCCL frees a communicator's buffers only all together.
        if not caps or self.projected_bytes(staying) > self.projected_bytes(self.adopted):
            self.check()
            self.close()
            lost = set(self.adopted)
        if caps:
            ops._keep_communicators(self.handle_for(self.adopted), sorted(caps))
        self._connected = self.adopted - lost
        return lost

    def check(self) -> None:
        """Raise if the group has failed."""
        if self._handle is not None:
            ops._check_overlap(self._handle)

    def abort(self) -> None:
        """End the calls under way, as a timeout would. Any thread may call it."""
        if (handle := self._handle) is not None:
            self._was_aborted.append(True)
            ops._abort_overlap(handle)

    def close(self) -> None:
        """Free them all, once this rank's calls have ended."""
        if self._handle is not None:
            self._handle, self._connected = None, set()
            self._finalizer()
