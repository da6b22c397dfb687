"""Counts the replays of CUDA graphs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tilewave._internals import meter as internals
from tilewave._locks import state_lock
from tilewave._meter.foreign import name_call
from tilewave._meter.native import Recorder, Tally
from tilewave._meter.wrapping import wrap_method
from tilewave._untraced import never_compiled

UNKNOWN_REPLAY = "a replay of a CUDA graph"
# For the packed lengths and the counts of masks of one graph. Any past these are upper bounds.
_LOG_VALUES = 1 << 18


class Graphs:
    """A replay calls no operator, so each one adds the tally of the graph's capture."""

    def __init__(self) -> None:
        self.captures = 0
        self._recorders: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        # A graph writes to its log at each replay, with or without a meter.
        self._logs: WeakKeyDictionary[object, torch.Tensor] = WeakKeyDictionary()
        self._tallies: WeakKeyDictionary[object, Tally] = WeakKeyDictionary()

    def are_being_captured(self) -> bool:
        return bool(self._recorders)

    def watch(self, undo: ExitStack) -> None:
        wrap_method(undo, torch.cuda.CUDAGraph, "capture_begin", self._begin)
        wrap_method(undo, torch.cuda.CUDAGraph, "capture_end", self._end)
        # On the C++ class, which a method that was bound earlier calls too: `step = graph.replay`.
        innermost = [owner for owner in torch.cuda.CUDAGraph.__mro__ if "replay" in vars(owner)][-1]
        wrap_method(undo, innermost, "replay", self._replay)
        undo.callback(self._recorders.clear)

    @never_compiled
    def _begin(
        self, original: Callable[..., None], graph: object, *args: Any, **kwargs: Any
    ) -> None:
        with state_lock:  # So none begins while a meter acts on having found none.
            # It is made first, since Inductor lets nothing else stay in a graph's memory pool.
            device = "cuda" if internals.uses_a_gpu() else "cpu"
            log = torch.empty(_LOG_VALUES, dtype=torch.int64, device=device)
            original(graph, *args, **kwargs)
            self.captures += 1
            self._tallies.pop(graph, None)
            self._logs[graph], self._recorders[graph] = log, Recorder(False, log)

    @never_compiled
    def _end(self, original: Callable[..., None], graph: object) -> None:
        try:
            original(graph)
        finally:
            if (recorder := self._recorders.pop(graph, None)) is not None:
                recorder.close()
                self._tallies[graph] = recorder.cut()
                if not recorder.uses_log():
                    del self._logs[graph]

    @never_compiled
    def _replay(self, original: Callable[..., None], graph: object) -> None:
        original(graph)
        if (tally := self._tallies.get(graph)) is None:
            Recorder.forget_counts()
            Recorder.drop_mask_names()
            name_call(UNKNOWN_REPLAY)
        else:
            tally.replay()
