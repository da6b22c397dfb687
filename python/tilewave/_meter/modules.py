"""The modules that meters know. The library finds the one that runs an operator on Python's stack.

Hooks would cost more, turn off PyTorch's fused paths, make `torch.compile` compile again and travel
with a copy of the model. This way nothing touches the model.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tilewave._internals.meter import MODULE_CALL
from tilewave._meter.native import Recorder

# By id: how many open meters know each module.
_known: Counter[int] = Counter()
_FOR_THE_LIBRARY = MODULE_CALL, _known, sys.intern("f_locals"), sys.intern("self")
Recorder.describe_module_frames(*map(id, _FOR_THE_LIBRARY))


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
