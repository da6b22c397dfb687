"""The fused operations as operators: their kernels, shapes, autograd and autocast.

The kernels are registered by hand: torch.library's wrappers cost more than a small GEMM's launch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewave._flop_counter import count_in_flop_counter
from tilewave._internals import distributed as internals
from tilewave._library import ops
from tilewave._meter.formulas import set_formula
from tilewave._untraced import outside_dynamo
from tilewave.distributed import _paths
from tilewave.distributed._agreement import agree, agree_on_shard
from tilewave.distributed._arguments import NAMES, Arguments, find_problem
from tilewave.distributed._call import Call, Collective, Result
from tilewave.distributed._gradients import BACKWARD, Saved
from tilewave.distributed._group import group_named
from tilewave.distributed._lengths import note_uneven_scatter, warn_of_uneven_scatter

# The group's name gives `ranks` too, but the compiler's caches know a graph only by its arguments.
# It comes last, where Inductor looks for it.
_COMMON = "Tensor a, Tensor b, Tensor? bias, int ranks, int? bands"
_OWN: dict[Collective, str] = {
    "all_reduce": "",
    "reduce_scatter": ", int dim",
    "all_to_all": ", SymInt[]? output_split_sizes, SymInt[]? input_split_sizes",
    "all_gather": ", int dim",
}

_library: Any = torch.library.Library("tilewave", "FRAGMENT")  # type: ignore[no-untyped-call]


def _parse(collective: Collective, inputs: tuple[Any, ...]) -> tuple[str, Arguments]:
    a, b, bias, ranks, bands, *own, group = inputs
    if collective == "all_to_all":
        return group, Arguments(collective, a, b, bias, ranks, bands, 0, *own)
    return group, Arguments(collective, a, b, bias, ranks, bands, *own)


def _in_rows(sizes: Sequence[int] | None, a: Tensor) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    rows_each = math.prod(a.shape[1:-1])
    return tuple([size * rows_each for size in sizes])


def _run(group_name: str, arguments: Arguments, keep_gathered: bool) -> Result:
    group = group_named(group_name)
    agree(group, arguments)
    collective, a, b, bias, _, bands, dim, received, sent = arguments
    call = Call(
        collective,
        a if a.ndim == 2 else a.flatten(0, -2),
        b,
        bias,
        math.prod(a.shape[:dim]) if dim else 1,
        _in_rows(sent, a),
        _in_rows(received, a),
        bands,
        keep_gathered,
    )
    return _paths.run(group, call)


def _shaped(matrix: Tensor, arguments: Arguments) -> Tensor:
    if arguments.a.ndim == 2 and not internals.is_view(matrix):
        return matrix
    # Autograd would not let the caller change an ordinary view in place.
    shaped: Tensor = internals.unsafe_view(matrix, arguments.out_shape())
    return shaped


@outside_dynamo
def _kernel(collective: Collective, *inputs: Any) -> Tensor:
    group, arguments = _parse(collective, inputs)
    return _shaped(_run(group, arguments, False).out, arguments)


@outside_dynamo
def _kernel_that_keeps(*inputs: Any) -> list[Tensor | None]:
    group, arguments = _parse("all_gather", inputs)
    out, gathered = _run(group, arguments, True)
    return [_shaped(out, arguments), gathered]


def _fake(collective: Collective, *inputs: Any) -> Tensor:
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    _, arguments = _parse(collective, inputs)
    if (problem := find_problem(arguments, guard_or_false)) is not None:
        raise ValueError(f"{NAMES[collective]}: {problem}")
    return arguments.a.new_empty(arguments.out_shape())


def _fake_that_keeps(a: Tensor, *others: Any) -> list[Tensor]:
    out = _fake("all_gather", a, *others)
    return [out, a.new_empty((math.prod(out.shape[:-1]), a.shape[-1]))]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, rest: Any) -> Any:
        op, ctx.collective, ctx.options = rest
        with internals.below_autograd():
            out = op(a, b, bias, *ctx.options)
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.b_is_transposed = b.stride(0) == 1 and b.stride(1) != 1
        return out

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{NAMES[ctx.collective]} has no second derivative: create_graph must be False"
            )
        a, b = ctx.saved_tensors
        ranks, bands, *own, group = ctx.options
        saved = Saved(a, b, ctx.needs_input_grad[2], ctx.b_is_transposed, group, ranks, bands)
        return *BACKWARD[ctx.collective](grad, saved, *own), None


@outside_dynamo
def _autograd(
    op: Any, collective: Collective, a: Tensor, b: Tensor, bias: Tensor | None, *options: Any
) -> Any:
    if a is None or b is None:
        raise TypeError(f"{NAMES[collective]}: a and b must be tensors, not None")
    if internals.forward_ad_level() >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None  # type: ignore[no-untyped-call]
        for t in (a, b, bias)
    ):
        raise NotImplementedError(f"{NAMES[collective]} has no forward-mode derivative")
    if torch.is_grad_enabled() and (
        a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Fused.apply(a, b, bias, (op, collective, options))  # type: ignore[no-untyped-call]
    with internals.below_autograd():
        return op(a, b, bias, *options)


@outside_dynamo
def _autocast(op: Any, device_type: str, keys: Any, *inputs: Any) -> Any:
    """As for torch.mm. torch.library's own rule casts to one fixed dtype."""
    dtype = torch.get_autocast_dtype(device_type)
    operands = [
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in inputs[:3]
    ]
    with internals.excluding_keys(keys):
        return op(*operands, *inputs[3:])


def _flops(collective: Collective, a: Tensor, b: Tensor, *others: Any) -> int:
    """Of this rank's product. The meter would also count the products that the planner times."""
    _, arguments = _parse(collective, (a, b, *others))
    return 2 * a.numel() * b.shape[-1] * (arguments.ranks if collective == "all_gather" else 1)


def _count(op: Any, collective: Collective) -> None:
    set_formula(op, partial(_flops, collective))
    count_in_flop_counter({op: partial(_flops, collective)})


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(ops, name).default

    def traced(*inputs: Any) -> Any:
        internals.declare_collective(op)
        return fake(*inputs)

    torch.library.register_fake(op, traced, lib=_library)
    return op


def _define_fused(collective: Collective) -> Callable[..., Tensor]:
    name, schema = NAMES[collective], f"({_COMMON}{_OWN[collective]}, str group) -> Tensor"
    op: Callable[..., Tensor] = _define(
        name, schema, partial(_kernel, collective), partial(_fake, collective)
    )
    _count(op, collective)
    _library.impl(name, partial(_autograd, op, collective), "Autograd")
    for device_type, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
        keys = internals.DispatchKeySet(getattr(internals.DispatchKey, key))
        _library.impl(name, partial(_autocast, op, device_type, keys), key)
    return op


matmul_all_reduce = _define_fused("all_reduce")
matmul_reduce_scatter = _define_fused("reduce_scatter")
matmul_all_to_all = _define_fused("all_to_all")
all_gather_matmul = _define_fused("all_gather")
# For reduce-scatter's backward pass: also returns all of a, as [rows, k].
_keeping = _define(
    "_all_gather_matmul_and_keep",
    f"({_COMMON}, int dim, str group) -> Tensor[]",
    _kernel_that_keeps,
    _fake_that_keeps,
)
_count(_keeping, "all_gather")


@outside_dynamo
def _check_shard(shard: Tensor, dim: int, scattered: int | None, group: str) -> Tensor:
    if scattered is None:
        agree_on_shard(group_named(group), shard, dim)
    else:
        note_uneven_scatter(group_named(group), scattered, dim)
    return shard


def _fake_check_shard(shard: Tensor, dim: int, scattered: int | None, group: str) -> Tensor:
    if isinstance(scattered, int):  # The trace may fail on the unequal lengths, and never run.
        warn_of_uneven_scatter(group_named(group), scattered, dim)
    return shard.new_empty(shard.shape)


# It returns a copy, which keeps its place in a graph between the layers that make and use `shard`.
_checking = _define(
    "_check_shard",
    "(Tensor shard, int dim, SymInt? scattered, str group) -> Tensor",
    lambda *inputs: _check_shard(*inputs).clone(memory_format=torch.contiguous_format),
    _fake_check_shard,
)
torch.library.register_autograd(_checking, lambda _, grad: (grad, None, None, None), lib=_library)


def check_shard(shard: Tensor, dim: int, scattered: int | None, group: str) -> Tensor:
    """Pass on a shard that PyTorch will gather, or has cut from the uneven length `scattered`."""
    check = _checking if torch.compiler.is_compiling() else _check_shard
    return check(shard, dim, scattered, group)
