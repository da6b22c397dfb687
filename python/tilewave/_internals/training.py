"""What tells whether a process has trained."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from tilewave._internals import Part
from tilewave._internals.attention import skip_in_dynamo

PART = Part("tilewave's summary at exit")

# `Tensor.backward`, `autograd.backward` and `autograd.grad` all look this up when they are called.
# test_run.py notices if they stop.
_run_backward = PART.declare("torch.autograd:_engine_run_backward")


def before_each_backward(note: Callable[[], None]) -> None:
    stock = _run_backward.get()

    @wraps(stock)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        note()
        return stock(*args, **kwargs)

    skip_in_dynamo(note, callees_too=True)
    skip_in_dynamo(run_backward, callees_too=False)
    vars(torch.autograd)["_engine_run_backward"] = run_backward
