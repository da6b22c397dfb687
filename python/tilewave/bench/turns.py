"""The timing loop of every benchmark."""

import random
from collections.abc import Callable, Mapping
from typing import TypeVar

K = TypeVar("K")
S = TypeVar("S")


def take_turns(
    turns: Mapping[K, Callable[[], S | None]], *, rounds: int, seed: str, mirrored: bool = False
) -> dict[K, list[S]]:
    """What each contender's turns measured. In a round each takes one, in shuffled order.

    A card slows as it heats, so a fixed order would favour whoever goes first. If `mirrored`, every
    second round reverses the one before, which cancels a steady drift even in two rounds.

    A turn brings its own instrument, and returns None to sit out. The same `seed` gives the same
    order, on every rank too.
    """
    rng, order = random.Random(seed), list(turns)
    samples: dict[K, list[S]] = {key: [] for key in turns}
    for index in range(rounds):
        order = order[::-1] if mirrored and index % 2 else rng.sample(list(turns), len(turns))
        for key in order:
            if (sample := turns[key]()) is not None:
                samples[key].append(sample)
    return samples
