"""What `fuse` needs. Importing this never fails: `fuse` calls `PART.check` first."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from inspect import unwrap
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from tilewave._internals import Part

PART = Part("tilewave.fuse")

# The autograd node that this thread is running, or None outside a backward pass.
running_node: Callable[[], Any] = PART.declare("torch._C:_current_autograd_node").peek()
# Each thread numbers the nodes that it makes.
next_node_number: Callable[[], int] = PART.declare("torch._C._autograd:_get_sequence_nr").peek()
count_dispatch_modes: Callable[[], int] = PART.declare("torch._C:_len_torch_dispatch_stack").peek()

_is_transformed = PART.declare("torch._C:_are_functorch_transforms_active").peek()
_is_tracing = PART.declare("torch._C:_is_tracing").peek()
_count_function_modes = PART.declare("torch._C:_len_torch_function_stack").peek()
_function_modes = PART.declare("torch.overrides:_get_current_function_mode_stack")
_DefaultDevice = PART.declare("torch.utils._device:DeviceContext")
_has_kernel_for = PART.declare("torch._C:_dispatch_has_kernel_for_dispatch_key")
_GLOBAL_HOOKS = [
    PART.declare(f"torch.nn.modules.module:_global_{kind}_hooks").peek()
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_is_forward_ad_enabled = PART.declare("torch._C:_is_fwd_grad_enabled")
_saved_tensor_hooks = PART.declare("torch._C._autograd:_top_saved_tensors_default_hooks").peek()
_WithoutFunctionModes = PART.declare("torch._C:DisableTorchFunction")
_WithoutDispatchModes = PART.declare("torch._C:_DisableTorchDispatch")
PART.declare("torch.autograd.forward_ad:_current_level")
# Without any that a program had patched before it imported tilewave.
_STOCK_CALLS = tuple(
    call
    for call in (nn.Module.__call__, PART.declare("torch.nn:Module._call_impl").peek())
    if getattr(call, "__globals__", {}).get("__name__") == nn.Module.__module__
)


def is_in_custom_forward() -> bool:
    """That of an `autograd.Function`, such as a reentrant checkpoint's."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def running_checkpoint() -> tuple[object, object | None] | None:
    """The frame of the non-reentrant checkpoint that tensors are now saved to, if there is one.

    With it comes an object that stands for this recomputation, or None in the forward pass.
    test_a_checkpoints_passes_may_be_watched_apart
    """
    hooks = _saved_tensor_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return (cells["frame"].cell_contents, None) if "frame" in cells else None


@contextmanager
def without_modes() -> Iterator[None]:
    """Hides operators from the caller's modes, such as a selective checkpoint's or a device's."""
    with _WithoutFunctionModes(), _WithoutDispatchModes():
        yield


def number_of(node: Any) -> int:
    """test_a_recomputation_takes_the_route_of_its_forward_pass"""
    return int(node._sequence_nr())


def is_plain_eager() -> bool:
    """False wherever something would see or change the operators that a fused layer leaves out."""
    if _is_transformed() or _is_tracing():
        return False
    # A recomputation has tangents only if its forward pass had, which was then not fused.
    if forward_ad._current_level >= 0 and running_node() is None:
        return False
    return not _count_function_modes() or _has_only_default_devices()


def _has_only_default_devices() -> bool:
    return all(type(mode) is _DefaultDevice.get() for mode in _function_modes())


def is_bare(module: nn.Module) -> bool:
    """Whether calling it runs only its class's `forward`: test_fuse_changes.py"""
    own = vars(module)  # Several times as fast as attributes, since Module has a __getattr__.
    kind = type(module)
    return not (
        (kind.__call__, kind._call_impl) != _STOCK_CALLS
        or "_call_impl" in own
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or own.get("_compiled_call_impl") is not None
        or any(_GLOBAL_HOOKS)
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether it came from `torch.compile(module)`: test_fuse_changes.py"""
    return "_orig_mod" in module._modules


def has_children(module: nn.Module) -> bool:
    return bool(module._modules)


def has_only_bare_leaves(module: nn.Module, is_known: Callable[[type], bool]) -> bool:
    """Whether each child is bare, has no children, and is of a known class."""
    for child in module._modules.values():
        if child is None or not (is_known(type(child)) and is_bare(child)) or child._modules:
            return False
    return True


def forward_hooks(module: nn.Module) -> Iterable[object]:
    """All that see what it returns."""
    return *module._forward_hooks.values(), *_GLOBAL_HOOKS[0].values()


def has_autocast_rule(operator: str) -> bool:
    return bool(_has_kernel_for(f"aten::{operator}", "AutocastCUDA"))
