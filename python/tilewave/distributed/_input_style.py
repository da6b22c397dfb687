"""PyTorch's style for a module's inputs, with the gather overlapped for the layers that follow."""

# PyTorch's styles have few annotations.
# mypy: allow-untyped-calls

import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import style

from tilewave._internals.distributed import local_of
from tilewave.distributed._ops import check_shard
from tilewave.distributed._pending import gather_later
from tilewave.distributed._styles import _checked, _sharded_dim, _unfused_input


def _has_values(x: DTensor) -> bool:
    """In an ordinary tensor, and not in a fake or quantised one."""
    return type(local_of(x)) is torch.Tensor and not x.is_meta and x.numel() > 0


def _gather(module: nn.Module, x: DTensor, bands: int | None, mesh: DeviceMesh) -> Any:
    dim = _sharded_dim(x, mesh)
    if torch.compiler.is_compiling() or dim is None or dim == x.ndim - 1 or not _has_values(x):
        return _unfused_input(x.placements, (Replicate(),), module, (x,), mesh)  # type: ignore[arg-type]
    check_shard(x.to_local(), dim, None, mesh.get_group().group_name)
    return gather_later(x, dim, bands)


def _hook(
    slot: int | str,
    bands: int | None,
    mesh: DeviceMesh,
    module: nn.Module,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(slot, int):
        gathered = _gather(module, inputs[slot], bands, mesh)
        return (*inputs[:slot], gathered, *inputs[slot + 1 :]), keywords
    if slot not in keywords:
        return inputs, keywords
    return inputs, {**keywords, slot: _gather(module, keywords[slot], bands, mesh)}


class PrepareModuleInput(style.PrepareModuleInput):
    """PyTorch's style, in which the layers that read a gathered input share one overlapped gather.

    It serves the first input that goes from `Shard` to `Replicate`. The module gets a replicated
    DTensor, as from PyTorch's style, which is gathered when it is first read: under the product, if
    the reader is a layer with tilewave's `ColwiseParallel`. All ranks must have the same first
    reader. Other inputs, uneven shards, `use_local_output=True` and compiled code take PyTorch's
    collectives, and so does the backward pass. `bands` is as for `all_gather_matmul`.
    """

    def __init__(self, *, bands: int | None = None, **layouts: Any) -> None:
        super().__init__(**layouts)
        self.bands = _checked("PrepareModuleInput", bands)

    def _gathered_slot(self) -> int | str | None:
        given: dict[Any, Any] = dict(enumerate(self.input_layouts or ())) | self.input_kwarg_layouts
        desired: dict[Any, Any] = dict(enumerate(self.desired_input_layouts or ()))
        desired |= self.desired_input_kwarg_layouts
        slots = (s for s in given if isinstance(given[s], Shard) and desired.get(s) == Replicate())
        return next(slots, None)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        slot = self._gathered_slot()
        if slot is None or self.use_local_output or device_mesh.ndim != 1:
            return super()._apply(module, device_mesh)

        # PyTorch's hook still prepares every input, but leaves this one sharded.
        theirs: Any = copy.copy(self)
        if isinstance(slot, int):
            desired = theirs.desired_input_layouts
            theirs.desired_input_layouts = (*desired[:slot], None, *desired[slot + 1 :])
        else:
            theirs.desired_input_kwarg_layouts = theirs.desired_input_kwarg_layouts | {slot: None}
        style.PrepareModuleInput._apply(theirs, module, device_mesh)
        hook = partial(_hook, slot, self.bands, device_mesh)
        module.register_forward_pre_hook(hook, with_kwargs=True)
        return module
