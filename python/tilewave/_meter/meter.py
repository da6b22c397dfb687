"""`tilewave.FlopMeter`."""

import json
import os
import weakref
from contextlib import ExitStack
from numbers import Real
from typing import Any

import torch

from tilewave._internals import meter as internals
from tilewave._locks import drawing_lock, state_lock
from tilewave._meter import modules
from tilewave._meter.capture import relaxed_capture_mode
from tilewave._meter.clock import Instant
from tilewave._meter.history import History
from tilewave._meter.ledger import Account, Interval, Ledger
from tilewave._meter.native import COUNTS, Count, Recorder, Tally, as_rows, new_tally, total
from tilewave._meter.peaks import GivenPeaks, Peaks
from tilewave._meter.plot import plot_history
from tilewave._meter.profiling import TOO_FEW_STEPS, Profiling, summarise_profile
from tilewave._meter.rates import Rating, rated_devices
from tilewave._meter.summary import summarise
from tilewave._meter.watchers import displaced_operators, watchers
from tilewave._untraced import untraced

_trim_labels = Recorder.trim_labels


def _close(undo: ExitStack) -> None:
    with state_lock:
        undo.close()


class _Block:
    """A meter's recording, from the start of a `with` to its end."""

    def __init__(self, model: torch.nn.Module | None, profiling: Profiling | None) -> None:
        with ExitStack() as undo:
            undo.enter_context(watchers.in_place())
            self.names = {} if model is None else undo.enter_context(modules.named(model))
            self._recorder = Recorder(model is not None, None)
            undo.callback(self._recorder.close)
            Recorder.install()
            if profiling is not None:
                undo.callback(profiling.finish, TOO_FEW_STEPS)
            self.event_counts = watchers.event_counts()
            self.start = Instant()
            self._peeked: Tally | None = None
            # A meter that is dropped while open, as after an error in a callback, stops too.
            self.close = weakref.finalize(self, _close, undo.pop_all())
            self.close.atexit = False

    def cut(self) -> Tally:
        """Hand over the work since `start`."""
        tally: Tally = self._recorder.cut()
        if self._peeked is not None:
            tally.add(self._peeked)
            self._peeked = None
        return tally

    def peek(self) -> Tally:
        """A copy of the work since `start`."""
        self._peeked = self.cut()
        if not watchers.may_be_capturing():
            with relaxed_capture_mode():
                self._peeked.poll()
        return new_tally(self._peeked)


class FlopMeter:
    """Counts the FLOPs of everything that the process runs inside a `with` block.

        with tilewave.FlopMeter(model) as meter:
            for batch in data:
                train(batch)
                meter.step()
        print(meter.report())

    Without `model` it changes no kernel. With one, `fuse` runs whole MLPs and LoRA module by
    module, so that each has its count. Meters can nest, and one that is entered again goes on
    counting.

    Args:
        model: gives the split by module. Work outside it is counted too.
        peak_tflops: the device's dense peak, as one number or as a dict by dtype. The default is
            TILEWAVE_PEAK_TFLOPS, or else the known peak of the GPU.
        warm_up_steps: how many first steps to leave out of the steady step. Steps in which
            `torch.compile` compiled something, or a CUDA graph was captured, are always left
            out.
        model_flops: the useful FLOPs of one step, to take MFU from in place of the count.
        profile: profile three steady steps, and report where their time goes.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        *,
        peak_tflops: GivenPeaks = None,
        warm_up_steps: int = 0,
        model_flops: float | None = None,
        profile: bool = False,
    ) -> None:
        if not (model is None or isinstance(model, torch.nn.Module)):
            raise TypeError(
                f"FlopMeter: model must be a torch.nn.Module or None, got {type(model).__name__}"
            )
        if not isinstance(profile, bool):
            raise TypeError(f"FlopMeter: profile must be True or False, got {profile!r}")
        warm_up_steps = _whole("warm_up_steps", warm_up_steps, least=0)
        if model_flops is not None:
            model_flops = _whole("model_flops", model_flops, least=1)
        # A report may outlive its model, and must not keep the weights in memory.
        self._model = None if model is None else weakref.ref(model)
        self._warm_up_steps = warm_up_steps
        self._ledger = Ledger(Rating(Peaks(peak_tflops), model_flops))
        self._names: dict[int, str] = {}
        self._rank: int | None = None
        self._steps = 0
        self._profiling = Profiling() if profile else None
        self._block: _Block | None = None

    @untraced
    def __enter__(self) -> "FlopMeter":
        internals.PART.check()
        with state_lock:
            if self._block is not None:
                raise RuntimeError("FlopMeter: this meter is open already. Nest a new one instead")
            self._block = _Block(None if self._model is None else self._model(), self._profiling)
            self._names |= self._block.names
            self._ledger.displaced |= displaced_operators()
            return self

    @untraced
    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        with state_lock:
            block = self._open_block("__exit__")
            try:
                self._close_interval(block, is_step=False, is_last=True)
            except RuntimeError:
                # After a fault on the GPU every event fails, which must not hide the first error.
                if kind is None:
                    raise
            finally:
                self._block = None
                block.close()

    @untraced
    def step(self) -> None:
        """End a step: the work and time since the last one. It does not wait for the GPU."""
        with state_lock:
            self._close_interval(self._open_block("step"), is_step=True)
            _trim_labels()

    @untraced
    def skip(self) -> None:
        """Keep the work and time since the last step, such as an evaluation, out of every step."""
        with state_lock:
            self._close_interval(self._open_block("skip"), is_step=False)

    @untraced
    def total(self, count: Count = "useful") -> int:
        """The FLOPs of the whole block so far: "useful", "conventional" or "executed"."""
        if count not in COUNTS:
            raise ValueError(f"FlopMeter.total: count must be one of {COUNTS}, got {count!r}")
        with state_lock:
            work = self._ledger.all_work()
            if self._block is not None:
                work.add(self._block.peek())
        with relaxed_capture_mode():
            return total(as_rows(work.brief_rows()), count)

    @untraced
    def last_step(self) -> dict[str, Any] | None:
        """The figures of the newest step that the GPU has finished, if any. It does not wait."""
        with state_lock:
            return self._ledger.last_step()

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data. It waits for the GPU to finish the work that it covers."""
        return self._read()[0]

    def to_json(self) -> str:
        """`to_dict()` as one line of JSON."""
        return json.dumps(self.to_dict())

    def report(self) -> str:
        """The report as tables."""
        summary = self.to_dict()
        with drawing_lock:
            from tilewave._meter.text import render  # rich would slow down `import tilewave`.

            return render(summary)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw MFU and HFU by step into a file, such as "mfu.png". It needs matplotlib."""
        summary, history = self._read()
        if not history.points:
            raise RuntimeError(
                "FlopMeter.plot: there is no step past the warm-up. Run more steps than the "
                "warm-up takes, and call step() after each one"
            )
        with drawing_lock:
            from tilewave._meter.text import place

            plot_history(history, summary["bounds"], f"Utilisation by step{place(summary)}", path)

    @untraced
    def _read(self) -> tuple[dict[str, Any], History]:
        """It waits on copies, so that no other thread's step or fork waits for the GPU too."""
        unfinished, region = Account(), None
        with state_lock:
            if self._block is not None:
                self._ledger.displaced |= displaced_operators()
            profiled = None if self._profiling is None else self._profiling.steps.copy()
            ledger, names, rank = self._ledger.copy(), self._names.copy(), self._known_rank()
            if (block := self._block) is not None:
                unfinished.tally = block.peek()
                if self._steps == 0:
                    region = block.start, Instant()
        with relaxed_capture_mode():
            ledger.wait()
            if region is not None:
                start, now = region
                devices = rated_devices(unfinished.rows(), now.gpus)
                unfinished.seconds = now.seconds_since(start, devices)
            summary = summarise(ledger, names, rank, unfinished)
            if profiled:
                summary["profile"] = summarise_profile(profiled, ledger)
            elif self._profiling is not None:
                summary["notes"].append(f"There is no profile: {self._profiling.problem}.")
            return summary, ledger.history

    def _open_block(self, method: str) -> _Block:
        if self._block is None:
            raise RuntimeError(f"FlopMeter.{method}() must be called inside the meter's with block")
        return self._block

    def _close_interval(self, block: _Block, *, is_step: bool, is_last: bool = False) -> None:
        before, now = block.event_counts, watchers.event_counts()
        has_compiled = now.compile_ns != before.compile_ns
        self._ledger.ran_compiled_code |= has_compiled or now.compiled_calls > before.compiled_calls
        self._known_rank()
        self._steps += is_step
        start, block.start, block.event_counts = block.start, Instant(), now
        is_warm_up = (
            has_compiled or now.captures > before.captures or self._steps <= self._warm_up_steps
        )
        number = self._steps if is_step else None
        self._ledger.displaced |= displaced_operators()
        tally, profiling = block.cut(), self._profiling
        is_profiled = profiling is not None and profiling.is_recording
        self._ledger.add(Interval(tally, start, block.start, number, is_warm_up or is_profiled))
        if (
            profiling
            and not is_last
            and profiling.go_on(tally, is_steady_step=is_step and not is_warm_up)
        ):
            block.start = Instant()

    def _known_rank(self) -> int | None:
        """It is kept, since a report may come after the process group has been destroyed."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank = torch.distributed.get_rank()
        return self._rank


def _whole(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"FlopMeter: {name} must be a number, got {value!r}")
    if not (float(value).is_integer() and float(value) >= least):
        raise ValueError(f"FlopMeter: {name} must be a whole number from {least}, got {value}")
    return value if isinstance(value, int) else int(float(value))
