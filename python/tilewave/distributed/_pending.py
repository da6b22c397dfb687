"""A gather that waits for its first reader, so that a linear layer's product can overlap it.

It all happens below autograd and DTensor, in the local tensor of a replicated one. They see the
operators that they would see after PyTorch's gather, and so record the same backward pass.
"""

# PyTorch's DTensor has few annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from tilewave._internals.attention import tree_map_only
from tilewave._internals.compiler import is_dynamo_at_work
from tilewave._internals.distributed import local_of, make_wrapper, replicated, unsafe_view
from tilewave._library import ops
from tilewave._untraced import outside_dynamo

aten = torch.ops.aten


class _Gather:
    """It runs once, alone or under a product."""

    def __init__(self, x: DTensor, dim: int, bands: int | None) -> None:
        self.in_layer = False  # Then all ranks are about to multiply by weights of one shape.
        self.whole: Tensor | None = None
        self._shards: Any = x.clone()  # Its owner may change `x` meanwhile.
        self._dim, self._bands, self._device = dim, bands, local_of(x).device
        self._stream, self._is_inference = self._current_stream(), torch.is_inference_mode_enabled()

    def _current_stream(self) -> Any:
        return torch.get_device_module(self._device).current_stream(self._device)

    @contextmanager
    def mode_of_its_input(self) -> Iterator[None]:
        """A training step could not save what a first reader in inference mode has made."""
        with torch.inference_mode(self._is_inference), torch.no_grad():
            yield

    def _keep(self, whole: Tensor) -> None:
        self.whole = whole
        if (stream := self._current_stream()) == self._stream:
            self._shards = None  # Under another stream, the allocator would reuse it too soon.
        self._stream = stream

    def result(self) -> Tensor:
        if self.whole is None:
            with self.mode_of_its_input():
                whole = self._shards.redistribute(placements=(Replicate(),))
                self._keep(local_of(whole).contiguous())
        elif (stream := self._current_stream()) != self._stream:
            stream.wait_stream(self._stream)
            if not self.whole.is_cpu:
                self.whole.record_stream(stream)
        assert self.whole is not None
        return self.whole

    def times(self, b: Tensor, bias: Tensor | None) -> Tensor:
        mesh = self._shards.device_mesh
        options = mesh.size(), self._bands, self._dim, mesh.get_group().group_name
        with self.mode_of_its_input():
            out, whole = ops._all_gather_matmul_and_keep.default(
                local_of(self._shards), b, bias, *options
            )
        self._keep(whole)
        return out  # type: ignore[no-any-return]


def _of_the_result(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **options: getattr(self.read(), name)(*arguments, **options)


def _refuse_a_new_shape(*_: object) -> NoReturn:
    raise RuntimeError(
        "tilewave.distributed.PrepareModuleInput: the local tensor of a gathered input cannot be "
        "given another shape or storage in place. Clone it first."
    )


class _Pending(Tensor):
    """The result of a gather, which any operator on it runs. A compiler sees only `whole`."""

    source: _Gather | Tensor

    @staticmethod
    @outside_dynamo
    def __new__(cls: Any, source: _Gather | Tensor, shape: Sequence[int], like: Tensor) -> Any:
        made = make_wrapper(cls, shape, dtype=like.dtype, device=like.device)
        made.source = source
        return made

    @cached_property
    @outside_dynamo
    def whole(self) -> Tensor:
        if isinstance(self.source, Tensor):
            return self.source
        with self.source.mode_of_its_input():
            return unsafe_view(self.source.result(), self.shape)  # type: ignore[no-any-return]

    def untyped_storage(self) -> torch.UntypedStorage:
        # A compiler would take a shared storage to mean that this tensor is a view of `whole`.
        return super().untyped_storage() if is_dynamo_at_work() else self.read().untyped_storage()

    def read(self) -> Tensor:
        """`whole`, for the current stream."""
        if isinstance(self.source, _Gather):
            self.source.result()
        return self.whole

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["whole"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, _strides: Any) -> Any:
        return _Pending(inner["whole"], shape, inner["whole"])

    @classmethod
    @outside_dynamo
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x: Any = args[1] if op is aten.addmm.default else next(iter(args), None)
        gather = x.source if isinstance(x, _Pending) else None
        in_layer = isinstance(gather, _Gather) and gather.in_layer and not kwargs
        if gather is not None and in_layer and op in (aten.view.default, aten.detach.default):
            # Also after the gather: compiled autograd expects a saved view to have its base's type.
            return _Pending(gather, op(torch.empty(x.shape, device="meta"), *args[1:]).shape, x)
        if isinstance(gather, _Gather) and in_layer and gather.whole is None:
            if (out := op.decompose(*args)) is not NotImplemented:  # As in inference mode.
                return out
            b, bias = args[-1], args[0] if op is aten.addmm.default else None
            if (
                op in (aten.mm.default, aten.addmm.default)
                and type(b) is Tensor
                and b.dtype == x.dtype
            ):
                return gather.times(b, bias).flatten(0, -2)
        if isinstance(gather, Tensor) and op in (aten.view.default, aten.detach.default):
            # A compiler repeats these on its stand-in for an input, and expects the input's type.
            return _Pending(view := op(gather, *args[1:]), view.shape, x)
        if gather is not None and torch.Tag.inplace_view in op.tags:
            _refuse_a_new_shape()
        args, kwargs = tree_map_only(_Pending, _Pending.read, (args, kwargs or {}))
        return op(*args, **kwargs)


# These read a tensor's memory without an operator.
_READERS = """apply_ data_ptr map_ map2_ numpy tolist
    __deepcopy__ __dlpack__ __reduce_ex__ __repr__"""
for _name in _READERS.split():
    setattr(_Pending, _name, _of_the_result(_name))
_Pending.data = property(Tensor.data.__get__, _refuse_a_new_shape)  # type: ignore[attr-defined,assignment]


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, dim: int, bands: int | None) -> DTensor:
        ctx.placements = x.placements
        return replicated(_Pending(_Gather(x, dim, bands), x.shape, local_of(x)), x.device_mesh)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, grad: DTensor) -> Any:
        return grad.redistribute(placements=ctx.placements), None, None


@outside_dynamo
def gather_later(x: DTensor, dim: int, bands: int | None) -> Any:
    """`x`, which is cut evenly along `dim`, as a replicated DTensor."""
    return _Replicated.apply(x, dim, bands)


@outside_dynamo
def linear(x: DTensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's, for a weight that is cut evenly. It overlaps the gather of `x`, if that is due."""
    local = local_of(x)
    if not isinstance(local, _Pending) or not isinstance(gather := local.source, _Gather):
        return nn.functional.linear(x, weight, bias)
    gather.in_layer = True
    try:
        out = nn.functional.linear(x, weight, bias)
    finally:
        gather.in_layer = False
    if gather.whole is None:
        # A selective checkpoint had kept the product. The next reader may be on one rank alone, so
        # all gather now, by an operator that the checkpoint does not count.
        local.detach()
    return out
