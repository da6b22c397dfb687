"""What no operator shows: recomputation, optimizers, the compiler and CUDA graphs.

The watchers are in place while any meter is open. Afterwards PyTorch is as it was.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from tilewave._internals import meter as internals
from tilewave._internals.attention import DYNAMO
from tilewave._locks import state_lock
from tilewave._meter.clock import is_capturing
from tilewave._meter.native import Recorder, Tally
from tilewave._untraced import never_compiled

_mark_recomputing = Recorder.mark_recomputing


class EventCounts(NamedTuple):
    """Process-wide counts that only grow. A meter compares them at both ends of a step."""

    compile_ns: float
    compiled_calls: int
    captures: int
    unknown_replays: int


def _wrap(undo: ExitStack, owner: type, name: str, around: Callable[..., Any]) -> None:
    """Have a method call `around` with the original and its arguments."""
    original = getattr(owner, name)
    is_inherited = name not in vars(owner)

    @wraps(original)
    @never_compiled
    def wrapper(*args: object, **kwargs: object) -> object:
        return around(original, *args, **kwargs)

    def restore() -> None:
        # If another library has wrapped ours meanwhile, both stay. Ours does no harm.
        if vars(owner).get(name) is not wrapper:
            return
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    undo.callback(restore)


def _watch_recomputation(undo: ExitStack) -> None:
    """Of non-reentrant checkpoints. The library knows a reentrant one by its autograd node."""

    @never_compiled
    def begin(original: Callable[..., object], hook: object) -> object:
        result = original(hook)
        _mark_recomputing(True)
        return result

    @never_compiled
    def end(original: Callable[..., object], hook: object, *exception: object) -> object:
        _mark_recomputing(False)
        return original(hook, *exception)

    _wrap(undo, internals.recomputation_hook.get(), "__enter__", begin)
    _wrap(undo, internals.recomputation_hook.get(), "__exit__", end)


class _Graphs:
    """A replay calls no operator, so each one adds the tally of the graph's capture."""

    def __init__(self) -> None:
        self.captures = 0
        self.unknown_replays = 0
        self._recorders: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        self._tallies: WeakKeyDictionary[object, Tally] = WeakKeyDictionary()

    def are_being_captured(self) -> bool:
        return bool(self._recorders)

    def watch(self, undo: ExitStack) -> None:
        _wrap(undo, torch.cuda.CUDAGraph, "capture_begin", self._begin)
        _wrap(undo, torch.cuda.CUDAGraph, "capture_end", self._end)
        _wrap(undo, torch.cuda.CUDAGraph, "replay", self._replay)
        undo.callback(self._recorders.clear)

    @never_compiled
    def _begin(
        self, original: Callable[..., None], graph: object, *args: Any, **kwargs: Any
    ) -> None:
        with state_lock:  # So none begins while a meter acts on having found none.
            original(graph, *args, **kwargs)
            self.captures += 1
            self._tallies.pop(graph, None)
            self._recorders[graph] = Recorder(False, True)

    @never_compiled
    def _end(self, original: Callable[..., None], graph: object) -> None:
        try:
            original(graph)
        finally:
            if (recorder := self._recorders.pop(graph, None)) is not None:
                recorder.close()
                self._tallies[graph] = recorder.cut()

    @never_compiled
    def _replay(self, original: Callable[..., None], graph: object) -> None:
        original(graph)
        if (tally := self._tallies.get(graph)) is None:
            self.unknown_replays += 1
        else:
            tally.replay()


class _Compiler:
    """Its modules take seconds to import, so each is watched only once it has been imported."""

    def __init__(self) -> None:
        self.calls = 0
        self._counts_calls = False

    def watch(self, undo: ExitStack) -> None:
        internals.call_around_compiling(undo, self._begins, self._ends)
        if not self._counts_calls and (graph := internals.compiled_graph.peek()) is not None:
            self._counts_calls = True
            undo.callback(setattr, self, "_counts_calls", False)
            _wrap(undo, graph, "__call__", self._call)

    def _begins(self, event: Any) -> None:
        # The calls in the recording of a CUDA graph are those of its replays.
        if not internals.is_graph_recording(event):
            Recorder.mark_compiling(True)

    def _ends(self, _event: object) -> None:
        Recorder.mark_compiling(False)

    @never_compiled
    def _call(self, original: Callable[..., object], *args: object) -> object:
        self.calls += 1
        return original(*args)


class _Watchers:
    """A meter calls these methods with `state_lock` held."""

    def __init__(self) -> None:
        self._meters = 0
        self._undo = ExitStack()
        self._graphs = _Graphs()
        self._compiler = _Compiler()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        if self._meters == 0:
            _watch_recomputation(self._undo)
            Recorder.watch_optimizers(True)
            self._undo.callback(Recorder.watch_optimizers, False)
            self._graphs.watch(self._undo)
            if DYNAMO not in sys.modules:
                sys.meta_path.insert(0, self)
                self._undo.callback(self._stop_finding)
        self._meters += 1
        try:
            yield
        finally:
            self._meters -= 1
            if self._meters == 0:
                self._undo.close()
                Recorder.reset_marks()

    def find_spec(self, name: str, *_: object) -> None:
        """As a finder of modules it finds none, but learns that the compiler is being imported."""
        # Python calls this under its import lock, for which a fork waits with ours held. If this
        # call gives up, the next of the compiler's many modules makes up for it.
        if name.startswith(f"{DYNAMO}.") and state_lock.acquire(timeout=0.1):
            try:
                if self._meters > 0:
                    self._compiler.watch(self._undo)
            finally:
                state_lock.release()

    def _stop_finding(self) -> None:
        # A new list, since another thread's import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def may_be_capturing(self) -> bool:
        """Whether any thread may be capturing a CUDA graph. No tally may be polled then.

        Polling frees the pinned copies of packed lengths, and PyTorch then records an event on
        the stream that made them, which may be the captured one. A copy of a tally frees nothing.
        """
        return torch.cuda.is_initialized() and (  # type: ignore[no-untyped-call]
            self._meters == 0 or self._graphs.are_being_captured() or is_capturing()
        )

    def event_counts(self) -> EventCounts:
        """For an open meter, at the start of a step."""
        self._compiler.watch(self._undo)
        return EventCounts(
            internals.compile_nanoseconds(),
            self._compiler.calls,
            self._graphs.captures,
            self._graphs.unknown_replays,
        )


watchers = _Watchers()
