"""Lets a checkpoint's recomputation choose as its forward pass did."""

from collections import deque
from threading import get_ident
from typing import Any
from weakref import finalize

import torch

from tilewave._internals.fuse import (
    has_saved_tensor_hooks,
    is_in_custom_forward,
    next_node_number,
    number_of,
    running_node,
)

_KEPT_CHANGES = 64


class History:
    """Of one choice that each call of one module makes, by the numbers of autograd's nodes."""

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


class Choices:
    """One choice of any module, where each way saves other tensors for the backward pass."""

    def __init__(self) -> None:
        self._histories: dict[int, History] = {}  # By the module's id, for as long as it lives.

    def settle(self, module: object, choice: bool) -> bool:
        """`choice`, but a checkpoint that is not reentrant must save the same tensors twice."""
        if (history := self._histories.get(id(module))) is None:
            history = self._histories[id(module)] = History()
            finalize(module, self._histories.pop, id(module)).atexit = False
        if (node := running_node()) is None:
            history.note(choice)
            return choice
        earlier = history.recall(node)
        return earlier if has_saved_tensor_hooks() else choice
