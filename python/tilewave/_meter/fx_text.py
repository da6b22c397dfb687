"""Reads an FX graph back from its text, which is all of it that Inductor's compiled code keeps."""

import ast
import re
from typing import Any, NamedTuple

from tilewave._internals import meter as internals

# Under a checkpoint these run each random operator, such as attention. It is at this place.
_RANDOM_CALLERS = {
    "higher_order.run_and_save_rng_state": 0,
    "higher_order.run_with_rng_state": 1,
    "higher_order.graphsafe_run_with_rng_state": 0,
}
_EMPTY = re.compile(r"\w+\[([^\]]*, )?0[,\]]")  # As "f32[4, 0][1, 1]cpu".


class Node(NamedTuple):
    """One assignment."""

    code: ast.expr
    op: str  # As "aten.where.self", if it calls one of `torch.ops`.
    is_number: bool
    is_empty: bool = False  # It has no elements, so what reads it need not wait for it.

    @property
    def overload(self) -> Any:
        """None for all that has no schema, such as a higher-order operator."""
        return internals.overload_named(self.op)

    def argument(self, *names: str) -> ast.expr | None:
        """The one that has any of these names in the operator's schema, unless it is None."""
        given = self._by_name()
        found = [given[name] for name in names if name in given]
        return found[0] if found and not _is_none(found[0]) else None

    def written(self) -> list[str]:
        """The names of what it may write to."""
        if self.is_number or not isinstance(self.code, ast.Call):
            return []
        if self.op == "higher_order.flex_attention":
            return []
        if self.overload is None:
            return names_in(self.code)
        given, names = self._by_name(), internals.argument_names(self.overload, only_written=True)
        return [each for name in names if name in given for each in names_in(given[name])]

    def _by_name(self) -> dict[str | None, ast.expr]:
        assert isinstance(self.code, ast.Call)
        by_place = zip(internals.argument_names(self.overload), self.code.args, strict=False)
        return {**dict(by_place), **{each.arg: each.value for each in self.code.keywords}}


class Graph(NamedTuple):
    """Its nodes are in an order in which they could run."""

    inputs: dict[str, int]  # The place of each.
    nodes: dict[str, Node]
    subgraphs: dict[str, str]  # The code of each, without its comments.


def names_in(code: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(code) if isinstance(each, ast.Name)]


def parse(text: str) -> Graph:
    """Raises SyntaxError for text of any other form."""
    match ast.parse(text.replace("class <lambda>(", "class Lambda(")).body:
        case [ast.ClassDef(body=[ast.FunctionDef(args=header, body=[*lines, _]), *classes])]:
            inputs = {each.arg: place for place, each in enumerate(header.args[1:])}
        case _:
            raise SyntaxError("not a graph")
    nodes = {}
    for line in lines:
        match line:
            case ast.Assign(value=code) if _is_none(code):
                pass  # It frees what is no longer needed.
            case ast.Assign(targets=[ast.Name(id=name)], value=code):
                nodes[name] = _node_of(code, is_number=False)
            case ast.AnnAssign(ast.Name(id=name), ast.Constant(str(kind)), ast.expr() as code):
                node = _node_of(code, is_number=kind.startswith("Sym("))
                nodes[name] = node._replace(is_empty=_EMPTY.match(kind) is not None)
            case _:
                raise SyntaxError("not a node")
    subgraphs = {
        each.name: ast.unparse(each.body[0]) for each in classes if isinstance(each, ast.ClassDef)
    }
    return Graph(inputs, nodes, subgraphs)


def _is_none(code: ast.expr) -> bool:
    return isinstance(code, ast.Constant) and code.value is None


def _node_of(code: ast.expr, *, is_number: bool) -> Node:
    if not (isinstance(code, ast.Call) and ast.unparse(code.func).startswith("torch.ops.")):
        return Node(code, "", is_number)
    op = ast.unparse(code.func).removeprefix("torch.ops.")
    if (place := _RANDOM_CALLERS.get(op)) is None:
        return Node(code, op, is_number)
    call = ast.Call(code.args[place], code.args[place + 1 :], code.keywords)
    return _node_of(call, is_number=is_number)
