"""Recognises a submodule that calls `F.linear` or `torch.addmm`, and does nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tilewave._fuse.functions import is_torchs_own
from tilewave._fuse.guards import Guards
from tilewave._fuse.sandbox import Sandbox, forward_if_bare
from tilewave._fuse.symbols import HiddenSize, Trace, Unproven, refuse
from tilewave._fuse.tensors import is_ordinary
from tilewave._internals.fuse import has_children


@dataclass(frozen=True)
class Linear:
    """The paths of its tensors. If `is_transposed`, the weight is [inputs, outputs]."""

    weight: str
    bias: str | None
    is_transposed: bool


class _Opaque:
    """The traced code can do nothing with it but what its class defines."""

    def __getattr__(self, name: str) -> Any:
        raise Unproven(f"uses Tensor.{name}")

    __eq__ = __bool__ = __hash__ = refuse("compares a tensor")
    __setattr__ = __delattr__ = refuse("changes a tensor in place")


class _Stored(_Opaque):
    """A tensor that is an attribute. Nothing is known of it, so no guard need look."""

    def __init__(self, path: str, sizes: torch.Size) -> None:
        vars(self).update(stored_at=path, real_sizes=sizes)


class _Rows(_Opaque):
    """The input, or with `made_by`, its product. If `is_flat`, it has been viewed as a matrix."""

    def __init__(self, shape: tuple[Any, ...], is_flat: bool, made_by: Linear | None) -> None:
        vars(self).update(whole_shape=shape, is_flat=is_flat, made_by=made_by)

    @property
    def shape(self) -> tuple[Any, ...]:
        return (HiddenSize(-1), self.whole_shape[-1]) if self.is_flat else (*self.whole_shape,)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def view(self, *sizes: Any) -> "_Rows":
        *leading, width = sizes[0] if len(sizes) == 1 else sizes
        *hidden, own = self.whole_shape
        is_flat = [type(each) for each in leading] == [int] and leading[0] == -1
        is_whole = list(map(id, leading)) == list(map(id, hidden))
        is_stated = type(own) is _Outputs and type(width) is int and width == own.real_width
        if not ((is_flat or is_whole) and (width is own or is_stated)):
            raise Unproven("mixes rows")
        return _Rows(self.whole_shape, is_flat, self.made_by)

    reshape = view


def _product(x: Any, weight: Any, bias: Any, is_transposed: bool) -> _Rows:
    is_first = type(x) is _Rows and x.made_by is None and (x.is_flat or not is_transposed)
    if not (is_first and type(weight) is _Stored and (bias is None or type(bias) is _Stored)):
        raise Unproven("is no linear layer")
    linear = Linear(weight.stored_at, None if bias is None else bias.stored_at, is_transposed)
    return _Rows((*x.whole_shape[:-1], _Outputs(weight, is_transposed)), x.is_flat, linear)


class _Outputs(_Opaque):
    """A product's width. The code may state it in a `view`, which fails for any other."""

    def __init__(self, weight: _Stored, is_transposed: bool) -> None:
        vars(self).update(real_width=weight.real_sizes[is_transposed])


_STOCK_PRODUCTS: dict[Any, Any] = {
    F.linear: lambda input, weight, bias=None: _product(input, weight, bias, False),
    torch.addmm: lambda input, mat1, mat2: _product(mat1, mat2, input, True),
}
_PRODUCTS = {id(stock): ours for stock, ours in _STOCK_PRODUCTS.items() if is_torchs_own(stock)}


class _LinearSandbox(Sandbox):
    def _admit(self, value: Any, path: str | None = None, label: str = "") -> Any:
        if id(value) in _PRODUCTS:
            return partial(_PRODUCTS[id(value)])
        if is_ordinary(value) and path is not None:
            return _Stored(path, value.shape)
        return super()._admit(value, path, label)

    def _guard_value(self, path: str, value: Any) -> None:
        if is_ordinary(value):
            self.guards.keep_plain(path)
        else:
            super()._guard_value(path, value)


def _forward_if_bare_leaf(module: nn.Module) -> Any:
    return None if has_children(module) else forward_if_bare(module)


def match_linears(
    module: nn.Module, names: Sequence[str], rank: int, guards: Guards
) -> list[Linear] | None:
    """What the submodules of these names compute, if each is a linear layer."""
    sandbox = _LinearSandbox(Trace(torch.device("meta"), None, 1), module, guards)
    x = _Rows(tuple(map(HiddenSize, range(rank))), is_flat=False, made_by=None)
    layers = []
    for name in names:
        forward = _forward_if_bare_leaf(sandbox.at(name))
        guards.keep_answer(name, _forward_if_bare_leaf, forward)
        try:
            y = sandbox.trace_child(name, forward, x)
        except Exception:
            return None
        if type(y) is not _Rows or y.made_by is None or (y.is_flat and rank > 2):
            return None
        layers.append(y.made_by)
    return layers
