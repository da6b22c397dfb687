"""The order in which contenders are measured."""

import random
from collections.abc import Callable, Mapping
from typing import TypeVar

from tilewave.bench.failures import Failure, attempt

K = TypeVar("K")
S = TypeVar("S")


def take_turns(
    turns: Mapping[K, Callable[[], list[S]]],
    *,
    rounds: int,
    rest: Callable[[], None],
    rng: random.Random,
) -> dict[K, list[S] | Failure]:
    """Gather each entry's samples over rounds in shuffled order, with a rest before every turn.

    A card slows as it heats, so a fixed order would favour whoever goes first. An entry that fails
    drops out, and the others go on.
    """
    samples: dict[K, list[S]] = {key: [] for key in turns}
    failures: dict[K, Failure] = {}
    for _ in range(rounds):
        running = [key for key in turns if key not in failures]
        rng.shuffle(running)
        for key in running:
            rest()
            outcome = attempt(turns[key])
            if isinstance(outcome, Failure):
                failures[key] = outcome
            else:
                samples[key] += outcome
    return {**samples, **failures}
