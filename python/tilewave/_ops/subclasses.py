"""Tells tensor subclasses that change what operators do from those that don't."""

import torch
from torch import Tensor

from tilewave._internals.attention import FakeTensor, FunctionalTensor

# Ordinary tensors, and those that stand for them while a graph is traced.
PLAIN = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def overrides(kind: type, hook: str) -> bool:
    return any(hook in base.__dict__ for base in kind.__mro__ if base not in PLAIN)


def overrides_nothing(tensor: object) -> bool:
    """Whether `tensor` is plain, or of a subclass that leaves every operator as it is."""
    kind = type(tensor)
    return kind in PLAIN or (
        issubclass(kind, Tensor)
        and not overrides(kind, "__torch_function__")
        and not overrides(kind, "__torch_dispatch__")
    )
