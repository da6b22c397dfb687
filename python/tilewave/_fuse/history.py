"""Lets a checkpoint's recomputation choose as its forward pass did."""

from collections import deque
from collections.abc import Iterator
from threading import get_ident
from typing import Any, TypeVar

import torch

from tilewave._internals.fuse import (
    is_in_custom_forward,
    next_node_number,
    number_of,
    running_checkpoint,
)

_KEPT_CHANGES = 64
_Choice = TypeVar("_Choice")


class History:
    """Of one module's calls, by the numbers of autograd's nodes. It serves any checkpoint."""

    def __init__(self) -> None:
        # The thread of the last call, and the number of that thread's next node then.
        self._last_thread, self.last_number = get_ident(), next_node_number()
        # From which node on the choice was so.
        self._changes = deque([(0, False)], maxlen=_KEPT_CHANGES)
        self._in_inner_checkpoint: bool | None = None

    def note(self, choice: bool) -> None:
        """For a call in a forward pass."""
        last_thread, last_number = self._last_thread, self.last_number
        thread, number = self._last_thread, self.last_number = get_ident(), next_node_number()
        self._in_inner_checkpoint = None
        if choice == self._changes[-1][1] and thread == last_thread:
            return
        # A reentrant checkpoint has made its node already, and any other kind is yet to. Another
        # thread's numbers say nothing about this one's.
        first = last_number if is_in_custom_forward() else number
        self._changes.append((first if thread == last_thread else 0, choice))

    def recall(self, node: Any) -> bool:
        """For a call while this node runs."""
        number, inner = number_of(node), self._in_inner_checkpoint
        before = (was for first, was in reversed(self._changes) if first <= number)
        choice = next(before, self._changes[0][1]) if inner is None else inner
        # The node of a reentrant checkpoint within another is made in the backward pass.
        self._in_inner_checkpoint = None if torch.is_grad_enabled() else choice
        return choice


def as_in_forward(chooser: object, choice: _Choice) -> _Choice:
    """`choice`, unless this call is recomputed for a checkpoint that is not reentrant.

    That must save the same tensors twice, even if a hook or a mode has come or gone. So each
    `chooser` then gets its choices of the forward pass again, in their order.
    """
    if (found := running_checkpoint()) is None:
        return choice
    frame, recomputation = found
    made: dict[object, list[_Choice]] = vars(frame).setdefault("tilewave_choices", {})
    if recomputation is None:
        made.setdefault(chooser, []).append(choice)
        return choice
    left: dict[object, Iterator[_Choice]] = vars(recomputation).setdefault("tilewave_choices", {})
    return next(left.setdefault(chooser, iter(made.get(chooser, ()))), choice)
