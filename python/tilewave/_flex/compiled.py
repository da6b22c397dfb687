"""In place of Inductor's lowerings of FlexAttention: calls of two operators of ours."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewave._compiler import is_being_compiled, note_switched_trace
from tilewave._flex import passes
from tilewave._flex.call import Call, places_read
from tilewave._flex.mask import BlockList, BlockMask
from tilewave._flex.source import function_of, source_of
from tilewave._internals.flex import lower_to_call, lowered_node
from tilewave._library import ops

# A kernel option that says that the call was traced under enable(). It reaches the backward graph,
# which is compiled later and cached apart.
_MARK = "TILEWAVE"


def mark_call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The arguments are the operator, and then its own."""
    if len(args) > 7 and _MARK not in args[7] and is_being_compiled(*args[1:4]):
        note_switched_trace()
        if ops._is_enabled():
            args = *args[:7], args[7] | {_MARK: True}, *args[8:]
    return stock(*args, **kwargs)


def _mask_of(
    lists: list[Tensor],
    block: list[int],
    source: str,
    tensors: list[Tensor],
    numbers: list[int],
    is_number: list[bool],
    reads: list[bool],
    is_lasting: bool,
) -> BlockMask | None:
    if not lists:
        return None
    function, kinds = function_of(source), (iter(tensors), iter(numbers))
    values = [next(kinds[each]) for each in is_number]
    full = BlockList(*lists[2:]) if lists[2:] else None

    def rule(*places: Tensor) -> Any:
        return function(*places, *values)

    return BlockMask(BlockList(*lists[:2]), full, block, rule, reads, is_lasting)


def _define(name: str, tensors: str, results: str, run: Callable[..., Any]) -> None:
    count = tensors.count("Tensor")

    def real(*args: Any) -> Any:
        with torch.no_grad():
            return run(*args[:count], _mask_of(*args[count:-2]), *args[-2:])

    torch.library.define(
        name,
        f"({tensors}, Tensor[] lists, SymInt[] block, str source, Tensor[] tensors, "
        "SymInt[] numbers, bool[] is_number, bool[] reads, bool is_lasting, float scale, "
        f"float cap) -> ({results})",
    )
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, lambda *args: run(*args[:count], None, *args[-2:]))


_INPUTS = "Tensor q, Tensor k, Tensor v"
_define("tilewave::_flex", _INPUTS, "Tensor, Tensor", passes.forward)
_define(
    "tilewave::_flex_backward",
    f"{_INPUTS}, Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse",
    "Tensor, Tensor, Tensor",
    passes.backward,
)


def _last_arguments(call: Call, mask_at: int, is_backward: bool) -> list[Any] | None:
    """Those after the operator's tensors, or None. The node has `block_mask` at `mask_at`."""
    if _MARK not in call.options:
        return None
    nodes: Any = lowered_node().args
    inputs, counts = [each.meta["val"] for each in nodes[:3]], nodes[mask_at][2]
    mask_mod = call.block_mask[-1].graph_module
    source = source_of(mask_mod)
    options = replace(call, score_mod=call.score_mod.graph_module).kernel_options(
        inputs, counts.meta["val"], source and mask_mod, is_backward
    )
    if options is None:
        return None
    is_number = [not hasattr(each, "get_device") for each in call.mask_values]
    return [
        [each for each in call.lists if each is not None and call.has_mask],
        call.block,
        source,
        *(_those(call.mask_values, is_number, wanted) for wanted in (False, True)),
        is_number,
        places_read(mask_mod),
        counts.op == "placeholder",
        *options,
    ]


def _those(values: Sequence[Any], kinds: list[bool], wanted: bool) -> list[Any]:
    return [value for value, kind in zip(values, kinds, strict=True) if kind == wanted]


def _unmarked(args: tuple[Any, ...], at: int) -> tuple[Any, ...]:
    options = {name: value for name, value in args[at].items() if name != _MARK}
    return *args[:at], options, *args[at + 1 :]


def forward(stock: Callable[..., Any], *args: Any) -> Any:
    if (last := _last_arguments(Call(*args[3:]), 4, is_backward=False)) is None:
        return stock(*_unmarked(args, 6))
    out, lse = lower_to_call(ops._flex.default, *args[:3], *last)
    return out, lse, lse  # Nothing reads the third.


def backward(stock: Callable[..., Any], *args: Any) -> Any:
    if (last := _last_arguments(Call(args[7], *args[9:]), 9, is_backward=True)) is None:
        return stock(*_unmarked(args, 11))
    return *lower_to_call(ops._flex_backward.default, *args[:7], *last), ()
