"""Stand-ins for tensors, on which a layer's own code is run to learn what it computes.

A symbol carries random float64 numbers, and the dtype that the real tensor would have. It has only
analytic operators: no comparison, clamp or absolute value. Two such functions that agree on random
numbers agree everywhere. It hides all sizes but those of a row, so no path can depend on a length.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewave._fuse.functions import is_torchs_own
from tilewave._internals.fuse import has_autocast_rule

ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal", "copy"}
CURVES = {"sigmoid", "tanh", "erf", "exp", "silu", "gelu"}
REDUCTIONS = {"mean", "sum", "var", "layer_norm", "rms_norm"}

# Those that autocast runs in float32, if it has a rule for this overload.
_WIDENED = {"pow": "pow.Tensor_Scalar", "sum": "sum.dim_IntList"} | {
    name: name for name in ("rsqrt", "reciprocal", "exp", "layer_norm", "rms_norm")
}
# Of a sample's rows, so that a term which matters only to tiny or huge inputs shows.
_SCALES = 1, 1e-8, 3, 1e-5, 0.3, 1e-2, 30, 1e4
_MAX_TRACED_WIDTH = 2**18


class Unproven(Exception):
    """The code does something that no kernel is known to match. The text completes "it ..."."""


def refuse(reason: str) -> Callable[..., NoReturn]:
    def method(*args: object, **kwargs: object) -> NoReturn:
        raise Unproven(reason)

    return method


@dataclass
class Trace:
    """One run of a function on symbols."""

    device: torch.device
    autocast: torch.dtype | None
    size: int  # Of each hidden dimension.
    symbols: list["Symbol"] = field(default_factory=list)
    sources: list["Symbol"] = field(default_factory=list)
    constants: set[float] = field(default_factory=set)
    random: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def source(self, dtype: torch.dtype, rank: int, width: int, hidden: int) -> "Symbol":
        """A tensor from outside. Its first two dimensions are transposed, to see who keeps that."""
        if width > _MAX_TRACED_WIDTH:
            raise Unproven(f"has rows of more than {_MAX_TRACED_WIDTH} elements")
        shape = *[self.size] * (rank - 1), width
        rows = torch.randn(shape, generator=self.random, dtype=torch.float64).view(-1, width) + 0.25
        rows *= rows.new_tensor([[_SCALES[row % len(_SCALES)]] for row in range(len(rows))])
        numbers = rows.view(shape).transpose(0, 1) if rank > 2 else rows.view(shape)
        self.sources.append(Symbol(self, numbers, dtype, hidden, "source"))
        return self.sources[-1]


class HiddenSize:
    """It can only be passed on to `view` and `reshape`."""

    def __init__(self, dim: int) -> None:
        self.hidden_dim = dim

    __eq__ = __bool__ = __index__ = __hash__ = refuse("depends on a length")
    __lt__ = __le__ = __gt__ = __ge__ = __mul__ = __rmul__ = refuse("depends on a length")


class Symbol:
    """Its own attributes have names that `Tensor` lacks, since the traced code can reach them."""

    def __init__(
        self,
        trace: Trace,
        numbers: Tensor,
        dtype: torch.dtype,
        hidden: int,
        made_by: str,
        operands: Iterable["Symbol"] = (),
    ) -> None:
        # `hidden` counts the leading dimensions whose sizes the traced code may not know.
        vars(self).update(run=trace, numbers=numbers, dtype=dtype, hidden=hidden, made_by=made_by)
        # By id: all the symbols that it was computed from, and itself.
        lineage = reduce(operator.or_, (each.lineage for each in operands), {id(self): self})
        vars(self).update(lineage=lineage, device=trace.device, is_cuda=trace.device.type == "cuda")
        trace.symbols.append(self)

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS:
            raise Unproven(f"uses Tensor.{name}")
        return lambda *args, **kwargs: METHODS[name](self, *args, **kwargs)

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.hidden == self.numbers.dim():
            raise Unproven("reads the shape of a submodule's result")
        return *map(HiddenSize, range(self.hidden)), *self.numbers.shape[self.hidden :]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> "Symbol":
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(part in (None, ...) or type(part) in (int, slice) for part in parts):
            raise Unproven("indexes with a tensor or a list")
        at = parts.index(...) if ... in parts else len(parts)
        given = sum(part not in (None, ...) for part in parts)
        parts[at : at + 1] = [slice(None)] * (self.numbers.dim() - given)
        dim, hidden = 0, self.hidden
        for part in parts:
            if part is None:
                hidden += dim <= self.hidden and dim < self.numbers.dim()
            elif (dim := dim + 1) <= self.hidden and part != slice(None):
                raise Unproven("takes only some of the rows")
        return _rearranged(self.numbers[tuple(parts)], self, hidden=hidden)

    def __add__(self, other: Any) -> "Symbol":
        return _computed("add", operator.add, self, other)

    def __sub__(self, other: Any) -> "Symbol":
        return _computed("sub", operator.sub, self, other)

    def __rsub__(self, other: Any) -> "Symbol":
        return _computed("sub", operator.sub, other, self)

    def __mul__(self, other: Any) -> "Symbol":
        return _computed("mul", operator.mul, self, other)

    def __truediv__(self, other: Any) -> "Symbol":
        return _computed("div", operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> "Symbol":
        return _computed(
            "mul", operator.mul, _computed("reciprocal", torch.reciprocal, self), other
        )

    def __pow__(self, exponent: float) -> "Symbol":
        return _computed("pow", operator.pow, self, float(exponent))

    def __neg__(self) -> "Symbol":
        return _computed("neg", operator.neg, self)

    __radd__, __rmul__ = __add__, __mul__
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = refuse("changes a tensor in place")
    __setitem__ = __setattr__ = __delattr__ = refuse("changes a tensor in place")
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = refuse("compares a tensor")
    __iter__ = __len__ = __hash__ = refuse("depends on a length")


def operators_of(symbol: Symbol) -> list[str]:
    return [each.made_by for each in symbol.lineage.values() if each.made_by != "source"]


def sources_of(symbol: Symbol) -> list[int]:
    """Their places in the trace's `sources`."""
    return [at for at, each in enumerate(symbol.run.sources) if id(each) in symbol.lineage]


def is_alias(symbol: Symbol, source: Symbol) -> bool:
    """Whether the real tensor would be the source itself, or a view of it."""
    memory = source.numbers.untyped_storage().data_ptr()
    return all(
        each.dtype is source.dtype and each.numbers.untyped_storage().data_ptr() == memory
        for each in symbol.lineage.values()
    )


def is_copied(source: int, out: Symbol) -> bool:
    """Whether the code casts or copies that source, so that autograd would not save it itself."""
    return any(
        sources_of(each) == [source] and not is_alias(each, out.run.sources[source])
        for each in out.lineage.values()
    )


def agree(numbers: Tensor, expected: Tensor, bound: Tensor | None = None) -> bool:
    """To within `bound`, or else float64's rounding of the largest number in the row."""
    if numbers.shape != expected.shape:
        return False
    if bound is None:
        bound = 1e-10 * expected.abs().amax(-1, keepdim=True)
    return bool(((numbers - expected).abs() <= bound).all())


def _joined(symbols: Sequence[Symbol]) -> tuple[torch.dtype, int]:
    """The dtype and the hidden dimensions of a result of them all."""
    shown = {each.numbers.dim() - each.hidden for each in symbols if each.hidden}
    if len(shown) > 1 or any(
        each.numbers.dim() > min(shown, default=1) for each in symbols if not each.hidden
    ):
        raise Unproven("broadcasts along a length")
    dtype = reduce(torch.promote_types, (each.dtype for each in symbols))
    return dtype, max(each.hidden for each in symbols)


def _computed(
    name: str, function: Callable[..., Tensor], *operands: Any, dtype: torch.dtype | None = None
) -> Symbol:
    symbols = [each for each in operands if isinstance(each, Symbol)]
    trace = symbols[0].run
    trace.constants.update(each for each in operands if type(each) in (int, float))
    numbers = function(*(each.numbers if isinstance(each, Symbol) else each for each in operands))
    promoted, hidden = _joined(symbols)
    if trace.autocast and name in _WIDENED and has_autocast_rule(_WIDENED[name]):
        dtype = torch.float32
    return Symbol(trace, numbers, dtype or promoted, hidden, name, symbols)


def _rearranged(numbers: Tensor, *operands: Symbol, hidden: int | None = None) -> Symbol:
    dtype, joined = _joined(operands)
    return Symbol(operands[0].run, numbers, dtype, hidden or joined, "layout", operands)


def _shown(x: Symbol, dim: Any, rank: int | None = None) -> int:
    """`dim`, once it is known to be within a row."""
    if isinstance(dim, tuple | list) and len(dim) == 1:
        (dim,) = dim
    if type(dim) is not int or dim % (rank or x.numbers.dim()) < x.hidden:
        raise Unproven("mixes rows")
    return dim


def _cast(x: Symbol, dtype: Any) -> Symbol:
    dtype = dtype.dtype if isinstance(dtype, Symbol) else dtype
    if dtype == x.device:
        dtype = x.dtype
    if dtype is not torch.float32 and all(dtype is not each.dtype for each in x.run.sources):
        raise Unproven(f"converts to {dtype}")
    return Symbol(x.run, x.numbers, dtype, x.hidden, "copy", [x])


def _to(x: Symbol, *given: Any, **named: Any) -> Symbol:
    return reduce(_cast, (*given, *named.values()), x)


def _reshape(x: Symbol, *sizes: Any) -> Symbol:
    if len(sizes) == 1 and isinstance(sizes[0], tuple | list):
        (sizes,) = sizes
    # The hidden sizes must come first and in their order, with nothing but ones among them.
    places = [at for at, size in enumerate(sizes) if isinstance(size, HiddenSize)]
    hidden = max(places, default=-1) + 1
    if [sizes[at].hidden_dim for at in places] != list(range(x.hidden)) or any(
        sizes[at] != 1 for at in range(hidden) if at not in places
    ):
        raise Unproven("mixes rows")
    shape = [x.numbers.size(s.hidden_dim) if isinstance(s, HiddenSize) else s for s in sizes]
    return _rearranged(x.numbers.reshape(shape), x, hidden=hidden)


def _chunk(x: Symbol, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
    # Halving a row is all that can be done without knowing its width.
    dim = dim if (chunks, dim) == (2, -1) else _shown(x, dim)
    pieces = x.numbers.chunk(chunks, dim)
    return tuple(Symbol(x.run, each, x.dtype, x.hidden, "chunk", [x]) for each in pieces)


def _pieces(x: Symbol, pieces: Iterable[Tensor]) -> tuple[Symbol, ...]:
    return tuple(_rearranged(each, x) for each in pieces)


def _cat(tensors: Sequence[Symbol], dim: int = 0) -> Symbol:
    numbers = torch.cat([each.numbers for each in tensors], _shown(tensors[0], dim))
    return _rearranged(numbers, *tensors)


def _stack(tensors: Sequence[Symbol], dim: int = 0) -> Symbol:
    dim = _shown(tensors[0], dim, tensors[0].numbers.dim() + 1)
    return _rearranged(torch.stack([each.numbers for each in tensors], dim), *tensors)


def _reduction(name: str) -> Callable[..., Symbol]:
    def method(x: Symbol, dim: Any = None, *args: bool, **kwargs: bool) -> Symbol:
        if not all(isinstance(each, int) for each in (*args, *kwargs.values())):
            raise Unproven(f"gives {name} a dtype")
        return _computed(name, lambda t: getattr(t, name)(_shown(x, dim), *args, **kwargs), x)

    return method


def _norm(name: str, x: Symbol, shape: Sequence[int], *others: Any) -> Symbol:
    if len(shape) != 1:
        raise Unproven("mixes rows")
    function = getattr(F, name)
    return _computed(
        name, lambda t, *rest: function(t, shape, *rest).contiguous(), x, *others, dtype=x.dtype
    )


def _rms_norm(x: Symbol, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Symbol:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm("rms_norm", x, normalized_shape, weight, eps)


def _silu(x: Symbol, inplace: bool = False) -> Symbol:
    if inplace:
        raise Unproven("changes a tensor in place")
    return _computed("silu", torch.ops.aten.silu, x)


def _dropout(x: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False) -> Symbol:
    if training and p != 0:
        raise Unproven("calls F.dropout")
    return x


def _unary(name: str) -> Callable[[Symbol], Symbol]:
    return lambda x: _computed(name, getattr(torch, name), x)


_UNARY = "sqrt", "rsqrt", "reciprocal", "neg", "sigmoid", "tanh", "erf", "exp"

# Both methods of Tensor and functions of torch.
_SHARED: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in _UNARY},
    **{name: _reduction(name) for name in ("mean", "sum", "var")},
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "square": lambda x: x**2,
    "clone": lambda x: Symbol(x.run, x.numbers.clone(), x.dtype, x.hidden, "copy", [x]),
    "chunk": _chunk,
    "reshape": _reshape,
    "split": lambda x, sizes, dim=0: _pieces(x, x.numbers.split(sizes, _shown(x, dim))),
    "unbind": lambda x, dim=0: _pieces(x, x.numbers.unbind(_shown(x, dim))),
    "unsqueeze": lambda x, dim: x[(*[slice(None)] * (dim % (x.numbers.dim() + 1)), None)],
    "flatten": lambda x, start_dim=0: _rearranged(x.numbers.flatten(_shown(x, start_dim)), x),
    "unflatten": lambda x, dim, sizes: _rearranged(x.numbers.unflatten(_shown(x, dim), sizes), x),
    "repeat_interleave": lambda x, repeats, dim=None: _rearranged(
        x.numbers.repeat_interleave(repeats, _shown(x, dim)), x
    ),
}

METHODS: dict[str, Callable[..., Any]] = _SHARED | {
    "to": _to,
    "type": _cast,
    "type_as": _cast,
    "float": lambda x: _cast(x, torch.float32),
    "contiguous": lambda x: Symbol(
        x.run, x.numbers.contiguous().clone(), x.dtype, x.hidden, "copy", [x]
    ),
    "view": _reshape,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
}

_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(torch, name): function for name, function in _SHARED.items()},
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _cat),
    torch.stack: _stack,
    F.sigmoid: _SHARED["sigmoid"],
    F.tanh: _SHARED["tanh"],
    F.silu: _silu,
    F.gelu: lambda x, **options: _computed("gelu", partial(torch.ops.aten.gelu, **options), x),
    F.dropout: _dropout,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    F.layer_norm: lambda x, normalized_shape, weight=None, bias=None, eps=1e-5: _norm(
        "layer_norm", x, normalized_shape, weight, bias, eps
    ),
}
# By the id of PyTorch's function, what takes its place.
FUNCTIONS = {id(stock): ours for stock, ours in _FUNCTIONS.items() if is_torchs_own(stock)}
