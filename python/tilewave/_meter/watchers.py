"""What no operator shows: recomputation, optimizers, the compiler and CUDA graphs.

The watchers are in place while any meter is open. Afterwards these are as they were.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from tilewave._compiler import switch
from tilewave._internals import meter as internals
from tilewave._internals.attention import DYNAMO
from tilewave._locks import state_lock
from tilewave._meter.clock import is_capturing
from tilewave._meter.foreign import name_call, watch_other_libraries
from tilewave._meter.inductor import uncounted_kernels
from tilewave._meter.native import Recorder, Tally
from tilewave._untraced import never_compiled

_mark_recomputing = Recorder.mark_recomputing

UNKNOWN_REPLAY = "a replay of a CUDA graph"
# For the packed lengths and the counts of masks of one graph. Any past these are upper bounds.
_LOG_VALUES = 1 << 18


class EventCounts(NamedTuple):
    """Process-wide counts that only grow. A meter compares them at both ends of a step."""

    compile_ns: float
    compiled_calls: int
    captures: int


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
        self._recorders: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        # A graph writes to its log at each replay, with or without a meter.
        self._logs: WeakKeyDictionary[object, torch.Tensor] = WeakKeyDictionary()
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
            name_call(UNKNOWN_REPLAY)
        else:
            tally.replay()


class _Compiler:
    """Its modules take seconds to import, so each is watched only once it has been imported."""

    def __init__(self, on_compiled: Callable[[], None]) -> None:
        self.calls = 0
        self._on_compiled = on_compiled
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
            Recorder.mark_ignoring(True)

    def _ends(self, _event: object) -> None:
        Recorder.mark_ignoring(False)
        self._on_compiled()  # Inductor may have been imported only now.

    @never_compiled
    def _call(self, original: Callable[..., object], graph: Any, *args: object) -> object:
        self.calls += 1
        if (names := getattr(graph, "_tilewave_uncounted", None)) is None:
            names = graph._tilewave_uncounted = uncounted_kernels(internals.source_of(graph))
        for name in names:
            name_call(name)
        return original(graph, *args)


@lru_cache(maxsize=1)
def _displaced_operators(_registrations: object) -> frozenset[str]:
    return frozenset(Recorder.displaced_operators())


def displaced_operators() -> frozenset[str]:
    """Those whose calls the meter cannot see, since another library's kernel has its place."""
    return _displaced_operators(internals.registrations())


class _Watchers:
    """A meter calls these methods with `state_lock` held."""

    def __init__(self) -> None:
        self._meters = 0
        self._undo = ExitStack()
        self._graphs = _Graphs()
        self._compiler = _Compiler(self._watch_compiler)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        if self._meters == 0:
            switch.has_metered = True
            watch_other_libraries()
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
        if name.startswith(f"{DYNAMO}."):
            self._watch_compiler()

    def _watch_compiler(self) -> None:
        # Python may hold its import lock, for which a fork waits with ours held. If this call gives
        # up, the next of the compiler's many modules, or the next step, makes up for it.
        if state_lock.acquire(timeout=0.1):
            try:
                if self._meters > 0:
                    self._compiler.watch(self._undo)
            finally:
                state_lock.release()

    def _stop_finding(self) -> None:
        # A new list, since another thread's import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def may_be_capturing(self) -> bool:
        """Whether any thread may be capturing a CUDA graph. No tally may be polled then."""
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
        )


watchers = _Watchers()
