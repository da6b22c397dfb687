"""Names the cause when the ranks hold unequal parts of a sequence.

A plain tensor does not know the whole length, so a gather takes every rank's to be equal. Ranks
compare their lengths only when they meet a new one, since a good call must not wait.
"""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewave.distributed._group import Group

_PATIENCE_SECONDS = 10


def _advice(ranks: int) -> str:
    return (
        f"Pad the length to a multiple of {ranks}, or give the styles DTensors, which know the "
        "whole length (use_local_output=False)."
    )


def remainder_problem(lengths: Sequence[int], dim: int) -> str | None:
    """Given each rank's length."""
    length, ranks = sum(lengths), len(lengths)
    if length % ranks == 0:
        return None
    return (
        f"The whole length of dim {dim} ({length}) is not a multiple of the number of ranks "
        f"({ranks}). {_advice(ranks)}"
    )


def note_uneven_scatter(group: Group, length: int, dim: int) -> None:
    """Every rank calls this when it gets a plain tensor of its unequal part of `length`.

    That is no error until the parts are gathered. The ranks forget that they ever agreed on
    gathering parts of these lengths, so that all of them compare the next such gather.
    """
    most = -(-length // group.size)
    parts = {min(most, max(0, length - rank * most)) for rank in range(group.size)}
    group.agreed = {call: part for call, part in group.agreed.items() if part not in parts}
    warn_of_uneven_scatter(group, length, dim)


def warn_of_uneven_scatter(group: Group, length: int, dim: int) -> None:
    """Once for each group. The gather may be PyTorch's, which would hang or fail with no cause."""
    if not group.has_scattered_unevenly:
        group.has_scattered_unevenly = True
        message = (
            f"tilewave: the length of dim {dim} ({length}) is not a multiple of the number of "
            f"ranks ({group.size}), so a layer's outputs differ in length, and no later layer can "
            f"gather them. {_advice(group.size)}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@contextmanager
def explaining_a_wait(group: Group, length: int | None) -> Iterator[None]:
    """For comparing the `length` of a gather. A rank that has met its own before does not come."""
    if length is None or not set(group.agreed.values()) - {None, length}:
        yield
        return
    cause = (
        f"Rank {group.rank} has a new length to gather ({length}). If the whole length is not a "
        f"multiple of the number of ranks ({group.size}), others have gone ahead with another. "
        + _advice(group.size)
    )
    # The group's timeout is long, and a rank that went ahead may end the job first.
    message = f"tilewave: still waiting for the other ranks. {cause}"
    timer = threading.Timer(_PATIENCE_SECONDS, warnings.warn, (message, RuntimeWarning))
    timer.start()
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"{error} {cause}") from error
    finally:
        timer.cancel()
