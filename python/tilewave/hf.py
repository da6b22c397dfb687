"""The FLOP meter for the `Trainer` of Hugging Face's `transformers`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tilewave._meter.bounds import in_words
from tilewave._meter.meter import FlopMeter
from tilewave._meter.peaks import GivenPeaks

__all__ = ["FlopMeterCallback"]

_LOGGED = ("mfu", "hfu", "useful_tflops", "executed_tflops")


def _logged(name: str, step: dict[str, Any]) -> str:
    """A logger shows no footnote, so a bound says in its name that it is one."""
    bound = step["bounds"].get(name)
    return name if bound is None else f"{name} {in_words(bound)}".replace(" ", "_")


class FlopMeterCallback(TrainerCallback):
    """Meters each optimizer step, adds its rates to the logs, and prints the report at the end.

    Evaluations and saving are kept out of the steps. The arguments are those of `FlopMeter`.

    Attributes:
        meter: that of the latest `train()`.
    """

    def __init__(
        self,
        *,
        peak_tflops: GivenPeaks = None,
        warm_up_steps: int = 1,
        model_flops: float | None = None,
        profile: bool = False,
    ) -> None:
        self._new_meter = partial(
            FlopMeter,
            peak_tflops=peak_tflops,
            warm_up_steps=warm_up_steps,
            model_flops=model_flops,
            profile=profile,
        )
        self.meter = self._new_meter()
        self._training = ExitStack()
        self._is_training = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._training.close()  # A train() that raised has left its meter open.
        self.meter = self._training.enter_context(self._new_meter(kwargs.get("model")))
        self._is_training = True

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.meter.step()

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._is_training:
            self.meter.skip()

    on_save = on_evaluate

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs.get("logs") or {}
        if "loss" in logs and (step := self.meter.last_step()) is not None:
            rates = {_logged(name, step): step[name] for name in _LOGGED if step[name] is not None}
            logs.update(rates)
            state.log_history[-1].update(rates)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._is_training = False
        self._training.close()
        if state.is_world_process_zero:
            print(self.meter.report())
