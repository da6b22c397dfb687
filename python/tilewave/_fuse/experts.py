"""The experts of a `transformers` mixture, which get their function from `ExpertsInterface`."""

from dataclasses import dataclass, field
from inspect import getclosurevars
from typing import Any

import torch
from torch import Tensor, nn

from tilewave._fuse import attention, tensors
from tilewave._fuse.match_experts import ExpertsPlan, plan_for
from tilewave._internals.transformers import implementation_of_experts
from tilewave._library import ops

_INTERFACE = "transformers.integrations.moe"
# With more, its attributes keep changing.
_MAX_PLANS = 32


def is_from_the_interface(forward: Any) -> bool:
    """Whether this is the `forward` that `use_experts_implementation` gives a class."""
    return forward.__globals__.get("__name__") == _INTERFACE and (
        "experts_interface" in forward.__code__.co_freevars
    )


@dataclass
class Experts:
    """The route of one class."""

    forward: Any
    _plans: dict[object, list[ExpertsPlan]] = field(default_factory=dict)  # By implementation.

    def __post_init__(self) -> None:
        cells = getclosurevars(self.forward).nonlocals
        self._interface, self._eager = cells["experts_interface"], cells["original_forward"]

    def plan(self, module: Any) -> ExpertsPlan:
        name = implementation_of_experts(module.config)
        function = self._interface.get(name, self._eager)
        # Another library's function may communicate or quantise, which no small example shows.
        if function is not self._eager and function.__module__ != _INTERFACE:
            return ExpertsPlan(reason=f'it has experts_implementation="{name}"')
        plans = self._plans.setdefault(function, [])
        for plan in plans:
            if plan.check(module) is not None:
                return plan
        if len(plans) >= _MAX_PLANS:
            return ExpertsPlan(reason="its attributes keep changing")
        plans.append(plan_for(function, module))
        return plans[-1]

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plan = self.plan(module)
        reason = plan.reason or "it is not given tokens, their experts and their weights"
        if not plan.reason and len(args) == 3 and not kwargs:
            x, choices, weights = args
            result = mix(plan, x, choices, weights, [getattr(module, n) for n in plan.parameters])
            if isinstance(result, Tensor):
                return result
            reason = result
        tensors.count_handed_back(type(module).__name__, reason)
        return self.forward(module, *args, **kwargs)


def mix(
    plan: ExpertsPlan, x: Tensor, choices: Tensor, weights: Tensor, stored: list[Tensor]
) -> Tensor | str:
    """The result, or why there is none. `stored` are the plan's parameters."""
    if not all(map(tensors.is_ordinary, (x, choices, weights, *stored))):
        return tensors.NOT_PLAIN
    if not (tensors.has_kernels(x.device) and attention.is_hopper(x.device)):
        return f"device {x.device}"
    dtype = tensors.autocast_dtype() or stored[0].dtype
    if x.is_cuda and dtype not in (torch.bfloat16, torch.float16):
        return f"dtype {dtype}"
    if any(each.dtype not in tensors.DTYPES for each in (x, weights, *stored)):
        return "a dtype that is not 16-bit or float32"
    # The model's code saves sorted copies of these three, so the program may change them in place.
    saves = torch.is_grad_enabled()
    given = x.to(dtype, copy=saves), choices.to(torch.int64, copy=saves)
    out = plan.run(*given, weights.to(torch.float32, copy=saves), stored)
    if out is None:
        return "a dispatch mode, or sizes that are 0, do not fit or are no multiples of 8"
    ops._count("layers.served" if out.is_cuda else "layers.handed_back")
    return out.to(x.dtype)
