"""A traced `mask_mod` as Python source that takes many places at once, by broadcasting.

Inductor's caches can hold such text. And vmap would cost more than the mask's own operators do.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewave._internals.flex import to_copy

_aten = torch.ops.aten
_INDEX = _aten.index.Tensor
_ALSO_POINTWISE = torch.ops.prims.convert_element_type.default, to_copy.get()
_ON_NUMBERS = operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg
_SCOPE = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
_PLACES = 4  # The first arguments: the batch, the head, the query and the key.


def source_of(mask_mod: GraphModule) -> str | None:
    """None if it does more to a place than pointwise operators and indexing do."""
    graph = Graph()
    graph.output(graph.graph_copy(mask_mod.graph, {}))
    varying = set(list(graph.nodes)[:_PLACES])
    for node in list(graph.nodes):
        if node.op in ("placeholder", "output"):
            continue
        if not (hasattr(node.target, "tags") or node.target in _ON_NUMBERS):
            return None
        if varying.isdisjoint(node.all_input_nodes):
            continue
        if node.target is _INDEX:
            _join_indices(node, varying)
        elif not _broadcast(node, varying):
            return None
        varying.add(node)
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    is_valid = all(_is_one_element(each, varying) for each in graph.nodes if each in varying)
    return graph.python_code("self").src if is_valid else None


def _join_indices(node: Node, varying: set[Node]) -> None:
    """`table[b][k]` becomes `table[b, k]`."""
    arguments: Any = node.args
    table, indices = arguments
    if table in varying and table.target is _INDEX:
        node.args = table.args[0], [*table.args[1], *indices]


def _broadcast(node: Node, varying: set[Node]) -> bool:
    if not (
        torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _ALSO_POINTWISE
    ):
        return False
    # Beside a tensor with dimensions, one without would no longer decide the result's dtype.
    for each in node.all_input_nodes:
        if each not in varying and isinstance(value := each.meta.get("val"), torch.Tensor):
            if value.device != node.meta["val"].device:
                return False
            with node.graph.inserting_before(node):
                wider = node.graph.call_function(_aten.reshape.default, (each, [1, 1, 1]))
            node.replace_input_with(each, wider)
    return True


def _is_one_element(node: Node, varying: set[Node]) -> bool:
    """For each place."""
    is_looked_up = node.target is not _INDEX or node.args[0] not in varying
    return node.op == "placeholder" or (node.meta["val"].dim() == 0 and is_looked_up)


@lru_cache
def function_of(source: str) -> Callable[..., Any]:
    scope: dict[str, Any] = dict(_SCOPE)
    exec(source, scope)
    return partial(scope["forward"], None)
