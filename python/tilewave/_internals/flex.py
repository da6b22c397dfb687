"""What serving FlexAttention needs. test_flex.py notices a change in any of it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tilewave._internals import Part

PART = Part("tilewave's FlexAttention")

OPERATORS = "torch._higher_order_ops.flex_attention"
LOWERINGS = "torch._inductor.lowering", "torch._inductor.kernel.flex.flex_attention"
_forward = PART.declare(f"{OPERATORS}:flex_attention")
_backward = PART.declare(f"{OPERATORS}:flex_attention_backward")
PART.declare(f"{OPERATORS}:flex_attention._dispatch_cache")
_lowerings = PART.declare("torch._inductor.lowering:lowerings")
_fallback_handler = PART.declare("torch._inductor.lowering:fallback_handler")
_inductor = PART.declare("torch._inductor.virtualized:V")
_graph_manager = PART.declare("torch._inductor.cudagraph_trees:get_manager")
_DenseKey = PART.declare("torch._C:DispatchKey.CompositeExplicitAutograd")
to_copy = PART.declare("torch:ops.aten._to_copy.default")
# Lets vmap take the `tensor[index]` of a `mask_mod`.
indexing_under_vmap = PART.declare(
    "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex"
)

# Takes PyTorch's function, and then that function's arguments.
Around = Callable[..., Any]


def _wrapped(stock: Callable[..., Any], around: Around) -> Callable[..., Any]:
    return lambda *args, **kwargs: around(stock, *args, **kwargs)


def wrap_calls(around: Around) -> None:
    """Of the forward operator, at every level of a trace. The first argument is the operator."""
    kind = type(_forward.get())
    kind.__call__ = _wrapped(kind.__call__, around)


def wrap_eager_kernels(forward: Around, backward: Around) -> None:
    """Those that run on real tensors, below autograd and all modes."""
    for operator, around in (_forward.get(), forward), (_backward.get(), backward):
        operator.py_kernels[_DenseKey.get()] = _wrapped(
            operator.py_kernels[_DenseKey.get()], around
        )
        operator._dispatch_cache.clear()


def wrap_lowerings(forward: Around, backward: Around, *_: ModuleType) -> None:
    """Inductor's. It raises, with nothing changed, until both have been registered."""
    table = _lowerings.peek()
    pairs = (_forward.get(), forward), (_backward.get(), backward)
    table.update({operator: _wrapped(table[operator], around) for operator, around in pairs})


def inductor_has_cuda_graphs(device: torch.device) -> bool:
    """As with `mode="reduce-overhead"`."""
    manager_of = _graph_manager.peek() if device.type == "cuda" else None
    return manager_of is not None and manager_of(device.index, False) is not None


def lowered_node() -> torch.fx.Node:
    node: torch.fx.Node = _inductor.get().graph.current_node
    return node


def lower_to_call(operator: Any, *args: Any) -> Any:
    """Has Inductor's code call this operator."""
    return _fallback_handler(operator, add_to_fallback_set=False)(*args)
