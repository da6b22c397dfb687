"""In place of Inductor's lowerings of FlexAttention: calls of two operators of ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewave._compiler import is_being_compiled, note_switched_trace
from tilewave._flex import passes
from tilewave._flex.call import Call, are_numbers, places_read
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


def _mask_and_options(
    lists: list[Tensor],
    block: list[int],
    reads: list[bool],
    is_lasting: bool,
    mask_source: str,
    score_source: str,
    tensors: list[Tensor],
    numbers: list[int],
    is_number: list[bool],
    for_score: int,
) -> tuple[BlockMask | None, float, float]:
    """Of what the two functions captured, the first `for_score` values are `score_mod`'s."""
    kinds = iter(tensors), iter(numbers)
    values = [next(kinds[each]) for each in is_number]
    scale, cap = function_of(score_source)(*values[:for_score])
    if not lists:
        return None, scale, cap
    full = BlockList(*lists[2:]) if lists[2:] else None

    def rule(*places: Tensor) -> Any:
        return function_of(mask_source)(*places, *values[for_score:])

    return BlockMask(BlockList(*lists[:2]), full, block, rule, reads, is_lasting), scale, cap


def _define(name: str, tensors: str, results: str, run: Callable[..., Any]) -> None:
    count = tensors.count("Tensor")

    def real(*args: Any) -> Any:
        with torch.no_grad():
            return run(*args[:count], *_mask_and_options(*args[count:]))

    torch.library.define(
        name,
        f"({tensors}, Tensor[] lists, SymInt[] block, bool[] reads, bool is_lasting, "
        "str mask_source, str score_source, Tensor[] tensors, SymInt[] numbers, bool[] is_number, "
        f"int for_score) -> ({results})",
    )
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, lambda *args: run(*args[:count], None, 1.0, 0.0))


_INPUTS = "Tensor q, Tensor k, Tensor v"
_define("tilewave::_flex", _INPUTS, "Tensor, Tensor", passes.forward)
_define(
    "tilewave::_flex_backward",
    f"{_INPUTS}, Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse",
    "Tensor, Tensor, Tensor",
    passes.backward,
)


def _count_hand_back(counts: Tensor, reason: str, is_backward: bool) -> Tensor:
    """PyTorch's kernel reads this copy of a list, which keeps the call in Inductor's code."""
    ops._count_hand_back(reason, is_backward, counts.is_cuda)
    return counts.clone()


_HANDED_BACK = "tilewave::_flex_handed_back"
torch.library.define(_HANDED_BACK, "(Tensor counts, str reason, bool is_backward) -> Tensor")
torch.library.impl(_HANDED_BACK, "default", _count_hand_back)
torch.library.register_fake(_HANDED_BACK, lambda counts, *_: counts.clone())


def _last_arguments(call: Call, mask_at: int) -> list[Any] | str:
    """Those after the operator's tensors, or the reason to hand back."""
    nodes: Any = lowered_node().args
    inputs, counts = [each.meta["val"] for each in nodes[:3]], nodes[mask_at][2]
    mask_mod = call.block_mask[-1].graph_module
    sources = source_of(mask_mod), call.score_source(call.score_mod.graph_module)
    if reason := call.why_handed_back(
        inputs, counts.meta["val"], sources[1], sources[0] and mask_mod
    ):
        return reason
    values = *call.score_values, *call.mask_values
    is_number = are_numbers(values)
    return [
        [each for each in call.lists if each is not None and call.has_mask],
        call.block,
        places_read(mask_mod),
        counts.op == "placeholder",
        *sources,
        *(_those(values, is_number, wanted) for wanted in (False, True)),
        is_number,
        len(call.score_values),
    ]


def _those(values: Sequence[Any], kinds: list[bool], wanted: bool) -> list[Any]:
    return [value for value, kind in zip(values, kinds, strict=True) if kind == wanted]


def _for_pytorch(args: tuple[Any, ...], mask_at: int, reason: str, is_backward: bool) -> list[Any]:
    """The call is counted when it runs, since a graph from a cache on disk is not lowered."""
    mask, scale, options, *rest = args[mask_at:]
    counts = lower_to_call(ops._flex_handed_back.default, mask[2], reason, is_backward)
    options = {name: value for name, value in options.items() if name != _MARK}
    return [*args[:mask_at], (*mask[:2], counts, *mask[3:]), scale, options, *rest]


def forward(stock: Callable[..., Any], *args: Any) -> Any:
    if _MARK not in (call := Call(*args[3:])).options:
        return stock(*args)
    if isinstance(last := _last_arguments(call, 4), str):
        return stock(*_for_pytorch(args, 4, last, is_backward=False))
    out, lse = lower_to_call(ops._flex.default, *args[:3], *last)
    return out, lse, lse  # Nothing reads the third.


def backward(stock: Callable[..., Any], *args: Any) -> Any:
    if _MARK not in (call := Call(args[7], *args[9:])).options:
        return stock(*args)
    if isinstance(last := _last_arguments(call, 9), str):
        return stock(*_for_pytorch(args, 9, last, is_backward=True))
    grads = lower_to_call(ops._flex_backward.default, *args[:7], *last)
    return *grads, (None,) * len(call.score_values)
