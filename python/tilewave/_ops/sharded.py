"""Attention on DTensors. With batch or heads sharded, each rank attends with its own shards."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

_HEADS = -3


def _sharded_dims(query: DTensor) -> list[int | None]:
    """For each dimension of the mesh, the dimension that it shards, counted from the end."""
    return [p.dim - query.ndim if isinstance(p, Shard) else None for p in query.placements]


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if -dim <= tensor.ndim else 1


def _splits_like_query(tensor: Tensor, query: DTensor, grouped: bool) -> bool:
    if not isinstance(tensor, DTensor) or tensor.device_mesh != query.device_mesh:
        return False
    dims = _sharded_dims(query)
    for dim in dims:
        if dim is None or (tensor is not query and _size(tensor, dim) == 1):
            continue
        shards = math.prod([query.device_mesh.size(i) for i, d in enumerate(dims) if d == dim])
        size, whole = tensor.size(dim), query.size(dim)
        fits = size == whole or (grouped and dim == _HEADS and size != 0 and whole % size == 0)
        if dim > _HEADS or not fits or size % shards != 0:
            return False
    return tensor.ndim <= query.ndim


def is_local(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Whether `query` is evenly sharded in its batch and heads alone, and the others can be too."""
    return (
        isinstance(query, DTensor)
        and all(type(p) in (Shard, Replicate) for p in query.placements)
        and all(_splits_like_query(t, query, grouped) for t in (query, key, value))
        and (mask is None or _splits_like_query(mask, query, grouped=False))
    )


def _local_part(tensor: Tensor, query: DTensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    placements: list[Placement] = []
    of_gradient: list[Placement] = []
    for dim in _sharded_dims(query):
        if dim is None:
            placements.append(Replicate())
            of_gradient.append(Replicate())
        elif _size(tensor, dim) == 1:
            # Every rank reads all of what is broadcast, and adds a share to its gradient.
            placements.append(Replicate())
            of_gradient.append(Partial())
        else:
            placements.append(Shard(tensor.ndim + dim))
            of_gradient.append(Shard(tensor.ndim + dim))
    return tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)


def attend_locally(attention: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> Tensor:
    """Run `attention` on this rank's parts of a query, key, value and mask that `is_local`."""
    query = inputs[0]
    assert isinstance(query, DTensor)
    out = attention(*[None if t is None else _local_part(t, query) for t in inputs])
    return DTensor.from_local(out, query.device_mesh, query.placements)


def attend_locally_with_sinks(
    attention: Callable[..., tuple[Tensor, Tensor]],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    sinks: Tensor | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same for `tilewave.attention`, which has no function of PyTorch's to leave a call to."""
    query = inputs[0]
    if sinks is not None and sinks.ndim != 1:
        raise ValueError(f"attention: sinks has shape {list(sinks.shape)}, but must be [heads]")
    per_head = None if sinks is None else sinks[:, None, None]
    if not is_local(*inputs, grouped=True) or not (
        per_head is None or is_local(*inputs[:3], per_head, grouped=True)
    ):
        raise ValueError(
            "attention: with a DTensor, all of q, k, v, mask and sinks must be DTensors on one "
            "mesh, and q replicated or sharded over a batch or heads that all can split evenly"
        )
    assert isinstance(query, DTensor)
    out, lse = attention(
        *[None if t is None else _local_part(t, query) for t in inputs],
        None if per_head is None else _local_part(per_head, query).flatten(),
    )
    out = DTensor.from_local(out, query.device_mesh, query.placements)
    if not return_lse:
        return out
    return out, DTensor.from_local(lse, query.device_mesh, query.placements)
