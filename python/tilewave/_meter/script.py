"""`TILEWAVE_METER=1`: a meter around a whole script, with steps found from its optimizers."""

import os
import sys
from contextlib import suppress
from types import FrameType
from weakref import WeakSet, ref

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewave._commands.at_exit import ExitReport, is_the_users_script
from tilewave._internals.meter import hook_optimizer_step
from tilewave._meter.meter import FlopMeter
from tilewave._untraced import untraced

_MODEL_FLOPS = "TILEWAVE_MODEL_FLOPS"
_OPTIMIZER_STEP = hook_optimizer_step(lambda: None).__code__


class StepFinder:
    """Of several optimizers that each step once in a round, one is chosen to end the step."""

    def __init__(self) -> None:
        self._leader: ref[Optimizer] | None = None
        self._since_leader: WeakSet[Optimizer] = WeakSet()

    def ends_step(self, optimizer: Optimizer) -> bool:
        leader = self._leader and self._leader()
        # One that steps twice without the leader takes over, as in a new stage of training.
        if leader not in (None, optimizer) and optimizer not in self._since_leader:
            self._since_leader.add(optimizer)
            return False
        self._leader = ref(optimizer)
        self._since_leader.clear()
        return True


def _is_inner_step() -> bool:
    """Whether another optimizer's step is running this one, as a wrapper or a subclass does."""
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        steps += frame.f_code is _OPTIMIZER_STEP
        frame = frame.f_back
    return steps > 1


def _model_flops() -> int | None:
    if not (setting := os.environ.get(_MODEL_FLOPS)):
        return None
    with suppress(ValueError, OverflowError):
        if (flops := round(float(setting))) >= 1:
            return flops
    raise ValueError(f"{_MODEL_FLOPS} must be a step's FLOPs, such as 4.2e14, got {setting!r}")


class ScriptMeter:
    """Starts at once, and prints its report when the process ends."""

    def __init__(self, *, profile: bool = False) -> None:
        self._profile, self._model_flops = profile, _model_flops()
        # A forked child keeps its parent's meter, since it must not release the events of its GPU.
        self._meters: list[FlopMeter] = []
        self._start()
        register_optimizer_step_post_hook(self._optimizer_ended)
        ExitReport(self._report, start_afresh=self._start)

    def _start(self) -> None:
        self._finder = StepFinder()
        self._has_stepped = False
        # The first step holds the script's whole start-up.
        meter = FlopMeter(warm_up_steps=1, model_flops=self._model_flops, profile=self._profile)
        self._meters.append(meter.__enter__())

    @untraced
    def _optimizer_ended(self, optimizer: Optimizer, *_: object) -> None:
        if not _is_inner_step() and self._finder.ends_step(optimizer):
            self._has_stepped = True
            self._meters[-1].step()

    def _report(self) -> str | None:
        if self._profile:  # A profiler must not be left running.
            self._meters[-1].__exit__(None)
        return self._meters[-1].report() if self._has_stepped or is_the_users_script() else None
