"""The four fused operations, as users call them."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from tilewave._ops.scalars import check_scalars, unboxed
from tilewave.distributed import _ops
from tilewave.distributed._arguments import bands_problem


def _options(
    name: str, group: ProcessGroup | DeviceMesh | None, bands: int | None, *own: object
) -> tuple[object, ...]:
    """An operator's arguments after the tensors. Values are judged later, by all ranks."""
    (bands,) = unboxed(bands)
    if bands is not None and (isinstance(bands, bool) or not isinstance(bands, int)):
        raise TypeError(f"{name}: {bands_problem(bands)}")
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise ValueError(
                f"{name}: group is None, and there is no default process group: call "
                "torch.distributed.init_process_group first"
            )
    elif isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"{name}: group (a DeviceMesh of {group.ndim} dims) must have one dim, as "
                'mesh["tp"] has'
            )
        group = group.get_group()
    elif not isinstance(group, ProcessGroup):
        # To the ranks outside a group, new_group returns an int.
        raise TypeError(
            f"{name}: group ({group!r}) must be a ProcessGroup that this rank belongs to, a 1-D "
            "DeviceMesh or None"
        )
    return group.size(), bands, *unboxed(*own), group.group_name


def matmul_all_reduce(
    a: Tensor,
    b: Tensor,
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    bias: Tensor | None = None,
    bands: int | None = None,
) -> Tensor:
    """Return the sum of every rank's `a @ b`, plus `bias`, as a contiguous [..., n].

    The result is replicated, and its gradient is taken to be: the backward pass communicates
    nothing. All ranks must make the same calls in the same order, and need the same gradients.

    Args:
        a: [..., k], with at least two dims.
        b: [k, n]; `weight.T` for a linear layer.
        group: a process group, a 1-D device mesh, or None for the default group.
        bias: [n], the same on every rank. It is added once, and every rank gets its full gradient.
        bands: overlap in this many bands of rows, or fewer if the rows allow no more. None leaves
            the choice to the planner.

    Raises:
        ValueError: on every rank, if arguments that the ranks have not met before are invalid on
            any of them or differ between them. The group stays usable.
    """
    try:
        return _ops.matmul_all_reduce(a, b, bias, *_options("matmul_all_reduce", group, bands))
    except RuntimeError:
        check_scalars("matmul_all_reduce", TypeError, bands=bands)
        raise


def matmul_reduce_scatter(
    a: Tensor,
    b: Tensor,
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    bias: Tensor | None = None,
    dim: int = 0,
    bands: int | None = None,
) -> Tensor:
    """Return this rank's part, along `dim`, of the sum of every rank's `a @ b`, plus `bias`.

    `dim` is any dim of `a` but the last, and its size must be a multiple of the number of ranks.
    The other arguments and the errors are those of `matmul_all_reduce`.
    """
    options = _options("matmul_reduce_scatter", group, bands, dim)
    try:
        return _ops.matmul_reduce_scatter(a, b, bias, *options)
    except RuntimeError:
        check_scalars("matmul_reduce_scatter", TypeError, dim=dim, bands=bands)
        raise


def all_gather_matmul(
    a: Tensor,
    b: Tensor,
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    bias: Tensor | None = None,
    dim: int = 0,
    bands: int | None = None,
) -> Tensor:
    """Concatenate every rank's `a` along `dim`, and return that `@ b`, plus `bias`.

    `dim` is any dim of `a` but the last. `bias` is this rank's own, as `b` is. Only this rank's `a`
    is saved for the backward pass, which gathers it again. The other arguments and the errors are
    those of `matmul_all_reduce`.
    """
    try:
        return _ops.all_gather_matmul(a, b, bias, *_options("all_gather_matmul", group, bands, dim))
    except RuntimeError:
        check_scalars("all_gather_matmul", TypeError, dim=dim, bands=bands)
        raise


def matmul_all_to_all(
    a: Tensor,
    b: Tensor,
    group: ProcessGroup | DeviceMesh | None = None,
    *,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    bias: Tensor | None = None,
    bands: int | None = None,
) -> Tensor:
    """Split `a @ b + bias` along dim 0, send each rank its part, and return the parts received.

    `bias` is this rank's own, as `b` is. The other arguments and the errors are those of
    `matmul_all_reduce`.

    Args:
        output_split_sizes: how much of dim 0 comes from each rank. Zeros are allowed.
        input_split_sizes: how much goes to each rank. Give both, or neither for equal parts. They
            and the size of dim 0 may change at every call, and only the first call checks that the
            ranks' sizes match each other.
    """
    for name, sizes in (("output", output_split_sizes), ("input", input_split_sizes)):
        if sizes is not None and not isinstance(sizes, (list, tuple)):
            raise TypeError(
                f"matmul_all_to_all: {name}_split_sizes (a {type(sizes).__name__}) must be a list "
                "or a tuple of ints, or None"
            )
    splits = [
        None if sizes is None else unboxed(*sizes)
        for sizes in (output_split_sizes, input_split_sizes)
    ]
    options = _options("matmul_all_to_all", group, bands, *splits)
    try:
        return _ops.matmul_all_to_all(a, b, bias, *options)
    except RuntimeError:
        check_scalars(
            "matmul_all_to_all",
            TypeError,
            bands=bands,
            output_split_sizes=output_split_sizes,
            input_split_sizes=input_split_sizes,
        )
        raise
