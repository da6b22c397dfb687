"""What no operator shows: recomputation, optimizers, the compiler and CUDA graphs.

The watchers are in place while any meter is open. Afterwards these are as they were.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tilewave._compiler import switch
from tilewave._internals import meter as internals
from tilewave._internals.attention import DYNAMO
from tilewave._locks import state_lock
from tilewave._meter.clock import is_capturing
from tilewave._meter.foreign import name_call, watch_other_libraries
from tilewave._meter.graphs import Graphs
from tilewave._meter.inductor import uncounted_kernels
from tilewave._meter.mask_names import call_with_masks, read_masks
from tilewave._meter.native import Recorder
from tilewave._meter.wrapping import wrap_method
from tilewave._untraced import never_compiled

_mark_recomputing = Recorder.mark_recomputing


class EventCounts(NamedTuple):
    """Process-wide counts that only grow. A meter compares them at both ends of a step."""

    compile_ns: float
    compiled_calls: int
    captures: int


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

    wrap_method(undo, internals.recomputation_hook.get(), "__enter__", begin)
    wrap_method(undo, internals.recomputation_hook.get(), "__exit__", end)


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
            wrap_method(undo, graph, "__call__", self._call)

    def _begins(self, event: Any) -> None:
        # The calls in the recording of a CUDA graph are those of its replays.
        if not internals.is_graph_recording(event):
            Recorder.mark_ignoring(True)

    def _ends(self, _event: object) -> None:
        Recorder.mark_ignoring(False)
        self._on_compiled()  # Inductor may have been imported only now.

    @never_compiled
    def _call(self, original: Callable[..., object], graph: Any, inputs: list[object]) -> object:
        self.calls += 1
        if (findings := getattr(graph, "tilewave_findings", None)) is None:
            findings = graph.tilewave_findings = (
                uncounted_kernels(internals.source_of(graph)),
                read_masks(internals.post_grad_text(graph), internals.written_inputs(graph)),
            )
        kernels, masks = findings
        for name in kernels:
            name_call(name)
        if masks is None:
            return original(graph, inputs)
        return call_with_masks(original, graph, inputs, masks)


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
        self._graphs = Graphs()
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
