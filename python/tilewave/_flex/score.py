"""Recognises a `score_mod` that the kernels have: none, a factor, or a soft cap."""

import math

import torch
from torch.fx import GraphModule, Node


def _name_of(node: Node) -> str:
    """The same for a method, a function and an ATen operator."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def scale_and_cap(score_mod: object, scale: float) -> tuple[float, float] | None:
    """For `tilewave.attention`, with a cap of 0 for none. None if the graph does anything else."""
    if not isinstance(score_mod, GraphModule):
        return None
    score, *_, output = score_mod.graph.nodes
    (node,) = output.all_input_nodes or (None,)
    # Going backwards: the factor on the tanh, if there is one, and then that on its argument.
    factors = [1.0]
    while node is not score:
        if node is None or len(node.all_input_nodes) != 1 or node.kwargs:
            return None
        name, (operand,) = _name_of(node), node.all_input_nodes
        others = [each for each in node.args if each is not operand]
        is_number = len(others) == 1 and isinstance(others[0], int | float) and others[0] != 0
        if name == "tanh" and len(factors) == 1:
            factors.append(1.0)
        elif name == "mul" and is_number:
            factors[-1] *= others[0]
        elif name in ("div", "truediv") and is_number and node.args[0] is operand:
            factors[-1] /= others[0]
        elif not _only_follows_the_dtype(name, others):
            return None
        node = operand
    scale *= math.prod(factors)
    cap = abs(factors[0]) if len(factors) == 2 else 0.0
    return (scale, cap) if math.isfinite(scale) else None


def _only_follows_the_dtype(name: str, others: list[object]) -> bool:
    """PyTorch traces a score in the query's dtype, but its kernels hold it in float32."""
    dtypes = [torch.float32], [torch.bfloat16], [torch.float16]
    return name == "convert_element_type" and others in dtypes
