"""The backward passes. They call operators only, so that torch.compile can trace them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave._internals.distributed import (
    all_gather_into_tensor,
    all_to_all_single,
    reduce_scatter_tensor,
    wait_tensor,
)
from tilewave._library import ops
from tilewave.distributed._call import Collective

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class Saved(NamedTuple):
    a: Tensor | None  # Only if b needs a gradient.
    b: Tensor | None  # Only if a needs one.
    needs_bias: bool
    b_is_transposed: bool
    group: str
    ranks: int
    bands: int | None


def _start_gather(shard: Tensor, saved: Saved) -> Tensor:
    started: Tensor = all_gather_into_tensor(shard.contiguous(), saved.ranks, saved.group)
    return started


def _finish_gather(started: Tensor, saved: Saved, dim: int) -> Tensor:
    by_rank: Tensor = wait_tensor(started)
    shards = torch.unflatten(by_rank, 0, (saved.ranks, by_rank.shape[0] // saved.ranks))
    dim %= by_rank.ndim
    return shards.movedim(0, dim).flatten(dim, dim + 1)


def _of_a(grad: Tensor, b: Tensor | None) -> Tensor | None:
    if b is None:
        return None
    return torch.mm(grad.flatten(0, -2), b.T).view(*grad.shape[:-1], b.shape[0])


def _of_b_and_bias(
    grad: Tensor, a: Tensor | None, saved: Saved
) -> tuple[Tensor | None, Tensor | None]:
    """From all rows of the local product's gradient, and the same rows of `a`."""
    grad = grad.flatten(0, -2)
    grad_bias = grad.sum(0) if saved.needs_bias else None
    if a is None:
        return None, grad_bias
    a = a.flatten(0, -2)
    # In the weight's own layout, or autograd would copy it.
    return torch.mm(grad.T, a).T if saved.b_is_transposed else torch.mm(a.T, grad), grad_bias


def _local(grad: Tensor, saved: Saved) -> Gradients:
    return _of_a(grad, saved.b), *_of_b_and_bias(grad, saved.a, saved)


def _reduce_scatter(grad: Tensor, saved: Saved, dim: int) -> Gradients:
    if saved.b is None:
        return _local(_finish_gather(_start_gather(grad, saved), saved, dim), saved)
    arguments = (grad, saved.b.T, None, saved.ranks, saved.bands, dim, saved.group)
    if saved.a is None and not saved.needs_bias:
        return ops.all_gather_matmul.default(*arguments), None, None
    grad_a, gathered = ops._all_gather_matmul_and_keep.default(*arguments)
    return grad_a, *_of_b_and_bias(gathered, saved.a, saved)


def _all_gather(grad: Tensor, saved: Saved, dim: int) -> Gradients:
    """Only the shard of `a` was saved, which is the point of sequence parallelism.

    It is gathered again under the product for a's gradient, which is then summed under that for
    b's. Both collectives are the process group's, so they have one order and never compete for the
    SMs left to NCCL.
    """
    if saved.a is None and saved.b is not None:  # No product for b's gradient could hide the sum.
        arguments = (grad, saved.b.T, None, saved.ranks, saved.bands, dim, saved.group)
        return ops.matmul_reduce_scatter.default(*arguments), *_of_b_and_bias(grad, None, saved)
    gathering = None if saved.a is None else _start_gather(saved.a, saved)
    whole = _of_a(grad, saved.b)
    a = None if gathering is None else _finish_gather(gathering, saved, dim)
    if whole is None:
        return None, *_of_b_and_bias(grad, a, saved)
    dim %= whole.ndim
    shares = torch.unflatten(whole, dim, (saved.ranks, whole.shape[dim] // saved.ranks))
    by_rank = shares.movedim(dim, 0).flatten(0, 1).contiguous()
    summing = reduce_scatter_tensor(by_rank, "sum", saved.ranks, saved.group)
    others = _of_b_and_bias(grad, a, saved)
    return wait_tensor(summing), *others


def _all_to_all(
    grad: Tensor, saved: Saved, received: Sequence[int] | None, sent: Sequence[int] | None
) -> Gradients:
    if sent is None:
        received = sent = [grad.shape[0] // saved.ranks] * saved.ranks
    returned = all_to_all_single(grad.contiguous(), sent, received, saved.group)
    return _local(wait_tensor(returned), saved)


# Each takes the result's gradient, what was saved, and its operator's own arguments.
BACKWARD: dict[Collective, Callable[..., Gradients]] = {
    "all_reduce": _local,  # The result is replicated, and so its gradient is.
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "all_gather": _all_gather,
}
