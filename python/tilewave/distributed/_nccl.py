"""What NCCL makes of a cap on its SMs, and the device memory that it keeps, by NCCL 2.28's source.

A communicator with a cap has that many channels. Each channel has buffers of its own for each peer
that it talks to, which NCCL allocates at their first use and keeps as long as the communicator.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tilewave.distributed._call import Collective

# NCCL rounds its channels for sends up to a power of two.
CAPS = (2, 4, 8, 16)
# A collective that runs on the communicator of a cap.
Use = tuple[int, Collective]

# Each of these replaces a cap, or is applied after it.
_OVER_A_CAP = ("NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_P2P_NCHANNELS", "NCCL_MAX_CTAS")
_PAGE_BYTES = 2 << 20
_BUFFER_BYTES = {
    "NCCL_BUFFSIZE": 4 << 20,
    "NCCL_LL_BUFFSIZE": 1 << 19,
    "NCCL_LL128_BUFFSIZE": 4915200,
}
# For reductions in the NVLink switch, in each channel and for each rank: 2 x 8 steps of 128 KiB.
_SWITCH_BYTES = 2 << 20
# An allowance for a communicator's tables and queues, which take several pages.
_COMMUNICATOR_BYTES = 32 << 20
_MOST_CHANNELS = 64
# What NCCL chooses by itself in one node is at most this.
_USUAL_CHANNELS = 32


def variables() -> dict[str, str]:
    """NCCL's settings. The environment comes first, then the user's file, then the machine's."""
    found: dict[str, str] = {}
    for file in ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf"):
        with suppress(OSError, RuntimeError, ValueError):
            lines = Path(file).expanduser().read_text().splitlines()
            found |= dict(line.split("=", 1) for line in reversed(lines) if "=" in line)
    return {k: v for k, v in (found | dict(os.environ)).items() if k.startswith("NCCL_")}


def _number(settings: dict[str, str], name: str, default: int) -> int:
    text = settings.get(name, "").strip()
    for base in (0, 10):
        with suppress(ValueError):
            return int(text, base)
    return default


def voiding_variables() -> dict[str, int]:
    """The settings under which NCCL takes more SMs than some cap allows."""
    settings = variables()
    return {name: n for name in _OVER_A_CAP if (n := _number(settings, name, 0)) > CAPS[0]}


class Settings(NamedTuple):
    """What follows from the variables. In each field, more means fewer plans or more memory."""

    least_cap: int
    connection_bytes: int  # For one channel's sending to a peer and receiving from one.
    switch_bytes: int
    connects_at_once: bool  # To the peers of all reductions, and not at their first use.

    @classmethod
    def of_this_rank(cls) -> "Settings":
        settings = variables()
        buffers = sum(_number(settings, name, size) for name, size in _BUFFER_BYTES.items())
        return cls(
            max(voiding_variables().values(), default=CAPS[0]),
            # The sender has a page. The receiver has the buffers, after a header of 4 KiB.
            (1 + -(-(4096 + buffers) // _PAGE_BYTES)) * _PAGE_BYTES,
            _SWITCH_BYTES if _number(settings, "NCCL_NVLS_ENABLE", 1) else 0,
            not all(_number(settings, f"NCCL_{n}", 1) for n in ("RUNTIME_CONNECT", "CUMEM_ENABLE")),
        )

    @classmethod
    def worst_of(cls, by_rank: Sequence[Sequence[int]]) -> "Settings":
        return cls._make(map(max, zip(*by_rank, strict=True)))

    @property
    def caps(self) -> list[int]:
        """Those that hold."""
        return [cap for cap in CAPS if cap >= self.least_cap]

    def projected_bytes(self, ranks: int, uses: Iterable[Use]) -> int:
        """At most what each GPU of one NVLink node keeps for these uses. A cap of 0 is none."""
        by_cap: dict[int, set[Collective]] = {}
        for cap, collective in uses:
            by_cap.setdefault(cap, set()).add(collective)
        return sum(
            _COMMUNICATOR_BYTES + (cap or _MOST_CHANNELS) * self._channel_bytes(ranks, collectives)
            for cap, collectives in by_cap.items()
        )

    def process_group_bytes(self, ranks: int, collective: Collective) -> int:
        """What it may yet connect after one call: other sizes take the ring, tree or switch."""
        if collective == "all_to_all":  # Its sends are the same at any size.
            return 0
        return max(_USUAL_CHANNELS, self.least_cap) * self._channel_bytes(ranks, {collective})

    def _channel_bytes(self, ranks: int, collectives: set[Collective]) -> int:
        if (peers := ranks - 1) == 0:
            return 0
        # Every call uses the ring. An all-reduce may use the tree too, which in a node is a chain.
        connections = min(peers, 3 if self.connects_at_once or "all_reduce" in collectives else 1)
        if "all_to_all" in collectives:
            connections += peers
        has_switch = self.connects_at_once or collectives != {"all_to_all"}
        return connections * self.connection_bytes + has_switch * ranks * self.switch_bytes
