"""One gather for all the column-wise layers of a module that read the same input.

The products are made when the module is entered, and travel on the gathered input. A layer that is
then called with that very tensor takes its product from there.
"""

# PyTorch's DTensor has few annotations.
# mypy: allow-untyped-calls

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tilewave._internals.attention import version_of
from tilewave._internals.distributed import saved_tensors_hooks
from tilewave._library import ops
from tilewave.distributed._gradients import Saved, of_gathered_products

# Attributes: of a layer whose forward calls `linear` below, and of a gathered input.
CAN_SHARE, _PRODUCTS = "tilewave_can_share_a_gather", "tilewave_products"


class _LocalPart(torch.autograd.Function):
    """`to_local`, but a layer whose product is never taken gets no gradient instead of zeros."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout = parameter.device_mesh, parameter.placements
        return parameter.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else DTensor.from_local(grad, *ctx.layout, run_check=False)


class _GatheredProducts(torch.autograd.Function):
    """Gives the gathered rows and each product. `operands` is every b, and then every bias."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, options: tuple[int, int, int | None, int, str], *operands: Any
    ) -> tuple[Tensor, ...]:
        _, ranks, bands, dim, group = ctx.options = options
        bs, biases = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        first, gathered = ops._all_gather_matmul_and_keep.default(
            a, bs[0], biases[0], ranks, bands, dim, group
        )
        whole = gathered.view(*first.shape[:-1], -1)
        others = [
            nn.functional.linear(whole, b.T, bias)
            for b, bias in zip(bs[1:], biases[1:], strict=True)
        ]
        ctx.save_for_backward(a, *bs)
        ctx.needs = [t is not None and t.requires_grad for t in (a, *operands)]
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return gathered, first, *others

    @staticmethod
    def backward(ctx: Any, grad_gathered: Tensor | None, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "PrepareModuleInput has no second derivative: create_graph must be False"
            )
        a, *bs = ctx.saved_tensors
        rank, ranks, _, dim, group = ctx.options
        needs_a, needs_b, needs_bias = ctx.needs[0], ctx.needs[1:], ctx.needs[1 + len(bs) :]
        used = [at for at, grad in enumerate(grads) if grad is not None]
        saved = [
            Saved(
                a if needs_b[at] else None,
                bs[at] if needs_a else None,
                needs_bias[at],
                True,
                group,
                ranks,
                None,
            )
            for at in used
        ]
        grad_a, others = None, {}
        if used:
            grad_a, pairs = of_gathered_products([g for g in grads if g is not None], saved, dim)
            others = dict(zip(used, pairs, strict=True))
        if needs_a and grad_gathered is not None:  # From other uses, and the same on every rank.
            own = grad_gathered.view(*a.shape[:dim], ranks, *a.shape[dim:]).select(dim, rank)
            grad_a = own if grad_a is None else grad_a + own
        by_layer = [others.get(at, (None, None)) for at in range(len(bs))]
        return grad_a, None, *(b for b, _ in by_layer), *(c for _, c in by_layer)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def has_dtype_for(layer: nn.Linear, x: Tensor) -> bool:
    """Whether the layer multiplies `x` as it is. The module must not get a rounded copy of it."""
    dtype = _autocast_dtype(x)
    if dtype is None or layer.weight.dtype == torch.float64:
        dtype = layer.weight.dtype
    return x.dtype == dtype


def _conditions(x: Tensor, layer: nn.Linear) -> tuple[object, ...]:
    """What a product depends on besides its operands' identity."""
    modes = torch.is_grad_enabled(), _autocast_dtype(x)
    if torch.compiler.is_compiling():
        return modes
    # Inside a checkpoint, the layer must save what it will save again when it is recomputed.
    return *modes, saved_tensors_hooks(), version_of(layer.weight), version_of(layer.bias)


def _replicated(local: Tensor, mesh: DeviceMesh) -> DTensor:
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(
            False
        ):  # Or it would have no version, and hide a change in place.
            return _replicated(local, mesh)
    return DTensor.from_local(local, mesh, (Replicate(),), run_check=False)


def gather_for(layers: Sequence[nn.Linear], x: DTensor, dim: int, bands: int | None) -> DTensor:
    """`x` replicated. Its gather overlaps the product of the widest layer."""
    mesh = x.device_mesh

    def local(tensor: Any) -> Any:
        if tensor is None:
            return None
        is_traced = torch.compiler.is_compiling()  # A trace gives every output a gradient anyway.
        return (tensor.to_local() if is_traced else _LocalPart.apply(tensor)).to(x.dtype)

    layers = sorted(layers, key=lambda layer: -layer.out_features)
    options = mesh.get_local_rank(), mesh.size(), bands, dim, mesh.get_group().group_name
    gathered, *products = _GatheredProducts.apply(
        x.to_local(),
        options,
        *(local(layer.weight).T for layer in layers),
        *(local(layer.bias) for layer in layers),
    )
    whole = _replicated(gathered.view(x.shape), mesh)
    made = [
        (layer.weight, layer.bias, _conditions(x, layer), product)
        for layer, product in zip(layers, products, strict=True)
    ]
    setattr(whole, _PRODUCTS, made)
    return whole


def unless_changed(x: Tensor, product: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`product`, or a new one if `x` has been changed in place since it was gathered.

    Dynamo cannot branch on a tensor's version, so it puts this call in its graph as it is.
    """
    return product if version_of(x) == 0 else nn.functional.linear(x, weight, bias)


def linear(layer: nn.Linear, x: DTensor) -> Tensor:
    """The layer's output. A product serves once, since its taker may change it."""
    made = getattr(x, _PRODUCTS, ())
    for at, (weight, bias, conditions, product) in enumerate(made):
        if weight is layer.weight and bias is layer.bias and conditions == _conditions(x, layer):
            setattr(x, _PRODUCTS, made[:at] + made[at + 1 :])
            out = DTensor.from_local(product, x.device_mesh, (Shard(x.ndim - 1),), run_check=False)
            return unless_changed(x, out, weight, bias)
    return nn.functional.linear(x, layer.weight, layer.bias)
