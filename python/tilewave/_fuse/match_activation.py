"""Recognises activations, alone or between the submodules of an MLP, which are still called."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from tilewave._fuse import symbols
from tilewave._fuse.sandbox import Sandbox
from tilewave._fuse.saving import to_save
from tilewave._fuse.symbols import Symbol, Unproven, agree, operators_of, sources_of
from tilewave._fuse.tensors import MAX_WIDTH, count_handed_back, is_plain
from tilewave._library import ops

# In the order of the core's Activation.
_CURVES: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.ops.aten.silu,
    torch.ops.aten.gelu,
    partial(torch.ops.aten.gelu, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
)
# Models spell sqrt(2) and sqrt(2 / pi) with as few as six digits.
_TOLERANCE = 2e-6
SINGLE_KERNEL = "is a single kernel of PyTorch's already"


@dataclass(eq=False)
class Activation:
    """`x` and `up` are places among the sources: the call's tensors, then submodules' results."""

    x: int
    up: int | None
    gate_half: int | None
    kind: int
    dtype: torch.dtype
    is_contiguous: bool
    takes_arguments: bool
    traced: tuple[torch.dtype, torch.device]  # What the trace took its inputs to be.

    def __call__(self, sources: list[Any]) -> Tensor | None:
        """None if a submodule gave what the trace did not expect."""
        x, up = sources[self.x], None if self.up is None else sources[self.up]
        for each in (x,) if self.up is None else (x, sources[self.up]):
            if not is_plain(each) or (each.dtype, each.device) != self.traced:
                return None
        width = x.size(-1)
        if (up is not None and up.shape != x.shape) or not 0 < width <= MAX_WIDTH:
            return None
        if self.gate_half is not None and width % 2:
            return None
        # Only the layer's own code has a submodule's result, and it changes nothing in place.
        if self.takes_arguments:
            x, up = to_save(x), None if up is None else to_save(up)
        out: Tensor = ops._activation.default(x, up, self.gate_half, self.kind, self.dtype)
        return out.contiguous() if self.is_contiguous else out


@dataclass
class Program:
    """Each step names a submodule, and its input: a source, or an activation of some.

    The last step has no name, and its input is the result.
    """

    steps: list[tuple[str, int | Activation]]
    forward: Callable[..., Any]
    child_dtype: (
        torch.dtype | None
    )  # What the trace took results to be, if the code may have asked.

    def __call__(
        self, module: Any, sources: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        given = len(sources)
        for name, operand in self.steps:
            if isinstance(operand, int):
                x = sources[operand]
            elif (x := operand(sources)) is None:
                return self._finish(module, sources[given:], args, kwargs)
            if name:
                sources.append(getattr(module, name)(x))
                if self.child_dtype and getattr(sources[-1], "dtype", None) is not self.child_dtype:
                    return self._finish(module, sources[given:], args, kwargs)
        return x

    def _finish(
        self, module: Any, results: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs the layer's own code, without calling any submodule a second time."""
        name = self.forward.__name__ if module is None else type(module).__name__
        count_handed_back(name, "an activation's inputs have unexpected types or shapes")
        done = [(name, result) for (name, _), result in zip(self.steps, results, strict=False)]

        class Submodule(str):
            def __getattribute__(self, attribute: str) -> Any:
                return getattr(getattr(module, self), attribute)

            def __call__(self, x: object) -> Any:
                return done.pop(0)[1] if done and done[0][0] == self else getattr(module, self)(x)

        class Resumed:
            def __getattribute__(_, name: str) -> Any:
                if any(name == each for each, _ in self.steps):
                    return Submodule(name)
                value = getattr(module, name)
                is_method = isinstance(value, MethodType) and value.__self__ is module
                return MethodType(value.__func__, resumed) if is_method else value

        resumed = Resumed()
        return self.forward(*([] if module is None else [resumed]), *args, **kwargs)


def match_program(out: Symbol, sandbox: Sandbox, forward: Callable[..., Any]) -> Program | None:
    named = [*sandbox.calls.values(), ("", out)]
    steps = [(name, step) for name, x in named if (step := _explain(x)) is not None]
    if len(steps) < len(named) or all(isinstance(step, int) for _, step in steps):
        return None
    if all(sum(name != "copy" for name in operators_of(x)) <= 1 for _, x in named):
        raise Unproven(SINGLE_KERNEL)
    # An activation runs when its result is needed, so no other step may have touched its inputs.
    uses = Counter(source for _, x in named for source in sources_of(x))
    if any(uses[source] > 1 for _, x in named if operators_of(x) for source in sources_of(x)):
        raise Unproven("uses an activation's input or result twice")
    return Program(steps, forward, sandbox.child_dtype if sandbox.may_read_dtypes else None)


def _explain(symbol: Symbol) -> int | Activation | None:
    used, operators = sources_of(symbol), operators_of(symbol)
    if not operators:
        return used[0]
    allowed = symbols.ARITHMETIC | symbols.CURVES | {"chunk"}
    if sum(name in symbols.CURVES for name in operators) != 1 or not allowed.issuperset(operators):
        return None
    sources = symbol.run.sources
    if len(used) > 2 or len({(sources[at].dtype, sources[at].numbers.shape) for at in used}) > 1:
        return None

    first = sources[used[0]]
    forms: list[tuple[int, int | None, int | None, Tensor, Tensor | float]]
    if len(used) == 2:
        forms = [
            (x, up, None, sources[x].numbers, sources[up].numbers) for x, up in permutations(used)
        ]
    elif "chunk" not in operators:
        forms = [(used[0], None, None, first.numbers, 1.0)]
    else:
        halves = first.numbers.chunk(2, -1)
        forms = [(used[0], None, half, halves[half], halves[1 - half]) for half in (0, 1)]
    for x, up, gate_half, gate, factor in forms:
        for kind, curve in enumerate(_CURVES):
            if agree(symbol.numbers, curve(gate) * factor, _TOLERANCE * (gate * factor).abs()):
                return Activation(
                    x,
                    up,
                    gate_half,
                    kind,
                    symbol.dtype,
                    is_contiguous=symbol.numbers.is_contiguous(),
                    takes_arguments=first.hidden < first.numbers.dim(),
                    traced=(first.dtype, first.device),
                )
    return None
