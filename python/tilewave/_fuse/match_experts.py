"""Finds out what a module of experts computes, by running its code on three tiny experts.

The code sees a stand-in for the module. Each attribute that it reads leaves a guard, and one that
may hide a tensor or more code ends the attempt. Its activation must pass the sandbox. Its result is
then compared with each gate that the kernels have, on tokens that range from far below any limit to
far above it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tilewave._fuse.guards import MISSING, SCALARS, Guards, ModuleCheck
from tilewave._fuse.sandbox import Sandbox, runs_code, stand_in
from tilewave._fuse.symbols import Trace, Unproven, refuse
from tilewave._internals.fuse import without_modes
from tilewave._library import ops

_WEIGHTS = "gate_up_proj", "down_proj"
_BIASES = "gate_up_proj_bias", "down_proj_bias"
_EXPERTS, _TOKENS, _WIDTH, _INNER = 3, 48, 16, 24
_CURVES = range(4)  # The core's Activation.
# The two closest curves, GELU and its tanh form, are ten times as far apart.
_TOLERANCE = 2e-5


@dataclass
class ExpertsPlan:
    """It is good for any module that passes its check."""

    check: ModuleCheck = lambda _: None
    reason: str = ""  # Why the kernels do not match.
    parameters: tuple[str, ...] = _WEIGHTS
    is_transposed: bool = False  # The weights are [experts, inputs, outputs].
    gate: tuple[float, ...] = ()  # The numbers of the core's ExpertGate.

    def run(
        self, x: Tensor, choices: Tensor, weights: Tensor, stored: list[Tensor]
    ) -> Tensor | None:
        """`stored` are the `parameters`. None if the kernels do not take these tensors."""
        matrices = [(each if self.is_transposed else each.mT).to(x.dtype) for each in stored[:2]]
        first_bias, down_bias = (stored[2].to(x.dtype), stored[3]) if stored[2:] else (None, None)
        if down_bias is not None and down_bias.shape != (len(stored[0]), x.size(-1)):
            return None
        out: Tensor | None = ops._experts.default(
            x, choices, weights, *matrices, first_bias, self.gate
        )
        if out is None or down_bias is None:
            return out
        # One more column takes the choices of experts on other ranks.
        shares = weights.new_zeros(len(x), len(down_bias) + 1)
        shares = shares.scatter_add(1, choices.clamp_max(len(down_bias)), weights)
        with torch.autocast(
            x.device.type, enabled=False
        ):  # The model adds a float32 bias as it is.
            return out.to(down_bias.dtype).addmm(shares[:, :-1].to(down_bias.dtype), down_bias)


def plan_for(function: Callable[..., Any], module: Any) -> ExpertsPlan:
    """`function` is the module's implementation."""
    plan, guards = ExpertsPlan(), Guards()
    try:
        with without_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            _match(plan, _trusted(function), _Probe(module, guards))
    except Unproven as refusal:
        plan.reason = f"it {refusal}"
    except Exception as error:
        plan.reason = f"trying it raised {error!r}".partition("\\n")[0]
    plan.check = guards.compile()
    return plan


class _Probe:
    def __init__(self, module: Any, guards: Guards) -> None:
        self._real, self._guards = module, guards
        self.replaced: dict[str, Any] = {"num_experts": _EXPERTS}
        self.numbers: set[float] = set()  # That the code has read: one of them may be its limit.
        self.module = self._object("", module)

    def _object(self, path: str, real: Any) -> Any:
        def read(name: str) -> Any:
            whole = f"{path}.{name}".lstrip(".")
            if whole in self.replaced:
                return self.replaced[whole]
            if runs_code(real, name) and isinstance(real, nn.Module):
                raise Unproven(f"reads `{whole}`, which is computed")
            value = getattr(real, name, MISSING)
            self._guards.keep_value(whole, value)
            if value is MISSING:
                raise AttributeError(name)
            return self._admit(whole, value, own)

        own = stand_in(read, refuse("calls itself"))
        return own

    def _admit(self, path: str, value: Any, owner: Any) -> Any:
        if type(value) in SCALARS:
            self.numbers |= {abs(value)} if type(value) in (int, float) else set()
            return value
        if type(value) is MethodType:
            return MethodType(_trusted(value.__func__), owner)
        if path == "config":
            return self._object(path, value)
        if path != "act_fn":
            raise Unproven(f"uses `{path}`")
        trace = Trace(torch.device("cpu"), None, 8)
        sandbox = Sandbox(trace, self._real, self._guards)
        sandbox.call(_activate, [trace.source(torch.float32, 2, _INNER, hidden=1)], {})
        if sandbox.calls or sandbox.attributes:
            raise Unproven(
                "has an activation with a hook, a parameter or a form that no kernel has"
            )
        return value


def _activate(module: Any, x: Any) -> Any:
    return module.act_fn(x)


def _trusted(function: Any) -> Any:
    """Results show neither a side effect nor a backward pass, of which transformers' have none."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers."):
        raise Unproven(f"runs `{function.__qualname__}`, which is not transformers' own")
    return function


def _match(plan: ExpertsPlan, function: Callable[..., Any], probe: _Probe) -> None:
    module, generator = probe.module, torch.Generator().manual_seed(0)
    if not module.has_gate:
        raise Unproven("has no gate")
    plan.is_transposed = bool(module.is_transposed)
    plan.parameters = _WEIGHTS + _BIASES if module.has_bias else _WEIGHTS

    def normal(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float32)

    stored = [normal(_EXPERTS, _WIDTH, 2 * _INNER) / 4, normal(_EXPERTS, _INNER, _WIDTH)]
    stored = stored if plan.is_transposed else [each.mT.contiguous() for each in stored]
    stored += [normal(_EXPERTS, n) / 8 for n in (2 * _INNER, _WIDTH) if module.has_bias]
    probe.replaced |= dict(zip(plan.parameters, stored, strict=True))
    sizes = torch.logspace(-1, 4, _TOKENS, dtype=torch.float32)[:, None]
    given = (
        normal(_TOKENS, _WIDTH) * sizes,
        normal(_TOKENS, _EXPERTS).topk(2)[1],
        normal(_TOKENS, 2),
    )
    expected = function(module, *(each.clone() for each in given))

    for plan.gate in _gates(probe.numbers):
        errors = (plan.run(*given, stored) - expected).norm(dim=1) / expected.norm(dim=1)
        if errors.max() < _TOLERANCE:
            return
    raise Unproven("computes something that no kernel does")


def _gates(numbers: set[float]) -> Iterator[tuple[float, ...]]:
    for limit, up_offset, interleaved, curve in product(
        (math.inf, *numbers), (0, 1), (0, 1), _CURVES
    ):
        yield curve, interleaved, limit, up_offset
