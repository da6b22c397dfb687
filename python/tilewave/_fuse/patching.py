"""Sends the calls of fused modules to their routes, and leaves all others as they are.

`forward` is wrapped on the class, and nothing is stored on a module. So copies, pickles and the
replicas of DataParallel are ordinary modules. A wrapper stays for good, since a checkpoint may have
to recompute a fused forward pass after its block has ended.
"""

from collections.abc import Callable
from functools import update_wrapper
from inspect import signature
from threading import get_ident
from types import FunctionType
from typing import Any
from weakref import finalize

import torch
from torch import nn

from tilewave import _device
from tilewave._fuse import tensors
from tilewave._fuse.history import History, as_in_forward
from tilewave._internals.fuse import (
    is_plain_eager,
    next_node_number,
    running_node,
)
from tilewave._locks import state_lock
from tilewave._untraced import outside_dynamo

# Takes the module, and the call's positional and keyword arguments. It runs only in plain eager
# mode: see is_plain_eager().
Route = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Site:
    """A module that is fused, or has been."""

    def __init__(self) -> None:
        self.routes: dict[object, Route] = {}  # By the function that each stands in for.
        self.is_automatic = False
        self.fusions_without_logits = 0
        self._fusions = 0
        self.history = History()
        # The thread of its last call, if that was a fused forward call and no fusion ended since.
        self.steady_thread: int | None = None

    def add_fusions(self, count: int) -> None:
        self._fusions += count
        self.steady_thread = None

    def is_fused(self, module: nn.Module) -> bool:
        """For the call that is beginning. A recomputation does as its forward pass did."""
        node = running_node()
        wanted = self._is_wanted() if node is None else self.history.recall(node)
        is_plain = is_plain_eager()
        fused = as_in_forward(self, wanted and is_plain) and is_plain
        if wanted and not is_plain:
            tensors.count_handed_back(type(module).__name__, tensors.NOT_EAGER)
        if node is None:
            self.history.note(fused)
        self.steady_thread = get_ident() if fused and node is None else None
        if not self._is_wanted():  # Another thread may have ended the fusion just now.
            self.steady_thread = None
        return fused

    def _is_wanted(self) -> bool:
        return self._fusions > 0 or (self.is_automatic and _is_on_hopper())


_hopper_answers: list[bool] = []


def _is_on_hopper() -> bool:
    """Asks only a process that uses CUDA already."""
    if not _hopper_answers and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        _hopper_answers.append(_device.why_no_kernels() is None)
    return any(_hopper_answers)


_sites: dict[int, Site] = {}  # By the module's id, for as long as it lives.
_originals: dict[object, Any] = {}  # By wrapper.


def unwrapped(method: Any) -> Any:
    """A class's own method, if `method` is our wrapper of it."""
    return _originals.get(method, method) if type(method) is FunctionType else method


def site_of(module: nn.Module) -> Site | None:
    return _sites.get(id(module))


def add_route(module: nn.Module, name: str, route: Route) -> Site:
    """`name` is a method or a property of the module's class."""
    with state_lock:
        owner = next(base for base in type(module).__mro__ if name in vars(base))
        member = vars(owner)[name]
        is_property = isinstance(member, property)
        function = member.fget if is_property else member
        if function not in _originals:
            wrapper = _wrapper_of(function)
            _originals[wrapper] = function
            setattr(owner, name, member.getter(wrapper) if is_property else wrapper)
        if (site := _sites.get(id(module))) is None:
            site = _sites[id(module)] = Site()
            finalize(module, _sites.pop, id(module)).atexit = False
        site.routes[unwrapped(function)] = route
        return site


_UNFUSED = object()


@outside_dynamo
def _serve(
    module: nn.Module, original: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    site = _sites.get(id(module))
    if site is None or (route := site.routes.get(original)) is None:
        return _UNFUSED
    if site.steady_thread == get_ident() and running_node() is None and is_plain_eager():
        site.history.last_number = next_node_number()  # All that is_fused would change.
    elif not site.is_fused(module):
        return _UNFUSED
    return route(module, args, kwargs)


def _wrapper_of(original: FunctionType) -> FunctionType:
    is_compiling, serve, unfused = torch.compiler.is_compiling, _serve, _UNFUSED

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (result := serve(self, original, args, kwargs)) is unfused:
            return original(self, *args, **kwargs)
        return result

    # TorchScript compiles the source of `__wrapped__` in the globals of the wrapper, which
    # therefore uses none itself. Dynamo keeps its graphs, and counts them, on the code object.
    wrapper = FunctionType(
        forward.__code__.replace(), original.__globals__, closure=forward.__closure__
    )
    update_wrapper(wrapper, original)
    vars(wrapper)["__signature__"] = signature(original)  # For getfullargspec.
    return wrapper
