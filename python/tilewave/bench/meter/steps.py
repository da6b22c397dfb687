"""Times GPT-2's training steps under each way of counting them."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

import tilewave
from tilewave._commands.terminal import import_optional
from tilewave.bench.gpu import wall_seconds
from tilewave.bench.output import Json
from tilewave.bench.turns import take_turns

PLAIN = "no meter"
_STEPS_PER_TURN = 3
# It is several times slower than the rest, and so far from them that a few turns tell.
_FLOP_COUNTER_TURNS = 3


@dataclass(frozen=True)
class Job:
    """GPT-2 small, or with `width` 48, a model with its operators and next to none of its work."""

    batch: int
    length: int
    device: str = "cuda"
    width: int = 768
    is_steady: bool = False  # The GPU sets its pace, so a quarter of the rounds tell as much.
    is_padded: bool = False  # Its attention then has a mask, whose pairs a meter counts.

    def rounds(self, asked: int) -> int:
        """How many it runs."""
        return -(-asked // 4) if self.is_steady else asked

    @property
    def name(self) -> str:
        """Its label in the table."""
        model = "GPT-2" if self.width == Job.width else f"GPT-2 of width {self.width}"
        return f"{model}, {self.batch} x {self.length}{', padded' if self.is_padded else ''}"


GPU_JOBS = (
    Job(batch=12, length=1024, is_steady=True),
    Job(batch=12, length=1024, is_steady=True, is_padded=True),
    Job(batch=2, length=256),
)
CPU_JOBS = (Job(batch=1, length=8, device="cpu", width=48),)


class Training:
    """A model and its optimizer, on one batch."""

    def __init__(self, job: Job) -> None:
        transformers = import_optional("transformers", "the benchmark")
        vocab_size = 50257 if job.width == Job.width else 64
        config = transformers.GPT2Config(
            n_embd=job.width, vocab_size=vocab_size, bos_token_id=0, eos_token_id=0, use_cache=False
        )
        torch.manual_seed(0)
        dtype = torch.bfloat16 if job.device == "cuda" else torch.float32
        with torch.device(job.device):
            self.model: torch.nn.Module = transformers.GPT2LMHeadModel(config).to(dtype).train()
            self._tokens = torch.randint(vocab_size, (job.batch, job.length))
            lengths = torch.randint(job.length // 2, job.length, (job.batch, 1))
            self._mask = (torch.arange(job.length) < lengths).long() if job.is_padded else None
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)

    def turn(self, meter: tilewave.FlopMeter | None) -> None:
        """A few steps, and a meter's latest rates, which a logger would ask for with no wait."""
        for _ in range(_STEPS_PER_TURN):
            logits = self.model(input_ids=self._tokens, attention_mask=self._mask).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), self._tokens.flatten())
            torch.autograd.backward(loss)
            self._optimizer.step()
            self._optimizer.zero_grad()
            if meter is not None:
                meter.step()
        if meter is not None:
            meter.last_step()


@contextmanager
def _flop_counter() -> Iterator[None]:
    with FlopCounterMode(display=False):
        yield


def measure_job(job: Job, rounds: int, begin: Callable[[str], None]) -> Json:
    """Each contender's step time, and its cost over the plain turn of the same round."""
    training = Training(job)
    meter, naming_meter = tilewave.FlopMeter(), tilewave.FlopMeter(training.model)
    contenders: dict[str, Callable[[], AbstractContextManager[tilewave.FlopMeter | None]]] = {
        PLAIN: nullcontext,
        "no meter, again": nullcontext,
        "FlopMeter()": lambda: meter,
        "FlopMeter(model)": lambda: naming_meter,
        "FlopCounterMode": _flop_counter,
    }
    flop_counter_turns = itertools.count()

    def seconds_per_step(name: str) -> float | None:
        if name == PLAIN:
            begin(job.name)
        if name == "FlopCounterMode" and next(flop_counter_turns) > _FLOP_COUNTER_TURNS:
            return None
        with contenders[name]() as opened:
            seconds = wall_seconds(partial(training.turn, opened), torch.device(job.device))
        return seconds / _STEPS_PER_TURN

    turns = {name: partial(seconds_per_step, name) for name in contenders}
    times = take_turns(turns, rounds=1 + job.rounds(rounds), seed=job.name)
    if meter.total() == 0 or naming_meter.total() == 0:
        raise RuntimeError("a meter counted nothing")
    results = {}
    for name, (_, *seconds) in times.items():  # The first round warms up.
        costs = [ours / plain - 1 for ours, plain in zip(seconds, times[PLAIN][1:], strict=False)]
        results[name] = {
            "ms": statistics.median(seconds) * 1e3,
            "cost": statistics.median(costs),
            "cost_interval": median_interval(costs),
        }
    return {"name": job.name, "results": results}


def median_interval(samples: Sequence[float]) -> tuple[float, float] | None:
    """A 95% interval for the median, from ranks. None if even the whole range falls short."""
    if 2 * 0.5 ** len(samples) > 0.05:
        return None
    ordered = sorted(samples)
    rank = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return ordered[rank], ordered[-1 - rank]
