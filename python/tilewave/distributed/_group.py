"""What tilewave keeps for each process group, and how the ranks talk without a GPU."""

import json
import weakref
from collections.abc import Hashable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store  # type: ignore[attr-defined]

from tilewave._internals.distributed import resolve_process_group, timeout_seconds


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def _gave_up(rank: int) -> str:
    """The key that tells a rank which stopped waiting from one that never came."""
    return f"tilewave/gave_up/{rank}"


class Group:
    """Lives as long as its process group, which nothing stored here may refer to."""

    def __init__(self, name: str, process_group: ProcessGroup) -> None:
        def forget(reference: object) -> None:
            if (group := _groups.get(name)) is not None and group._reference is reference:
                del _groups[name]

        self._name = name
        self._reference = weakref.ref(process_group, forget)
        self._exchanges = 0
        self._has_given_up = False
        self.rank = process_group.rank()
        self.size = process_group.size()
        self.is_fake = dist.get_backend(process_group) == "fake"
        # The calls that the ranks have compared. A gather comes with the length of a rank's part.
        self.agreed: dict[Hashable, int | None] = {}
        self.has_scattered_unevenly = False
        self.overlaps: dict[Any, Any] = {}

    @property
    def process_group(self) -> ProcessGroup:
        if (process_group := self._reference()) is None:
            raise RuntimeError(f"tilewave: process group {self._name!r} has been destroyed")
        return process_group

    @property
    def timeout_seconds(self) -> float:
        return timeout_seconds(self.process_group)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, as JSON gives it back. All ranks must call this in one order."""
        text = json.dumps(value)
        if self.size == 1 or self.is_fake:
            return [json.loads(text) for _ in range(self.size)]

        store = self.process_group.get_group_store()
        values = {r: f"tilewave/{self._exchanges}/value/{r}" for r in range(self.size)}
        acks = {r: f"tilewave/{self._exchanges}/ack/{r}" for r in range(1, self.size)}
        store.set(values[self.rank], text)
        if self._has_given_up:
            store.delete_key(_gave_up(self.rank))
            self._has_given_up = False
        try:
            self._wait(store, values)
        except BaseException:
            # Withdrawn, so that a late rank does not go on alone, and all can try again.
            with suppress(RuntimeError):
                self._has_given_up = True
                store.set(_gave_up(self.rank), "")
                store.delete_key(values[self.rank])
            raise
        texts = store.multi_get(list(values.values()))
        self._exchanges += 1

        # Rank 0 leaves last, since it may host the store and be about to exit with an error. It
        # leaves no key behind: a later group of the same name may use the same store.
        if self.rank == 0:
            self._wait(store, acks)
            for key in (*values.values(), *acks.values()):
                store.delete_key(key)
        else:
            store.set(acks[self.rank], "")
        return [json.loads(text) for text in texts]

    def _wait(self, store: Store, keys: dict[int, str]) -> None:
        seconds = self.timeout_seconds
        try:
            store.wait(list(keys.values()), timedelta(seconds=seconds))
        except RuntimeError as error:
            who = f"tilewave: rank {self.rank} of process group {self._name!r}"
            try:
                missing = [rank for rank, key in keys.items() if not store.check([key])]
                absent = [rank for rank in missing if not store.check([_gave_up(rank)])]
            except RuntimeError:
                raise RuntimeError(
                    f"{who} lost the group's store. Its host, usually rank 0, has probably died."
                ) from error
            if missing and not absent:
                raise RuntimeError(
                    f"{who} came too late: {name_ranks(missing)} had given up after {seconds:g} s."
                ) from error
            if absent:
                raise RuntimeError(
                    f"{who} waited {seconds:g} s for {name_ranks(absent)}. A missing rank has "
                    "died, is stuck, or is not making the same call: all ranks must call the same "
                    "operations in the same order, with the same sizes, dtypes and options."
                ) from error


_groups: dict[str, Group] = {}


def group_named(name: str) -> Group:
    # Resolved at every call, because names are used again after destroy_process_group.
    process_group = resolve_process_group(name)
    group = _groups.get(name)
    if group is None or group._reference() is not process_group:
        group = _groups[name] = Group(name, process_group)
    return group
