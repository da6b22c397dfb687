"""Recognises an MLP whose projections are bare linear layers, which then need not be called."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewave._fuse.guards import Guards, ModuleCheck
from tilewave._fuse.history import as_in_forward
from tilewave._fuse.match_activation import Activation, Program
from tilewave._fuse.match_linear import match_linears
from tilewave._fuse.sandbox import Sandbox
from tilewave._internals.fuse import count_dispatch_modes
from tilewave._library import ops
from tilewave._meter.native import Recorder

# With more kinds of projection, or ones whose attributes keep changing, the rest are called.
_MAX_TRACES = 32
_names_are_wanted = Recorder.names_are_wanted


class _Form(NamedTuple):
    paths: list[str | None]  # Of the operator's tensors.
    options: tuple[Any, ...]


@dataclass
class Mlp:
    projections: list[str]  # The gate, the up projection if there is one, and the down projection.
    followers: list[str]  # Submodules that the result passes through, such as a dropout.
    activation: Activation
    rank: int
    autocast: torch.dtype | None
    # A check that gives the operator's tensors, and its form if the projections are linear.
    _traces: list[tuple[ModuleCheck, _Form | None]] = field(default_factory=list)

    def __call__(self, module: Any, x: Tensor) -> Any:
        """None if the projections must be called."""
        # A mode must see each operator, and a meter that names modules each module.
        is_taken = x.is_contiguous() and not (count_dispatch_modes() or _names_are_wanted())
        present, tensors = self._match(module) if is_taken else (None, None)
        if (form := as_in_forward(id(module), present)) is None:
            return None
        if form is not present or tensors is None:
            tensors = [path and attrgetter(path)(module) for path in form.paths]
        if (out := ops._mlp.default(x, *tensors, *form.options)) is not None:
            for name in self.followers:
                out = getattr(module, name)(out)
        return out

    def _match(self, module: Any) -> tuple[_Form | None, list[Any] | None]:
        for check, form in self._traces:
            if (tensors := check(module)) is not None:
                return form, tensors
        if len(self._traces) >= _MAX_TRACES:
            return None, None
        check, form = self._trace(module)
        self._traces.append((check, form))
        tensors = check(module)
        return None if tensors is None else form, tensors

    def _trace(self, module: Any) -> tuple[ModuleCheck, _Form | None]:
        guards, activation = Guards(), self.activation
        layers = match_linears(module, self.projections, self.rank, guards)
        if layers is None or len({each.is_transposed for each in layers}) > 1:
            return guards.compile(), None
        paths = [path for each in layers for path in (each.weight, each.bias)]
        if activation.up is None:
            paths[2:2] = None, None
        options = activation.gate_half, activation.kind, layers[0].is_transposed, self.autocast
        return guards.compile(paths), _Form(paths, options)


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
    projections = [names[at] for at in (*firsts, down)]
    return Mlp(projections, followers, activation, trace.sources[0].numbers.dim(), trace.autocast)
