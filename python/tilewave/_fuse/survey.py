"""Finds what can be fused in one module, before any input has been seen."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from inspect import Parameter, signature, unwrap
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tilewave._fuse import attention, deferred, experts, functions, hub, linear, lora, loss
from tilewave._fuse.match_activation import SINGLE_KERNEL
from tilewave._fuse.namespaces import Substitute, substituting
from tilewave._fuse.patching import Route, Site, add_route, site_of, unwrapped
from tilewave._fuse.plans import Plan, planner_of
from tilewave._fuse.tensors import NOT_EAGER, Signature
from tilewave._internals.fuse import is_compiled, is_plain_eager

# Guesses, for the survey alone. Each real call is traced with its own.
_DEVICE, _WIDTH = torch.device("meta"), 64
_COMPILED = "it is compiled, so its layers are fused only where they run outside compiled code"
_REPLACED = "another library has replaced its `forward`"
_NOT_COPIED = "its `forward` sets globals, defines functions, uses `is` or has an opaque decorator"


@dataclass
class Findings:
    site: Site | None = None
    drops_logits: bool = False
    # Each starts with the name of a class or a function, and goes on with a kind or a reason.
    fused: list[tuple[str, str]] = field(default_factory=list)
    left: list[tuple[str, str]] = field(default_factory=list)
    child_sites: list[Site] = field(default_factory=list)

    @property
    def sites(self) -> list[Site]:
        return [self.site, *self.child_sites] if self.site else []


def survey(module: nn.Module, *, is_complete: bool = True) -> Findings:
    """Gives the module its routes. They are not taken until its site is fused."""
    try:
        return _survey(module, is_complete)
    except Exception as error:  # Such as of a scripted or a lazy module. No script may stop here.
        return Findings(left=[(type(module).__name__, f"looking at it raised {error!r}")])


def _survey(module: nn.Module, is_complete: bool) -> Findings:
    findings, name = Findings(), type(module).__name__
    forward = unwrapped(type(module).forward)
    if "forward" in vars(module):
        findings.left.append((name, _COMPILED if is_compiled(module) else _REPLACED))
    elif type(forward) is FunctionType and experts.is_from_the_interface(forward):
        if is_complete:
            _survey_experts(module, _experts_route(forward), findings)
    elif type(forward) is FunctionType and lora.is_pefts(forward):
        if is_complete:
            _survey_lora(module, forward, findings)
    elif type(forward) is FunctionType and forward is not nn.Module.forward:
        plan = _plan_of(forward, module) if is_complete else None
        if plan and plan.kind:
            route = planner_of(forward).route(is_activation=plan.kind == "activation")
            findings.site = add_route(module, "forward", route)
            findings.fused.append((name, plan.kind))
        else:
            _survey_globals(module, forward, findings)
            # Containers of blocks, and PyTorch's own layers, would only lengthen the list.
            is_small = not any(True for child in module.children() for _ in child.children())
            is_listed = is_small and not forward.__module__.startswith("torch.")
            is_new = not (findings.fused or findings.left)
            if plan and is_listed and is_new and SINGLE_KERNEL not in plan.reason:
                findings.left.append((name, plan.reason))

    if _is_a_transformers_model(module):
        getter = unwrap(type(module).loss_function.fget)  # type: ignore[attr-defined]
        findings.site = add_route(module, "loss_function", _loss_route(getter))
        if _calls_loss_function(module, forward):
            if is_complete and loss.fused_loss(function := getter(module)) is function:
                findings.left.append((name, "its loss is not transformers' own cross-entropy"))
            else:
                findings.fused.append((name, "loss"))
    return findings


def survey_logits(model: nn.Module) -> list[Findings]:
    """For `logits=False`, after survey(). It is empty unless this module takes a loss itself."""
    forward, name = unwrapped(type(model).forward), type(model).__name__
    if not _calls_loss_function(model, forward):
        return []
    head = model.get_output_embeddings()  # type: ignore[operator]
    if type(head) is not nn.Linear or not linear.is_stock_forward(unwrapped(nn.Linear.forward)):
        return [
            Findings(
                left=[
                    (
                        name,
                        "its logits, since its head is sharded, adapted or no nn.Linear",
                    )
                ]
            )
        ]
    route, site = _route_without_logits(forward), site_of(model)
    if "forward" in vars(model) | vars(head) or (
        site and site.routes.get(forward, route) is not route
    ):
        return [Findings(left=[(name, "its logits, since its `forward` is replaced")])]
    return [
        Findings(add_route(model, "forward", route), True, [(name, "head and loss")]),
        Findings(add_route(head, "forward", linear.linear_route)),
    ]


@cache
def _route_without_logits(forward: Any) -> Route:
    def route(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (site := site_of(model)) and site.fusions_without_logits:
            return deferred.run_without_logits(forward, model, args, kwargs)
        return forward(model, *args, **kwargs)

    return route


def _is_a_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(modeling, "PreTrainedModel", ()))


def _calls_loss_function(module: nn.Module, forward: Any) -> bool:
    names = getattr(getattr(unwrap(forward), "__code__", None), "co_names", ())
    return "loss_function" in names and _is_a_transformers_model(module)


_experts_route = cache(experts.Experts)


def _survey_experts(module: nn.Module, route: experts.Experts, findings: Findings) -> None:
    if reason := route.plan(module).reason:
        findings.left.append((type(module).__name__, reason))
    else:
        findings.site = add_route(module, "forward", route)
        findings.fused.append((type(module).__name__, "experts"))


def _survey_lora(module: nn.Module, forward: FunctionType, findings: Findings) -> None:
    if reason := lora.why_left(module):
        findings.left.append((lora.NAME, reason))
    else:
        findings.site = add_route(module, "forward", partial(lora.route, forward))
        findings.fused.append((lora.NAME, "adapter"))


@cache
def _loss_route(getter: Any) -> Route:
    return lambda model, args, kwargs: loss.fused_loss(getter(model))


@cache
def _required(function: FunctionType) -> list[str]:
    positional = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
    parameters = signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in positional and p.default is p.empty]


def _plan_of(function: FunctionType, module: nn.Module | None) -> Plan:
    """For the first guess at its arguments that a kernel matches, or else for the first."""
    count, dtype, width = len(_required(function)), torch.bfloat16, _WIDTH
    if module is not None:
        count -= 1
        if isinstance(shape := vars(module).get("normalized_shape"), tuple) and shape:
            width = shape[-1]
        for vector in module.parameters(recurse=False):
            if vector.dim() == 1 and vector.is_floating_point():
                dtype, width = vector.dtype, len(vector)

    def rows(rank: int, width: int = width) -> Signature:
        return Signature(dtype, _DEVICE, rank, width)

    guesses = [[rows(3)] * count]
    if count == 2 and module is None:
        guesses.append([rows(3), rows(1)])
    if count in (3, 4):
        tables = (rows(rank, columns) for rank in (3, 2, 4) for columns in (width, width // 2))
        guesses = [[rows(4)] * (count - 2) + [table] * 2 for table in tables]
    plans = (planner_of(function).plan(module, guess) for guess in guesses)
    first = next(plans)
    return first if first.kind else next((plan for plan in plans if plan.kind), first)


def _survey_globals(module: nn.Module, forward: FunctionType, findings: Findings) -> None:
    """For a `forward` that runs as it is, but for some of the functions that it calls."""
    inner = unwrap(forward)
    if type(inner) is not FunctionType:
        return
    name, names = type(module).__name__, inner.__code__.co_names
    found: list[tuple[str, str]] = []
    replaced: list[object] = []
    for value in map(inner.__globals__.get, sorted(functions.globals_read(inner.__code__))):
        if attention.is_registry(value):
            found.append((name, "attention"))
            replaced.append(value)
        elif type(function := hub.function_in(value)) is not FunctionType:
            continue
        elif (plan := _plan_of_function(function)).kind:
            found.append((function.__name__, plan.kind))
            replaced.append(value)
        elif attention.is_a_models_own(function) and "sinks" in function.__code__.co_names:
            attention.computes_sinks(
                function
            )  # Now, or a meter would count its products in a step.
        elif {"cos", "freqs_cis"} & {*_required(function)}:
            findings.left.append((function.__name__, plan.reason))
    if "cross_entropy" in names and _is_stock(F.cross_entropy, loss.STOCK_CROSS_ENTROPY):
        found.append((name, "loss"))
        replaced.append(loss.STOCK_CROSS_ENTROPY)
    if (
        "linear" in names
        and _is_stock(F.linear, linear.STOCK_LINEAR)
        and (kind := linear.kind_of(module, forward))
    ):
        found.append((name, kind))
        replaced.append(linear.STOCK_LINEAR)
    if not found:
        return
    if route := _route_with(forward, _Identities(replaced)):
        findings.site = add_route(module, "forward", route)
        findings.fused += found
        if _shares_inputs(forward, replaced):
            findings.child_sites = _route_projections(module)
    else:
        findings.left.append((name, _NOT_COPIED))


def _shares_inputs(forward: FunctionType, replaced: Iterable[object]) -> bool:
    return any(map(attention.is_registry, replaced)) and attention.is_a_models_own(unwrap(forward))


def _route_projections(module: nn.Module) -> list[Site]:
    """Of an attention that has more than one for its inputs, beside that for its output."""
    layers = [
        child
        for child in module.children()
        if linear.is_stock_forward(unwrapped(type(child).forward)) and "forward" not in vars(child)
    ]
    if len(layers) <= 2:
        return []
    linear.attention_layers.update({id(layer): layer for layer in layers})
    return [add_route(layer, "forward", linear.linear_route) for layer in layers]


def _is_stock(present: object, at_import: object) -> bool:
    return present is at_import and functions.is_torchs_own(present)


@cache
def _plan_of_function(function: FunctionType) -> Plan:
    return _plan_of(function, None)


class _Identities(tuple[Any, ...]):
    """A key of a cache, for objects that may have no hash. It keeps them alive."""

    def __hash__(self) -> int:
        return hash(tuple(map(id, self)))

    def __eq__(self, other: Any) -> bool:
        return list(map(id, self)) == list(map(id, other))


@cache
def _route_with(forward: FunctionType, replaced: _Identities) -> Route | None:
    if linear.is_stock_forward(forward):
        return linear.linear_route
    substitutes = {id(each): _substitute_for(each) for each in replaced}
    code = unwrap(forward).__code__
    if functions.shares_globals(code) or functions.compares_identities(code):
        return None
    if functions.sets_globals(unwrap(forward)):
        return None
    copy = functions.redecorated(forward, lambda inner: substituting(inner, substitutes))
    shares = _shares_inputs(forward, replaced)

    def route(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if hub.has_replaced_functions(module):
            return forward(module, *args, **kwargs)
        if shares:
            return linear.sharing_inputs(module, copy, module, *args, **kwargs)
        return copy(module, *args, **kwargs)

    return route if copy else None


def _substitute_for(real: Any) -> Any:
    if real is loss.STOCK_CROSS_ENTROPY:
        return Substitute(real, loss.cross_entropy)
    if real is linear.STOCK_LINEAR:
        return Substitute(real, linear.linear)
    if attention.is_registry(real):
        return attention.Registry(real)
    function = hub.function_in(real)
    planner = planner_of(function)
    route = planner.route()

    def call(*args: Any, **kwargs: Any) -> Any:
        if function is not real and hub.is_replaced(real):
            return real(*args, **kwargs)
        if not is_plain_eager():
            return planner.hand_back(None, args, kwargs, NOT_EAGER)
        return route(None, args, kwargs)

    return Substitute(real, call)
