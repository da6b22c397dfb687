"""What the FLOP meter needs. Importing this never fails: a meter calls `PART.check` as it opens."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint

from tilewave._internals import Part, lacking

PART = Part("tilewave's FLOP meter")

# The code of the frame in which a module runs, where `self` is the module.
MODULE_CALL = PART.declare("torch.nn:Module._wrapped_call_impl.__code__").peek()
# Wraps the `step` of every optimizer.
hook_optimizer_step = PART.declare("torch.optim:Optimizer.profile_hook_step")
# A non-reentrant checkpoint recomputes inside this context manager.
recomputation_hook = PART.declare("torch.utils.checkpoint:_recomputation_hook")
# Inductor runs its compiled code by calling an instance.
compiled_graph = PART.declare("torch._inductor.output_code:CompiledFxGraph")
is_in_bad_fork = PART.declare("torch.cuda:_is_in_bad_fork")
is_profiler_on = PART.declare("torch.autograd:_profiler_enabled")
observe_operators = PART.declare("torch.autograd:_enable_record_function")
# Every profiler calls this as it starts.
PREPARE_PROFILER = "_prepare_trace"
PART.declare(f"torch.autograd.profiler:profile.{PREPARE_PROFILER}")
# Whether this process uses a GPU. Asking it anything else would start a context on it.
has_context: Callable[[int], bool] = (
    PART.declare("torch._C:_cuda_hasPrimaryContext").peek()
    if torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
    else lambda _: False
)

_callbacks = PART.declare("torch._dynamo:callback.callback_handler")
_recording = PART.declare("torch._dynamo:callback.CallbackTrigger.CUDAGRAPH_RECORDING")
_compile_times = PART.declare("torch._dynamo:utils.cumulative_time_spent_ns")
_CustomOp = PART.declare("torch._library.custom_ops:CustomOpDef")
_Overload = PART.declare("torch._ops:OpOverload")
_Packet = PART.declare("torch._ops:OpOverloadPacket")
_python_kernels = PART.declare("torch.library:_impls")
_has_kernel = PART.declare("torch._C:_dispatch_has_kernel")
_has_kernel_for = PART.declare("torch._C:_dispatch_has_kernel_for_dispatch_key")


def call_around_compiling(
    undo: ExitStack, begins: Callable[[Any], None], ends: Callable[[Any], None]
) -> None:
    """If Dynamo has been imported. Its `reset()` drops callbacks, so call this now and again."""
    if (callbacks := _callbacks.peek()) is None or begins in callbacks.start_callbacks:
        return
    callbacks.register_start_callback(begins)
    callbacks.register_end_callback(ends)

    @undo.callback
    def remove() -> None:
        with suppress(ValueError):
            callbacks.remove_start_callback(begins)
            callbacks.remove_end_callback(ends)


def uses_a_gpu() -> bool:
    """Whether the current one has a context."""
    return torch.cuda.is_initialized() and has_context(torch.cuda.current_device())  # type: ignore[no-untyped-call]


def registrations() -> tuple[int, ...]:
    """It changes when Python registers a kernel, or loads a library that may."""
    return len(_python_kernels.get()), len(sys.modules), len(torch.ops.loaded_libraries)


def source_of(graph: Any) -> str:
    """Of a `compiled_graph`. test_products_in_inductors_own_kernels_are_named"""
    return str(graph.source_code)


def post_grad_text(graph: Any) -> str:
    """Of a `compiled_graph`, or "". test_compiled_layers_count_each_mask_once"""
    return getattr(graph, "inductor_post_grad_graph_str", None) or ""


def written_inputs(graph: Any) -> list[int]:
    """The places of those of a `compiled_graph`. test_a_mask_that_the_graph_changes"""
    return list(graph.mutated_input_idxs)


def is_graph_recording(event: Any) -> bool:
    """Whether such a callback tells of the capture of a CUDA graph, and not of a compilation."""
    return event.callback_trigger is _recording.get()


def compile_nanoseconds() -> float:
    """test_the_compilation_of_either_pass_makes_a_step_a_warm_up"""
    spent = _compile_times.peek() or {}
    return float(spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0))


def overloads_of(op: Any) -> list[Any]:
    """Of a custom op, an overload or a packet of overloads. Anything else has none."""
    if isinstance(op, _CustomOp.get()):
        if not hasattr(op, "_opoverload"):
            raise lacking(PART.title, "CustomOpDef._opoverload")
        return [op._opoverload]
    if isinstance(op, _Packet.get()):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, _Overload.get()) else []


def overload_named(name: str) -> Any:
    """That of a name such as "aten.where.self", or None."""
    try:
        return attrgetter(name)(torch.ops) if name.count(".") == 2 else None
    except AttributeError:
        return None


def argument_names(overload: Any, *, only_written: bool = False) -> list[str]:
    arguments = overload._schema.arguments if overload is not None else ()
    return [each.name for each in arguments if each.is_write or not only_written]


def has_own_kernels(name: str) -> bool:
    """False for a composite, and for an overload that only TorchScript has."""
    return _has_kernel(name) and not _has_kernel_for(name, "CompositeImplicitAutograd")
