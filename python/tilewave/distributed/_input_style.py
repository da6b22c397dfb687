"""PyTorch's style for a module's inputs, with the gather overlapped for the layers that follow."""

# PyTorch's styles have few annotations.
# mypy: allow-untyped-calls

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import style

from tilewave.distributed import _siblings
from tilewave.distributed._styles import _checked, _gathered_dim, _unfused_input


def _gather(
    module: nn.Module, x: DTensor, names: Sequence[str] | None, bands: int | None, mesh: DeviceMesh
) -> Any:
    layers = [
        layer
        for name, layer in module.named_children()
        if (names is None or name in names)
        and isinstance(layer, nn.Linear)
        and getattr(layer, _siblings.CAN_SHARE, False)
        and layer.in_features == x.shape[-1]
        and _gathered_dim(layer, x, mesh) is not None
        and _siblings.has_dtype_for(layer, x)
    ]
    if not layers or (dim := _gathered_dim(layers[0], x, mesh)) is None or x.numel() == 0:
        return _unfused_input(x.placements, (Replicate(),), module, (x,), mesh)  # type: ignore[arg-type]
    return _siblings.gather_for(layers, x, dim, bands)


def _hook(
    slot: int | str,
    names: Sequence[str] | None,
    bands: int | None,
    mesh: DeviceMesh,
    module: nn.Module,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(slot, int):
        gathered = _gather(module, inputs[slot], names, bands, mesh)
        return (*inputs[:slot], gathered, *inputs[slot + 1 :]), keywords
    if slot not in keywords:
        return inputs, keywords
    return inputs, {**keywords, slot: _gather(module, keywords[slot], names, bands, mesh)}


class PrepareModuleInput(style.PrepareModuleInput):
    """PyTorch's style, in which the layers that read a gathered input share one overlapped gather.

    It serves the first input that goes from `Shard` to `Replicate`. The module gets the same
    replicated DTensor as from PyTorch's style. Other inputs, uneven shards and
    `use_local_output=True` take PyTorch's collectives.

    Args:
        layers: the names of the module's children that read that input. By default, all linear
            ones that have tilewave's `ColwiseParallel` and the input's width.
        bands: as for `all_gather_matmul`.
    """

    def __init__(
        self, *, layers: Sequence[str] | None = None, bands: int | None = None, **layouts: Any
    ) -> None:
        super().__init__(**layouts)
        if isinstance(layers, str):
            raise TypeError(f"PrepareModuleInput: layers ({layers!r}) must be a list of names")
        self.layers = None if layers is None else tuple(layers)
        self.bands = _checked("PrepareModuleInput", bands)

    def _gathered_slot(self) -> int | str | None:
        given: dict[Any, Any] = dict(enumerate(self.input_layouts or ())) | self.input_kwarg_layouts
        desired: dict[Any, Any] = dict(enumerate(self.desired_input_layouts or ()))
        desired |= self.desired_input_kwarg_layouts
        slots = (s for s in given if isinstance(given[s], Shard) and desired.get(s) == Replicate())
        return next(slots, None)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if unknown := sorted(
            {*(self.layers or ())} - {name for name, _ in module.named_children()}
        ):
            raise ValueError(
                f"PrepareModuleInput: layers names {unknown}, which are not children of "
                f"{type(module).__name__}"
            )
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
        torch.compiler.allow_in_graph(_siblings.unless_changed)
        hook = partial(_hook, slot, self.layers, self.bands, device_mesh)
        module.register_forward_pre_hook(hook, with_kwargs=True)
        return module
