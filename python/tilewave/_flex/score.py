"""Recognises a `score_mod` that the kernels have: none, a factor, or a soft cap.

Dynamo makes an argument of a captured number that it has seen change, so the scale and the cap are
Python source: a function of what `score_mod` captured.
"""

import operator
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

_PLACES = 5  # The first arguments: the score, the batch, the head, the query and the key.
_SIGNS = {operator.mul: "*", operator.truediv: "/"}


def _name_of(node: Node) -> str:
    """The same for a method, a function and an ATen operator."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def scale_and_cap(score_mod: object, scale: float, is_number: Sequence[bool]) -> str | None:
    """For `tilewave.attention`, with a cap of 0 for none. None if the graph does anything else."""
    if not isinstance(score_mod, GraphModule):
        return None
    score, *_, output = nodes = list(score_mod.graph.nodes)
    numbers = _numbers_in(nodes, is_number)
    (node,) = output.all_input_nodes or (None,)
    # Going backwards: the factor on the tanh, if there is one, and then that on its argument.
    factors = ["1.0"]
    while node is not score:
        operands = [each for each in node.all_input_nodes if each not in numbers] if node else []
        if node is None or len(operands) != 1 or node.kwargs:
            return None
        name, (operand,) = _name_of(node), operands
        others = [each for each in node.args if each is not operand]
        number = _text(others[0], numbers) if len(others) == 1 else None
        if name == "tanh" and len(factors) == 1:
            factors.append("1.0")
        elif name == "mul" and number:
            factors[-1] += f" * {number}"
        elif name in ("div", "truediv") and number and node.args[0] is operand:
            factors[-1] += f" / {number}"
        elif not _only_follows_the_dtype(name, others):
            return None
        node = operand
    cap = f"abs({factors[0]})" if len(factors) == 2 else "0.0"
    return f"def forward(self, *values): return {scale} * ({') * ('.join(factors)}), {cap}"


def _numbers_in(nodes: list[Node], is_number: Sequence[bool]) -> dict[Node, str]:
    """The source of each node that is a Python number."""
    captured = {node: f"values[{at}]" for at, node in enumerate(nodes[_PLACES:][: len(is_number)])}
    numbers = {node: captured[node] for node, kind in zip(captured, is_number, strict=True) if kind}
    for node in nodes:
        inputs = node.all_input_nodes
        if _name_of(node) in ("item", "_local_scalar_dense") and inputs and inputs[0] in captured:
            numbers[node] = f"{captured[inputs[0]]}.item()"
        elif node.target in _SIGNS and all(sides := [_text(x, numbers) for x in node.args]):
            numbers[node] = f"({sides[0]} {_SIGNS[node.target]} {sides[1]})"
    return numbers


def _text(value: object, numbers: dict[Node, str]) -> str | None:
    if isinstance(value, Node):
        return numbers.get(value)
    return str(value) if isinstance(value, int | float) and 0 < abs(value) < torch.inf else None


def _only_follows_the_dtype(name: str, others: list[object]) -> bool:
    """PyTorch traces a score in the query's dtype, but its kernels hold it in float32."""
    dtypes = [torch.float32], [torch.bfloat16], [torch.float16]
    return name == "convert_element_type" and others in dtypes
