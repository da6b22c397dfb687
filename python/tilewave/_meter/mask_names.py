"""Tells the library which attention calls of a graph from Inductor have the same mask.

A mask's name is the expression that makes it. The library hands names to calls in the order in
which they run, so a graph gets none unless that order is certain or does not matter.
"""

import ast
import re
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from tilewave._meter.expressions import Value, Values
from tilewave._meter.fx_text import Graph, Node, names_in, parse
from tilewave._meter.native import Recorder

_name_masks, _drop_names = Recorder.name_masks, Recorder.drop_mask_names
_forget_all, _forget_counts_of = Recorder.forget_forward_counts, Recorder.forget_counts_of
_mark_refilling = Recorder.mark_refilling
_FEW_INPUTS = 8  # To pass on each of an optimizer's would cost the host more than a count does.
_FLEX = "higher_order.flex_attention"
_ATTENTION = re.compile(
    r"aten\._(scaled_dot_product_\w+_attention(_for_cpu|_overrideable)?|\w+_attention_forward)\.|"
    rf"tilewave\.(attention|_fallback)\.|{_FLEX}\b"
)
# What may attend from within: a custom operator, a loop, a nested region.
_OPAQUE = re.compile(
    r"torch\.ops\.(?!"
    r"(aten|prims|inductor|tilewave|mkl|mkldnn|onednn|_c10d_functional|_dtensor|symm_mem|fsdp)\.|"
    r"higher_order\.(triton_kernel_wrapper_mutation|flex_attention|\w+_rng_state))"
)

# For each masked call, its mask's index or -1. For each mask, an expression and the places of the
# inputs that it reads, or "" if it reads more.
MaskNames = tuple[list[int], list[tuple[str, list[int]]]]
# A graph's names, whether it is opaque, and the inputs that it writes to. These are builtins, since
# they are kept on an object that Inductor may pickle.
GraphMasks = tuple[MaskNames | None, bool, list[int]]


def read_masks(text: str, written: list[int]) -> GraphMasks | None:
    """From a post-grad graph's text, and the places of the inputs that it writes to.

    None if its calls need no care.
    """
    names, is_opaque = None, _OPAQUE.search(text) is not None
    if not is_opaque and _ATTENTION.search(text):
        with suppress(SyntaxError, RecursionError):
            names = _names_of(parse(text))
    return (names, is_opaque, written) if names or is_opaque or written else None


def call_with_masks(
    call: Callable[..., object], graph: object, inputs: list[object], masks: GraphMasks
) -> object:
    """The graph empties `inputs`, and nothing here keeps one alive that it would free."""
    names, is_opaque, written = masks
    changed = [inputs[place] for place in written] if len(written) <= _FEW_INPUTS else None
    if names:
        _give(names, inputs)
    elif is_opaque:
        _mark_refilling(True)
    try:
        return call(graph, inputs)
    finally:
        if names:
            _drop_names()
        elif is_opaque:
            _mark_refilling(False)
        # Their versions change before the call, or through `data` not at all.
        if changed is None:
            _forget_all()
        elif changed:
            _forget_counts_of(changed)


def _give(names: MaskNames, inputs: list[object]) -> None:
    order, masks = names
    expressions, tensors = [], []
    for expression, places in masks:
        read = [inputs[place] for place in places]
        numbers = [each if type(each) is int else None for each in read]
        tensors.append([each for each in read if isinstance(each, Tensor)])
        is_known = expression and numbers.count(None) == len(tensors[-1])
        expressions.append(f"{expression} {numbers}" if is_known else "")
    _name_masks(order, expressions, tensors)


def _names_of(graph: Graph) -> MaskNames | None:
    nodes = graph.nodes
    calls = {name: mask for name, node in nodes.items() if (mask := _mask_of(node))}
    # The meter may not read the masks of some operator, which would then take no names.
    if len({nodes[name].op for name in calls}) != 1:
        return None
    if not all(_takes_a_name(nodes[name]) for name in calls):
        return None
    values = Values(graph)
    used = [values.of(*mask) for mask in calls.values()]
    if len(set(used)) > 1 and not _run_in_order(graph, list(calls)):
        return None
    masks = [each for each in dict.fromkeys(used) if each is not None]
    order = [-1 if each is None else masks.index(each) for each in used]
    return (order, [_over_inputs(graph, each) for each in masks]) if masks else None


def _mask_of(node: Node) -> list[ast.expr]:
    if not (_ATTENTION.match(node.op) and isinstance(node.code, ast.Call)):
        return []
    if node.op == _FLEX:  # The block mask, and what its function captured.
        return [*node.code.args[4:5], *node.code.args[8:]]
    mask = node.argument("attn_bias", "attn_mask", "bias", "mask")
    return [] if mask is None else [mask]


def _takes_a_name(node: Node) -> bool:
    """A packed call does not, nor does FlexAttention that was compiled before any meter."""
    if node.op == _FLEX:
        assert isinstance(node.code, ast.Call)
        return len(node.code.args) == 9 and "'TILEWAVE'" in ast.unparse(node.code.args[6])
    return node.argument("cum_seq_q", "cu_seqlens_q") is None


def _run_in_order(graph: Graph, calls: list[str]) -> bool:
    """Whether each needs the data of the one before, so that Inductor cannot reorder them."""
    places = {name: place for place, name in enumerate(calls)}
    latest: dict[str, int] = {}  # The last of the calls that each node has to wait for.
    waits_for = []
    for name, node in graph.nodes.items():
        before = max((latest.get(each, -1) for each in names_in(node.code)), default=-1)
        latest[name] = -1 if node.is_number or node.is_empty else places.get(name, before)
        if name in places:
            waits_for.append(before)
    return waits_for == list(range(-1, len(calls) - 1))


def _over_inputs(graph: Graph, mask: Value) -> tuple[str, list[int]]:
    if all(leaf in graph.inputs for leaf in mask.leaves):
        return mask.digest, [graph.inputs[leaf] for leaf in mask.leaves]
    return "", []
