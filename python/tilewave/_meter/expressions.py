"""Numbers the values of a graph, so that two which must be equal are known to be."""

import ast
import re
from hashlib import sha256
from typing import NamedTuple

import torch

from tilewave._meter.fx_text import Graph, Node, names_in

# Besides views and pointwise operators, those that masks are made with. Equal arguments give equal
# results, which is not so for one that is random, leaves memory unfilled or scatters by an index.
_PURE = re.compile(
    r"aten\.(full|scalar_tensor|arange|constant_pad_nd|clone|copy|cat|repeat|index|cumsum|any|"
    r"tril|triu|slice_scatter|select_scatter|sym_size|_unsafe_view|_to_copy)\.|"
    r"prims\.(iota|convert_element_type)\.|tilewave\.(_summarise_mask|_summarise_sequences|_copy)\."
)
_GLOBALS = {"torch", "device", "inf", "nan"}


class Value(NamedTuple):
    """A pure expression, and the inputs and the other nodes that it is an expression of."""

    digest: str
    leaves: tuple[str, ...]


class Values:
    """None stands for a value that may change while the graph runs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[str, Value | None] = {}
        self._written = {
            self._owner(name) for node in graph.nodes.values() for name in node.written()
        }

    def of(self, *codes: ast.expr) -> Value | None:
        """Of expressions over the graph's names."""
        names = [name for code in codes for name in names_in(code) if name not in _GLOBALS]
        leaves: dict[str, int] = {}
        parts = []
        for name in names:
            if name not in self._known:
                self._known[name] = self._of_name(name)
            if (value := self._known[name]) is None:
                return None
            places = [leaves.setdefault(leaf, len(leaves)) for leaf in value.leaves]
            parts.append((value.digest, places))
        shapes = [re.sub(r"Name\(id='(\w+)'", _unnamed, ast.dump(code)) for code in codes]
        return Value(sha256(repr((shapes, parts)).encode()).hexdigest(), tuple(leaves))

    def _of_name(self, name: str) -> Value | None:
        node = self._graph.nodes.get(name)
        if self._owner(name) in self._written or not (node or name in self._graph.inputs):
            return None
        if node and _is_pure(node):
            return self.of(node.code)
        if node and isinstance(node.code, ast.Attribute):
            source = self._graph.subgraphs.get(node.code.attr)
            if source and "self." not in source:
                return Value(sha256(source.encode()).hexdigest(), ())
        return Value("", (name,))

    def _owner(self, name: str) -> str:
        """The first node or input whose memory this one may share."""
        while node := self._graph.nodes.get(name):
            match node.code:
                case ast.Subscript(value=ast.Name(id=base)):
                    name = base
                case ast.Call(args=[ast.Name(id=base), *_]) if _may_alias(node):
                    name = base
                case _:
                    break
        return name


def _unnamed(found: re.Match[str]) -> str:
    return found[0] if found[1] in _GLOBALS else "Name("


def _is_pure(node: Node) -> bool:
    if (overload := node.overload) is None:
        return isinstance(node.code, ast.BinOp | ast.UnaryOp | ast.Subscript)
    if node.written() or torch.Tag.nondeterministic_seeded in overload.tags:
        return False
    return bool(overload.is_view or torch.Tag.pointwise in overload.tags or _PURE.match(node.op))


def _may_alias(node: Node) -> bool:
    return not node.is_number and (
        not _is_pure(node) or node.overload.is_view or "_unsafe_view" in node.op
    )
