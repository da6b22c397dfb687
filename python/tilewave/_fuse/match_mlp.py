"""Recognises an MLP whose projections are bare linear layers, which then need not be called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewave._fuse.match_activation import Activation, Program
from tilewave._fuse.match_linear import match_linears
from tilewave._fuse.sandbox import Sandbox
from tilewave._library import ops


@dataclass
class Mlp:
    # Of the weight and the bias of the gate, the up and the down projection. None if it is absent.
    paths: list[str | None]
    options: tuple[Any, ...]
    followers: list[str]  # Submodules that the result passes through, such as a dropout.

    def __call__(self, module: Any, tensors: list[Any]) -> Any:
        """Takes the input and what lies at `paths`. Gives None if the operator refuses them."""
        operator: Callable[..., Tensor | None] = ops._mlp.default
        if (out := operator(*tensors, *self.options)) is not None:
            for name in self.followers:
                out = getattr(module, name)(out)
        return out


def match_mlp(program: Program, sandbox: Sandbox) -> Mlp | None:
    """Source 0 is the input, and source `i + 1` the result of step `i`."""
    names, operands = zip(*program.steps, strict=True)
    trace = sandbox.trace
    down, activation = next((at, x) for at, x in enumerate(operands) if isinstance(x, Activation))
    firsts = [at - 1 for at in (activation.x, activation.up) if at is not None]
    followers = list(names[down + 1 : -1])
    is_gated = activation.up is not None or activation.gate_half is not None
    if (
        len(trace.sources) != len(names)
        or not names[down]
        or sorted(firsts) != list(range(down))
        or list(operands) != [*[0] * down, activation, *range(down + 1, len(names))]
        # Autocast may widen the activation's result, which the down projection rounds again.
        or (activation.dtype is not sandbox.child_dtype and (is_gated or not trace.autocast))
        or (followers and program.child_dtype)
    ):
        return None
    rank = trace.sources[0].numbers.dim()
    layers = match_linears(sandbox, [names[at] for at in (*firsts, down)], rank)
    if layers is None or len({each.is_transposed for each in layers}) > 1:
        return None
    paths = [path for each in layers for path in (each.weight, each.bias)]
    if activation.up is None:
        paths[2:2] = None, None
    options = activation.gate_half, activation.kind, layers[0].is_transposed, trace.autocast
    return Mlp(paths, options, followers)
