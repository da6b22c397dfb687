"""PyTorch's tensor-parallel styles, with a linear layer's product and collective fused.

Parameters and the hooks around the layer stay PyTorch's. The layer's forward is replaced by one
that chooses at each call, from facts that are the same on every rank.
"""

# PyTorch's styles have few annotations.
# mypy: allow-untyped-calls

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import style

from tilewave._internals.distributed import prepare_input, prepare_output
from tilewave._ops.scalars import unboxed
from tilewave.distributed import _pending
from tilewave.distributed._arguments import bands_problem
from tilewave.distributed._functions import (
    all_gather_matmul,
    matmul_all_reduce,
    matmul_reduce_scatter,
)
from tilewave.distributed._ops import check_shard

# torch 2.11 cannot trace an uneven gather of a symbolic length. 2.16 can, and must: it has no guard
# on a DTensor's length once that is a constant, and would run the graph for other lengths too.
_MUST_FIX_UNEVEN_LENGTHS = torch.__version__.startswith("2.11.")


def _guard_if_compiling() -> None:
    if torch.compiler.is_compiling():  # The import loads Dynamo, which eager code is spared.
        from tilewave.distributed._guards import guard_on_whole_lengths

        guard_on_whole_lengths()


def _checked(name: str, bands: int | None) -> int | None:
    value: int | None = unboxed(bands)[0]
    if (problem := bands_problem(value)) is not None:
        raise ValueError(f"{name}: {problem}")
    return value


def _is_plain_linear(module: nn.Module, mesh: DeviceMesh) -> bool:
    """A forward or a tensor type of someone else's, as for quantisation, must not be bypassed."""
    return (
        type(module).forward is nn.Linear.forward
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
        and mesh.ndim == 1
    )


def _even_dim(placement: Placement, tensor: Tensor, mesh: DeviceMesh) -> int | None:
    """The dim of `tensor` that `placement` cuts into equal shards, if it does."""
    if not isinstance(placement, Shard) or not -tensor.ndim <= placement.dim < tensor.ndim:
        return None
    dim = placement.dim % tensor.ndim
    return dim if tensor.shape[dim] % mesh.size() == 0 else None


def _sharded_dim(tensor: Tensor, mesh: DeviceMesh) -> int | None:
    if not isinstance(tensor, DTensor) or tensor.device_mesh != mesh:
        return None
    return _even_dim(tensor.placements[0], tensor, mesh)


def _local(tensor: Any) -> Any:
    return None if tensor is None else tensor.to_local()


def _gathered_dim(layer: nn.Linear, x: Tensor, mesh: DeviceMesh) -> int | None:
    """The dim along which a column-wise layer gathers `x`; None if PyTorch is to do the work."""
    dim = _sharded_dim(x, mesh)
    if dim is None or dim == x.ndim - 1 or _sharded_dim(layer.weight, mesh) != 0:
        return None
    return dim


def _length_dim(placement: Placement, x: DTensor, mesh: DeviceMesh) -> int | None:
    """The dim of `x` that `placement` cuts, evenly or not, unless it holds a layer's features."""
    if not isinstance(placement, Shard) or mesh.ndim != 1 or x.device_mesh != mesh:
        return None
    dim = placement.dim % x.ndim
    return None if dim == x.ndim - 1 and x.is_floating_point() else dim


def _contiguous(gathered: Tensor) -> Tensor:
    """PyTorch pads uneven shards, and takes the slice that it then makes to be contiguous."""
    return gathered.clone(memory_format=torch.contiguous_format)


class _ContiguousGradient(torch.autograd.Function):
    """For the input of an uneven scatter, whose gradient is gathered."""

    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return _contiguous(grad)


def _unfused_input(
    layouts: tuple[Placement],
    desired: tuple[Placement],
    layer: nn.Module,
    inputs: tuple[Tensor, ...],
    mesh: DeviceMesh,
) -> Any:
    """PyTorch's hook, made safe for a length that the ranks do not divide."""
    x = inputs[0]
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, layouts, run_check=False)
    dim = _length_dim(x.placements[0], x, mesh)
    if dim is not None and x.shape[dim] % mesh.size() != 0:
        if _MUST_FIX_UNEVEN_LENGTHS:
            operator.index(x.shape[dim])
        _guard_if_compiling()
        return _contiguous(x.redistribute(placements=desired))
    _guard_if_compiling()
    if dim is not None:  # The whole length may be a guess from this rank's alone.
        shard = check_shard(x.to_local(), dim, None, mesh.get_group().group_name)
        if torch.compiler.is_compiling():  # The gather must follow the check in the graph too.
            x = DTensor.from_local(shard, mesh, x.placements, run_check=False)
    return prepare_input(layouts, desired, layer, (x,), mesh)


def _output(
    layouts: tuple[Placement], is_local: bool, layer: nn.Module, out: DTensor, mesh: DeviceMesh
) -> Any:
    """PyTorch's hook, made safe likewise."""
    dim = _length_dim(layouts[0], out, mesh)
    if dim is None or out.shape[dim] % mesh.size() == 0:
        return prepare_output(layouts, is_local, layer, out, mesh)
    if isinstance(layer, nn.Embedding) and out.placements[0].is_partial():
        # In a trace, torch 2.16 loses the mask of this sum at the next operator, so it comes first.
        out = out.redistribute(placements=(Replicate(),))
    out = _ContiguousGradient.apply(out).redistribute(placements=layouts, async_op=True)
    if not is_local:
        return out
    return check_shard(out.to_local(), dim, out.shape[dim], mesh.get_group().group_name)


class _ReplicatedInput(torch.autograd.Function):
    """A column-wise layer's product, whose input's gradient overlaps its sum over the ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mesh: DeviceMesh,
        bands: int | None,
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.mesh, ctx.bands = mesh, bands
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors  # Under autocast, the gradient has the lower precision.
        grad_x = matmul_all_reduce(grad, weight.to(grad.dtype), ctx.mesh, bands=ctx.bands)
        rows = grad.flatten(0, -2)
        grad_weight = None if x is None else rows.T @ x.flatten(0, -2).to(grad.dtype)
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None


def _colwise_input(
    layouts: tuple[Placement], layer: nn.Linear, inputs: tuple[Tensor, ...], mesh: DeviceMesh
) -> Any:
    x = inputs[0]
    if not isinstance(x, DTensor):
        # A DTensor's gradient may stay partial, for one sum over all the layers that share it.
        sums_here = layouts[0].is_replicate() and x.requires_grad and x.ndim > 1
        if sums_here and _sharded_dim(layer.weight, mesh) == 0:
            return x
        x = DTensor.from_local(x, mesh, layouts, run_check=False)
    if _gathered_dim(layer, x, mesh) is not None:
        _guard_if_compiling()
        return x
    return _unfused_input(layouts, (Replicate(),), layer, (x,), mesh)


def _colwise_forward(layer: nn.Linear, mesh: DeviceMesh, bands: int | None, x: Tensor) -> Tensor:
    if not isinstance(x, DTensor):
        out = _ReplicatedInput.apply(x, _local(layer.weight), _local(layer.bias), mesh, bands)
    elif (dim := _gathered_dim(layer, x, mesh)) is not None:
        a, b, bias = _local(x), _local(layer.weight).T, _local(layer.bias)
        out = all_gather_matmul(a, b, mesh, bias=bias, dim=dim, bands=bands)
    elif torch.compiler.is_compiling() or _sharded_dim(layer.weight, mesh) != 0:
        return nn.functional.linear(x, layer.weight, layer.bias)
    else:
        return _pending.linear(x, layer.weight, layer.bias)
    return DTensor.from_local(out, mesh, (Shard(x.ndim - 1),), run_check=False)


def _rowwise_forward(
    layer: nn.Linear, mesh: DeviceMesh, layout: Placement, bands: int | None, x: Tensor
) -> Tensor:
    last = x.ndim - 1
    dim = _even_dim(layout, x, mesh)  # The output has x's sizes in all dims but the last.
    if not (
        last > 0
        and (layout.is_replicate() or (dim is not None and dim != last))
        and _sharded_dim(x, mesh) == last
        and _sharded_dim(layer.weight, mesh) == 1
    ):
        return nn.functional.linear(x, layer.weight, layer.bias)
    a, b, bias = _local(x), _local(layer.weight).T, _local(layer.bias)
    if dim is None:
        out = matmul_all_reduce(a, b, mesh, bias=bias, bands=bands)
    else:
        out = matmul_reduce_scatter(a, b, mesh, bias=bias, dim=dim, bands=bands)
    return DTensor.from_local(out, mesh, (layout,), run_check=False)


class ColwiseParallel(style.ColwiseParallel):
    """PyTorch's style, in which a linear layer with sharded rows runs `all_gather_matmul`.

    That is sequence parallelism: `input_layouts` shards any dim but the last. With a replicated
    local input, the backward pass runs `matmul_all_reduce`. Embeddings, uneven shards and other
    placements take PyTorch's collectives. `bands` is as for those functions.
    """

    _prepare_input_fn = staticmethod(_unfused_input)
    _prepare_output_fn = staticmethod(_output)

    def __init__(self, *, bands: int | None = None, **layouts: Any) -> None:
        super().__init__(**layouts)
        self.bands = _checked("ColwiseParallel", bands)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not _is_plain_linear(module, device_mesh):
            return super()._apply(module, device_mesh)
        assert isinstance(module, nn.Linear)
        distribute_module(
            module,
            device_mesh,
            self._partition_linear_fn,
            partial(_colwise_input, self.input_layouts),
            partial(self._prepare_output_fn, self.output_layouts, self.use_local_output),
        )
        forward = partial(_colwise_forward, module, device_mesh, self.bands)
        module.forward = forward  # type: ignore[method-assign]
        return module


class RowwiseParallel(style.RowwiseParallel):
    """PyTorch's style, in which a linear layer's product overlaps the sum that follows it.

    A replicated output runs `matmul_all_reduce`, and one that is sharded in any dim but the last
    `matmul_reduce_scatter`. Embeddings, uneven shards and other placements take PyTorch's
    collectives. `bands` is as for those functions.
    """

    _prepare_input_fn = staticmethod(_unfused_input)
    _prepare_output_fn = staticmethod(_output)

    def __init__(self, *, bands: int | None = None, **layouts: Any) -> None:
        super().__init__(**layouts)
        self.bands = _checked("RowwiseParallel", bands)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        is_fused = _is_plain_linear(module, device_mesh)
        super()._apply(module, device_mesh)
        if is_fused:
            assert isinstance(module, nn.Linear)
            layout = self.output_layouts[0]
            forward = partial(_rowwise_forward, module, device_mesh, layout, self.bands)
            module.forward = forward  # type: ignore[method-assign]
        return module
