"""Traces a function once for each kind of call, and runs the kernels that match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from tilewave._fuse import tensors
from tilewave._fuse.linear import sharing_inputs
from tilewave._fuse.match_activation import match_program
from tilewave._fuse.match_norm import match_norm
from tilewave._fuse.match_rotary import match_rotary
from tilewave._fuse.sandbox import SCALARS, Guards, Sandbox
from tilewave._fuse.symbols import Symbol, Trace, Unproven
from tilewave._fuse.tensors import Signature, is_plain, signature_of
from tilewave._internals.fuse import is_plain_eager, without_modes

# Takes the module, the call's tensors, and all its arguments. Gives NotImplemented to hand back.
_Run = Callable[[Any, list[Tensor], tuple[Any, ...], dict[str, Any]], Any]

# A value that changes at every step, such as an annealed eps, must not be traced at every step.
_MAX_PLANS = 32
_MAX_KINDS_OF_CALL = 256


@dataclass
class Plan:
    """What one trace found. It is good for any module for which its guards hold."""

    guards: Guards
    kind: str = ""  # "norm", "rotary" or "activation", if a kernel matches.
    run: _Run | None = None
    reason: str = ""  # Why there is no `run`.


_TOO_MANY = Plan(Guards(), reason="its attributes or arguments keep changing")


class Planner:
    """The route of one function, or of one class's `forward`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.plans: dict[tuple[Any, ...], list[Plan]] = {}

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given: list[Tensor] = []
        described: list[object] = []
        reason = "" if is_plain_eager() else tensors.NOT_EAGER
        for value in (*args, *kwargs.values()):
            if type(value) in SCALARS:
                described.append((type(value), value))
            elif not reason and tensors.is_ordinary(value):
                given.append(value)
                described.append(signature_of(value))
            else:
                reason = reason or tensors.NOT_PLAIN
        if not reason:
            plan = self.plan(module, described, tuple(kwargs), tensors.autocast_dtype())
            if plan.run and (result := plan.run(module, given, args, kwargs)) is not NotImplemented:
                return result
            reason = (
                plan.reason or "rows that are not dense, or tables that do not fit or are trained"
            )
        if module is None:
            tensors.count_handed_back(self._function.__name__, reason)
            return self._function(*args, **kwargs)
        tensors.count_handed_back(type(module).__name__, reason)
        return self._function(module, *args, **kwargs)

    def plan(
        self,
        module: Any,
        arguments: Sequence[object],
        keywords: tuple[str, ...] = (),
        autocast: torch.dtype | None = None,
    ) -> Plan:
        """Each argument is a Signature, or a scalar's type and value. The last have `keywords`."""
        # A parametrised module has a class of its own, which would keep it alive.
        key = ref(type(module)), keywords, autocast, *arguments
        plans = self.plans.get(key, ())
        for plan in plans:
            if plan.guards.hold(module):
                return plan
        if len(plans) >= _MAX_PLANS or len(self.plans) >= _MAX_KINDS_OF_CALL:
            return _TOO_MANY
        with without_modes():
            plan = self._trace(module, arguments, keywords, autocast)
        self.plans.setdefault(key, []).append(plan)
        return plan

    def _trace(
        self,
        module: Any,
        arguments: Sequence[Any],
        keywords: tuple[str, ...],
        autocast: torch.dtype | None,
    ) -> Plan:
        given = [each for each in arguments if isinstance(each, Signature)]
        if not given or max(each.rank for each in given) < 2:
            return Plan(Guards(), reason="it is given no rows")
        size = {2: 8, 3: 3}.get(max(each.rank for each in given), 2)
        trace = Trace(given[0].device, autocast, size)
        sandbox = Sandbox(trace, module, child_dtype=autocast or given[0].dtype)
        plan = Plan(sandbox.guards)
        try:
            values = [
                trace.source(each.dtype, each.rank, each.width, hidden=each.rank - 1)
                if isinstance(each, Signature)
                else each[1]
                for each in arguments
            ]
            positional = len(values) - len(keywords)
            named = dict(zip(keywords, values[positional:], strict=True))
            result = sandbox.call(self._function, values[:positional], named)
            plan.kind, run = self._match(result, sandbox)
            plan.reason = _why_refused(given, sandbox)
            plan.run = None if plan.reason else run
        except Unproven as refusal:
            plan.reason = f"it {refusal}"
        except Exception as error:
            plan.reason = f"tracing it raised {error!r}".partition("\\n")[0]
        return plan

    def _match(self, result: Any, sandbox: Sandbox) -> tuple[str, _Run]:
        if isinstance(result, Symbol):
            if not sandbox.calls and (norm := match_norm(result, sandbox.attributes)):
                return "norm", norm
            if not sandbox.attributes and (
                program := match_program(result, sandbox, self._function)
            ):
                if not sandbox.calls:
                    return "activation", program
                return "activation", lambda module, *rest: sharing_inputs(
                    module, program, module, *rest
                )
        is_tuple = type(result) is tuple
        results = result if is_tuple else (result,)
        turns = [turn for x in results if isinstance(x, Symbol) and (turn := match_rotary(x))]
        if sandbox.calls or sandbox.attributes or not turns or len(turns) < len(results):
            raise Unproven("computes something that no kernel does")

        def rotate(module: Any, given: list[Tensor], *_: object) -> Any:
            if not all(turn.fits(given) for turn in turns):
                return NotImplemented
            return tuple([turn(given) for turn in turns]) if is_tuple else turns[0](given)

        return "rotary", rotate


def _why_refused(given: list[Signature], sandbox: Sandbox) -> str:
    """Of a call whose arithmetic a kernel matches."""
    stored = [sandbox.at(path) for path in sandbox.attributes.values()]
    if not all(map(is_plain, stored)):
        return tensors.NOT_PLAIN
    signatures = [*given, *map(signature_of, stored)]
    if len({each.device for each in signatures}) > 1:
        return "tensors on several devices"
    return next(filter(None, map(tensors.why_refused, signatures)), "")


planners: dict[object, Planner] = {}


def planner_of(function: Callable[..., Any]) -> Planner:
    return planners.setdefault(function, Planner(function))
