"""Other libraries' kernels that pass by PyTorch's dispatcher: each is counted, or else named.

The wrappers stay once the first meter has opened. Taking them away would make `torch.compile`
compile again at each meter.
"""

import re
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import torch

from tilewave._import_hook import when_imported
from tilewave._meter.native import Recorder, ignoring
from tilewave._untraced import never_compiled

_is_recording = Recorder.is_recording

# The functions that launch products or attention, by module.
_ENTRY_POINTS = {
    "deep_gemm": ".*gemm_.*[nt][nt].*",
    "flash_attn.cute.interface": "_flash_attn_(fwd|bwd)",
    "flash_attn_2_cuda": "(varlen_)?(fwd|bwd).*",
    "grouped_gemm_backend": "gmm",
    "transformer_engine_torch": ".*_gemm|fused_attn_(fwd|bwd)",
}
_LIGERS_EXPERTS = "liger_fused_moe"


def name_call(name: str) -> None:
    """List a call as uncounted, if a meter is open."""
    Recorder.record_uncounted(name, torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """While a meter records, calls go to `around`, with the original first."""
    original = getattr(owner, name)

    @wraps(original)
    @never_compiled
    def wrapper(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or not _is_recording():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def _name_entry_points(pattern: str, module: Any) -> None:
    def call(name: str, original: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        name_call(name)
        return original(*args, **kwargs)

    names = [name for name in dir(module) if re.fullmatch(pattern, name)]
    if not names:
        raise AttributeError(pattern)  # It is still being imported.
    for name in filter(lambda name: callable(getattr(module, name)), names):
        original = getattr(module, name)
        _wrap(module, name, partial(call, f"{module.__name__}.{name}"))
        for other in list(sys.modules.values()):  # These may have imported it by its name.
            if type(other) is ModuleType and vars(other).get(name) is original:
                setattr(other, name, getattr(module, name))


@never_compiled
def _launch_triton(original: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    kernel = original(*args, **kwargs)
    if kernel is not None and not kwargs.get("warmup"):
        if (multiplies := getattr(kernel, "tilewave_multiplies", None)) is None:
            multiplies = kernel.tilewave_multiplies = _has_products(kernel)
        if multiplies:
            name_call(f"Triton kernel {kernel.name}")
    return kernel


def _has_products(kernel: Any) -> bool:
    """By its intermediate code, which holds the functions that it calls. Gluon has no TTIR."""
    code = kernel.asm.get("ttir") or kernel.asm.get("ttgir") or ""
    return re.search(r"\b(tt\.dot|ttng\.(warp_group_dot|tc_gen5_mma))", code) is not None


def _unrecorded(original: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    with ignoring():
        return original(*args, **kwargs)


def _experts_forward(original: Callable[..., Any], ctx: Any, *args: Any) -> Any:
    if len(args) != 5:  # Another version's, whose kernels are then named.
        return original(ctx, *args)
    x, gate_up, down, choices, _ = args
    out = _unrecorded(original, ctx, *args)
    first, second = (2 * choices.numel() * each.shape[1:].numel() for each in (gate_up, down))
    ctx.tilewave_flops = first, second
    Recorder.record_products(_LIGERS_EXPERTS, x, first + second, first + second)
    return out


def _experts_backward(original: Callable[..., Any], ctx: Any, grad: Any, *others: Any) -> Any:
    if grad is None or not hasattr(ctx, "tilewave_flops"):
        return original(ctx, grad, *others)
    grads = _unrecorded(original, ctx, grad, *others)
    (first, second), (x, gate_up, down, *_) = ctx.tilewave_flops, ctx.needs_input_grad
    useful = first * (x + gate_up) + second * ((x or gate_up) + down)  # It computes all four.
    Recorder.record_products(_LIGERS_EXPERTS, grad, useful, 2 * (first + second))
    return grads


def _count_ligers_experts(module: Any) -> None:
    _wrap(module.LigerFusedMoEFunction, "forward", _experts_forward)
    _wrap(module.LigerFusedMoEFunction, "backward", _experts_backward)


@cache
def watch_other_libraries() -> None:
    """Now, or whenever they are imported."""
    when_imported(["triton.runtime.jit"], lambda jit: _wrap(jit.JITFunction, "run", _launch_triton))
    when_imported(["liger_kernel.ops.fused_moe"], _count_ligers_experts)
    for module, pattern in _ENTRY_POINTS.items():
        when_imported([module], partial(_name_entry_points, pattern))
