"""Finds the layers whose input is changed in place before the backward pass.

A kernel saves its input, where a model's own code often saves a float32 copy. So that code may be
followed by `x += ...`, or by an edit of the logits. To keep such a model working, a newly fused
model's layers save copies until its first backward pass ends. From then on only those do whose
inputs were changed. If a change first happens in a later step, the operator raises.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from tilewave._internals.attention import version_of
from tilewave._internals.fuse import after_backward, is_in_custom_forward

_MAX_WATCHED = 4096


class _Watch:
    def __init__(self) -> None:
        self.is_on = False
        self.changed: set[object] = set()
        # A layer, a tensor that counts the changes of its input, and the count at the call.
        self._inputs: deque[tuple[object, Tensor, int]] = deque()

    def add(self, layer: object, x: Tensor) -> None:
        counter = x.detach()
        counter.data = x.new_empty(0)  # It keeps the version, and lets the memory go.
        self._inputs.append((layer, counter, version_of(counter)))
        self._look(keep=_MAX_WATCHED)

    def end(self) -> None:
        self._look(keep=0)
        self.is_on = False

    def _look(self, keep: int) -> None:
        while len(self._inputs) > keep:
            layer, counter, version = self._inputs.popleft()
            if version_of(counter) != version:
                self.changed.add(layer)


watch = _Watch()


def call_saving(layer: object, operator: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """operator(x), which saves x. `layer` is what all calls of the same code have in common."""
    if x.is_inference():  # Autograd refuses to save these.
        return operator(x.clone() if torch.is_grad_enabled() else x)
    if not watch.is_on and layer not in watch.changed:
        return operator(x)
    # A reentrant checkpoint saves nothing now, but will when it recomputes.
    if watch.is_on and (torch.is_grad_enabled() or is_in_custom_forward()):
        watch.add(layer, x)
    if not torch.is_grad_enabled():
        return operator(x)
    out = operator(x.clone())
    if watch.is_on and out.grad_fn is not None:
        out.grad_fn.register_prehook(lambda grads: after_backward(watch.end))
    return out
