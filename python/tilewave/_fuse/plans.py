"""Traces a function once for each kind of call, and runs the kernels that match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from tilewave._fuse import tensors
from tilewave._fuse.guards import SCALARS, ArgumentCheck, Guards, ModuleCheck, argument_check
from tilewave._fuse.history import as_in_forward
from tilewave._fuse.linear import sharing_inputs
from tilewave._fuse.match_activation import Program, match_program
from tilewave._fuse.match_mlp import Mlp, match_mlp
from tilewave._fuse.match_norm import match_norm
from tilewave._fuse.match_rotary import match_rotary
from tilewave._fuse.patching import Route
from tilewave._fuse.sandbox import Sandbox
from tilewave._fuse.symbols import Symbol, Trace, Unproven
from tilewave._fuse.tensors import Signature, is_plain, signature_of
from tilewave._internals.fuse import without_modes

# Takes the module, the call's tensors followed by those that the plan reads from the module, and
# all the call's arguments. Gives NotImplemented to hand back.
_Run = Callable[[Any, list[Tensor], tuple[Any, ...], dict[str, Any]], Any]

# A value that changes at every step, such as an annealed eps, must not be traced at every step.
_MAX_PLANS = 32
_MAX_KINDS_OF_CALL = 256
_MISFIT = "rows that are not dense, or tables that do not fit or are trained"


def _never(*_: object) -> None:
    """A check that fails."""


@dataclass
class Plan:
    """What one trace found. It is good for any call that passes both its checks."""

    check_arguments: ArgumentCheck = _never
    check_module: ModuleCheck = _never
    kind: str = ""  # "norm", "rotary" or "activation", if a kernel matches.
    run: _Run | None = None
    reason: str = ""  # Why there is no `run`.


_TOO_MANY = Plan(reason="its attributes or arguments keep changing")
_NOT_PLAIN = Plan(reason=tensors.NOT_PLAIN)


class Planner:
    """The plans of one function, or of one class's `forward`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.plans: dict[tuple[Any, ...], list[Plan]] = {}

    def route(self, *, is_activation: bool = False) -> Route:
        """For one module, or one caller of a function. It tries its last plan first."""
        last = Plan()

        def route(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal last
            plan = last
            given = plan.check_arguments(args, kwargs)
            if given is None or (stored := plan.check_module(module)) is None:
                plan = last = self._plan_of_call(module, args, kwargs)
                given, stored = plan.check_arguments(args, kwargs), plan.check_module(module)
            # A hook on an activation changes the plan. No such plan reads the module's tensors.
            if is_activation and (earlier := as_in_forward((self, id(module)), plan)) is not plan:
                plan, given, stored = earlier, earlier.check_arguments(args, kwargs), []
            if plan.run and given is not None and stored is not None:
                result = plan.run(module, given + stored, args, kwargs)
                if result is not NotImplemented:
                    return result
            return self.hand_back(module, args, kwargs, plan.reason or _MISFIT)

        return route

    def hand_back(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
    ) -> Any:
        if module is None:
            tensors.count_handed_back(self._function.__name__, reason)
            return self._function(*args, **kwargs)
        tensors.count_handed_back(type(module).__name__, reason)
        return self._function(module, *args, **kwargs)

    def _plan_of_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        values = *args, *kwargs.values()
        if not all(type(each) in SCALARS or tensors.is_ordinary(each) for each in values):
            return _NOT_PLAIN
        described = [(type(x), x) if type(x) in SCALARS else signature_of(x) for x in values]
        return self.plan(module, described, tuple(kwargs), tensors.autocast_dtype())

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
            if plan.check_module(module) is not None:
                return plan
        if len(plans) >= _MAX_PLANS or len(self.plans) >= _MAX_KINDS_OF_CALL:
            return _TOO_MANY
        plan, guards = Plan(argument_check(arguments, keywords, autocast)), Guards()
        guards.keep_type("", type(module))
        paths: Sequence[str] = ()
        try:
            with without_modes():
                result, sandbox = self._trace(module, guards, arguments, keywords, autocast)
                plan.kind, run, paths = self._match(result, sandbox)
            plan.reason = _why_refused(arguments, sandbox)
            plan.run = None if plan.reason else run
        except Unproven as refusal:
            plan.reason = f"it {refusal}"
        except Exception as error:
            plan.reason = f"tracing it raised {error!r}".partition("\\n")[0]
        plan.check_module = guards.compile(paths)
        self.plans.setdefault(key, []).append(plan)
        return plan

    def _trace(
        self,
        module: Any,
        guards: Guards,
        arguments: Sequence[Any],
        keywords: tuple[str, ...],
        autocast: torch.dtype | None,
    ) -> tuple[Any, Sandbox]:
        given = [each for each in arguments if isinstance(each, Signature)]
        if not given or max(each.rank for each in given) < 2:
            raise Unproven("is given no rows")
        size = {2: 8, 3: 3}.get(max(each.rank for each in given), 2)
        trace = Trace(given[0].device, autocast, size)
        values = [
            trace.source(each.dtype, each.rank, each.width, hidden=each.rank - 1)
            if isinstance(each, Signature)
            else each[1]
            for each in arguments
        ]
        positional = len(values) - len(keywords)
        named = dict(zip(keywords, values[positional:], strict=True))
        sandbox = Sandbox(trace, module, guards)
        return sandbox.call(self._function, values[:positional], named), sandbox

    def _match(self, result: Any, sandbox: Sandbox) -> tuple[str, _Run, Sequence[str]]:
        """The kind, what runs, and the paths of the module's tensors that it takes."""
        if isinstance(result, Symbol):
            if not sandbox.calls and (norm := match_norm(result)):
                return "norm", norm, list(sandbox.attributes.values())
            if not sandbox.attributes and (
                program := match_program(result, sandbox, self._function)
            ):
                if not sandbox.calls:
                    return "activation", program, ()
                return "activation", _run_of(program, match_mlp(program, sandbox)), ()
        is_tuple = type(result) is tuple
        results = result if is_tuple else (result,)
        turns = [turn for x in results if isinstance(x, Symbol) and (turn := match_rotary(x))]
        if sandbox.calls or sandbox.attributes or not turns or len(turns) < len(results):
            raise Unproven("computes something that no kernel does")

        def rotate(module: Any, given: list[Tensor], *_: object) -> Any:
            for turn in turns:
                if not turn.fits(given):
                    return NotImplemented
            return tuple([turn(given) for turn in turns]) if is_tuple else turns[0](given)

        return "rotary", rotate, ()


def _run_of(program: Program, mlp: Mlp | None) -> _Run:
    def run(module: Any, given: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if mlp and (out := mlp(module, given[0])) is not None:
            return out
        return sharing_inputs(module, program, module, given, args, kwargs)

    return run


def _why_refused(arguments: Sequence[object], sandbox: Sandbox) -> str:
    """Of a call whose arithmetic a kernel matches."""
    stored = [sandbox.at(path) for path in sandbox.attributes.values()]
    if not all(map(is_plain, stored)):
        return tensors.NOT_PLAIN
    given = (each for each in arguments if isinstance(each, Signature))
    signatures = [*given, *map(signature_of, stored)]
    if len({each.device for each in signatures}) > 1:
        return "tensors on several devices"
    return next(filter(None, map(tensors.why_refused, signatures)), "")


planners: dict[object, Planner] = {}


def planner_of(function: Callable[..., Any]) -> Planner:
    return planners.setdefault(function, Planner(function))
