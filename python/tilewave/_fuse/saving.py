"""Finds the layers whose input is changed in place before the backward pass.

A kernel saves its input, where a model's own code often saves a float32 copy. So that code may be
followed by `x += ...`, or by an edit of the logits. To keep such a model working, a layer saves a
copy in its first step, and goes on doing so if the input was changed. If a change first happens in
a later step, the operator raises.
"""

from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from tilewave._internals.attention import version_of
from tilewave._internals.fuse import is_in_custom_forward, running_node, without_modes

_MAX_WATCHED = 256


class _Watch:
    def __init__(self) -> None:
        self.is_on = True
        self.has_seen_change = False
        self._is_differentiated = False
        # For each call, a tensor that counts the changes of its input, and the count at the call.
        self._inputs: deque[tuple[Tensor, int]] = deque()

    def note_call(self, x: Tensor) -> None:
        if self._is_differentiated and running_node() is None:  # The next step has begun.
            self._look(keep=0)
            self.is_on = self._is_differentiated = False
        # A reentrant checkpoint saves nothing now, but will when it recomputes.
        elif torch.is_grad_enabled() or is_in_custom_forward():
            with without_modes():
                counter = x.detach()
                counter.data = x.new_empty(0)  # It keeps the version, and lets the memory go.
            self._inputs.append((counter, version_of(counter)))
            self._look(keep=_MAX_WATCHED)

    def note_backward(self, grads: object) -> None:
        self._is_differentiated = True

    def open_again(self) -> None:
        self.is_on, self._is_differentiated = True, False

    def _look(self, keep: int) -> None:
        while len(self._inputs) > keep:
            counter, version = self._inputs.popleft()
            self.has_seen_change |= version_of(counter) != version


_of_modules: WeakKeyDictionary[nn.Module, _Watch] = WeakKeyDictionary()
_of_functions: dict[object, _Watch] = {}


def watch_functions_again() -> None:
    """For when another model begins to train, since all models share the functions."""
    for watch in list(_of_functions.values()):
        watch.open_again()


def call_saving(
    module: nn.Module | None, function: object, operator: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    """operator(x), which saves x. The layer is `module`, or without one `function`."""
    if x.is_inference():  # Autograd refuses to save these.
        return operator(x.clone() if torch.is_grad_enabled() else x)
    if module is None:
        watch = _of_functions.get(function) or _of_functions.setdefault(function, _Watch())
    else:
        watch = _of_modules.get(module) or _of_modules.setdefault(module, _Watch())
    if watch.is_on:
        watch.note_call(x)
    if not ((watch.is_on or watch.has_seen_change) and torch.is_grad_enabled()):
        return operator(x)
    out = operator(x.clone())
    if watch.is_on and out.grad_fn is not None:
        out.grad_fn.register_prehook(watch.note_backward)
    return out
