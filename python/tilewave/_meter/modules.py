"""Finds the module that runs an operator, on Python's stack.

Hooks would cost more, turn off PyTorch's fused paths, make `torch.compile` compile again and travel
with a copy of the model. This way nothing touches the model.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from tilewave._internals.meter import MODULE_CALL
from tilewave._library import implement
from tilewave._untraced import never_compiled

# By id: how many open meters know each module.
_known: Counter[int] = Counter()


@never_compiled
def _running_module() -> int:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is MODULE_CALL and (key := id(frame.f_locals["self"])) in _known:
            return key
        frame = frame.f_back
    return 0


implement("_running_module", _running_module)


@contextmanager
def named(model: torch.nn.Module) -> Iterator[dict[int, str]]:
    """Make the model's modules known, and give their names by id."""
    # They are held, so that no other object gets one of their ids meanwhile.
    modules = dict(model.named_modules())
    names = {id(module): name for name, module in modules.items()}
    _known.update(names.keys())
    try:
        yield names
    finally:
        for key in names:
            _known[key] -= 1
            if _known[key] == 0:
                del _known[key]
