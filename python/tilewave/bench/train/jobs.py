"""What is trained: each job's model, batches and number of steps."""

import math
import random
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

import torch

_SHORTER_SHARES = (0.25, 0.75)
_TINY_LAYERS = 2
_TINY_ROUNDS = 2
_TINY_LENGTH = 64
_TINY_NEW_LENGTHS = (43, 55)


@dataclass(frozen=True, kw_only=True)
class Job:
    """`length` is that of the warm-up, and of the timed steps unless there are `new_lengths`.

    A `tiny` job keeps the operators and their layouts, with next to none of the work.
    """

    name: str
    model: Literal[
        "Llama-3-8B",
        "Llama-3.1-8B",
        "Qwen3-1.7B",
        "Qwen3-30B-A3B",
        "Gemma-3-1B",
        "GPT-2",
        "Llama-3.2-11B-Vision",
    ]
    layers: int
    batch: int
    length: int
    rounds: int
    new_lengths: tuple[int, ...] = ()
    dtype: torch.dtype = torch.bfloat16  # Of the weights and the optimizer's state.
    autocast: bool = False  # To bfloat16.
    padded: bool = False
    packed: bool = False  # The same rows as if padded, joined into one.
    lora: bool = False  # With activation checkpointing.
    compiled: bool = False
    tiny: bool = False

    @property
    def lengths(self) -> tuple[int, ...]:
        """Of each round's batch."""
        return self.new_lengths or (self.length,) * self.rounds

    def row_lengths(self, length: int) -> tuple[int, ...]:
        """Of a batch whose first row is so long. If padded or packed, the others end early."""
        rng = random.Random(length)
        is_uneven = self.padded or self.packed
        return tuple(
            round(length * rng.uniform(*_SHORTER_SHARES)) if is_uneven and row else length
            for row in range(self.batch)
        )

    @property
    def needs_mask(self) -> bool:
        """Whether PyTorch's attention is given one, for uneven rows or for a sliding window."""
        return self.padded or self.packed or self.model == "Gemma-3-1B"

    @property
    def checked_length(self) -> int:
        """Of each contender's first step. Where every length is new, a short one saves time."""
        return self.length // 8 if self.new_lengths else self.length

    @property
    def start_up_lengths(self) -> list[int]:
        """A short one for each alignment among the new lengths.

        cuDNN takes seconds, once in a process, when it first meets an alignment. The default shares
        that with it, so in a timed step whichever of the two came first would pay.
        """

        def alignment(length: int) -> int:
            return math.gcd(sum(self.row_lengths(length)) if self.packed else length, 8)

        return [
            next(length for length in count(self.checked_length + 1) if alignment(length) == wanted)
            for wanted in sorted(set(map(alignment, self.new_lengths)))
        ]

    @property
    def description(self) -> str:
        """All that its name leaves unsaid."""
        shortest, longest = min(self.lengths), max(self.lengths)
        span = f"{shortest:,} to {longest:,}" if self.new_lengths else f"{longest:,}"
        options = {
            "bfloat16 autocast": self.autocast,
            "padded": self.padded,
            "padding-free": self.packed,
            "LoRA, checkpointed": self.lora,
        }
        return ", ".join(
            [
                f"a tiny {self.model}" if self.tiny else self.model,
                f"{self.layers} layers",
                str(self.dtype).removeprefix("torch."),
                f"{self.batch} x {span} tokens",
                *(option for option, is_used in options.items() if is_used),
                *(["compiled by block"] if self.compiled else []),
            ]
        )

    def shrunk(self) -> "Job":
        """The tiny job."""
        return replace(
            self,
            layers=_TINY_LAYERS,
            batch=min(self.batch, 2),
            length=_TINY_LENGTH,
            rounds=_TINY_ROUNDS,
            new_lengths=_TINY_NEW_LENGTHS if self.new_lengths else (),
            tiny=True,
        )


# Unaligned and mostly short, as real ones are. The first is also profiled.
_RAGGED_LENGTHS = (3901, 1214, 8191, 1547, 2603, 1990)

_LORA = Job(
    name="lora",
    model="Llama-3.1-8B",
    layers=32,
    batch=2,
    length=8192,
    rounds=len(_RAGGED_LENGTHS),
    new_lengths=_RAGGED_LENGTHS,
    padded=True,
    lora=True,
)
_EAGER_LLAMA = Job(name="llama", model="Llama-3-8B", layers=14, batch=1, length=8192, rounds=10)
_QWEN3 = Job(name="qwen3", model="Qwen3-1.7B", layers=28, batch=4, length=2048, rounds=10)
_EAGER_GPT2 = (
    # Its steps are short, and scatter by 5%.
    Job(name="gpt2-1k", model="GPT-2", layers=12, batch=12, length=1024, rounds=50),
    Job(name="gpt2-2k", model="GPT-2", layers=12, batch=12, length=2048, rounds=15),
)

JOBS = {
    job.name: job
    for job in (
        _LORA,
        replace(_LORA, name="lora-packed", padded=False, packed=True),
        _EAGER_LLAMA,
        _QWEN3,
        replace(_QWEN3, name="qwen3-autocast", batch=2, dtype=torch.float32, autocast=True),
        Job(name="qwen3-moe", model="Qwen3-30B-A3B", layers=4, batch=2, length=4096, rounds=10),
        Job(name="gemma3", model="Gemma-3-1B", layers=26, batch=4, length=2048, rounds=10),
        # PyTorch runs grouped heads in float32 unfused, and keeps 8 GiB of scores for each layer.
        replace(_EAGER_LLAMA, name="llama-fp32", layers=2, dtype=torch.float32, rounds=3),
        Job(
            name="vision",
            model="Llama-3.2-11B-Vision",
            layers=10,
            batch=2,
            length=2048,
            rounds=6,
            padded=True,
        ),
        *_EAGER_GPT2,
        *(
            replace(job, name=f"{job.name}-compiled", compiled=True)
            for job in (_EAGER_LLAMA, *_EAGER_GPT2)
        ),
    )
}
