"""In place of Inductor's lowerings of FlexAttention: calls of operators of ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewave._compiler import is_being_compiled, note_metered_trace, note_switched_trace, switch
from tilewave._flex import counting, passes
from tilewave._flex.call import Call, are_numbers, places_read
from tilewave._flex.mask import BlockList, BlockMask
from tilewave._flex.source import function_of, source_of
from tilewave._internals.flex import inductor_has_cuda_graphs, lower_to_call, lowered_node
from tilewave._library import ops
from tilewave._meter.native import Recorder

# A kernel option: True if the call was traced under enable(), and False if it is only to be counted
# by meters. It reaches the backward graph, which is compiled later and cached apart.
_MARK = "TILEWAVE"


def mark_call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The arguments are the operator, and then its own."""
    if len(args) > 7 and _MARK not in args[7] and is_being_compiled(*args[1:4]):
        note_switched_trace()
        if switch.is_enabled or note_metered_trace():
            args = *args[:7], args[7] | {_MARK: switch.is_enabled}, *args[8:]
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
    scale, cap = function_of(score_source)(*values[:for_score]) if score_source else (1.0, 0.0)
    if not lists:
        return None, scale, cap
    full = BlockList(*lists[2:]) if lists[2:] else None

    def rule(*places: Tensor) -> Any:
        return function_of(mask_source)(*places, *values[for_score:])

    origin = mask_source, *values[for_score:]
    mask = BlockMask(BlockList(*lists[:2]), full, block, rule, reads, is_lasting, origin)
    return mask, scale, cap


_LAST_ARGUMENTS = (
    "Tensor[] lists, SymInt[] block, bool[] reads, bool is_lasting, str mask_source, "
    "str score_source, Tensor[] tensors, SymInt[] numbers, bool[] is_number, int for_score"
)


def _define(name: str, tensors: str, results: str, run: Callable[..., Any]) -> None:
    count = tensors.count("Tensor")

    def real(*args: Any) -> Any:
        if not args[count]:  # With no lists it takes no name, and a later call would get its one.
            Recorder.drop_mask_names()
        with torch.no_grad():
            return run(*args[:count], *_mask_and_options(*args[count:]))

    torch.library.define(name, f"({tensors}, {_LAST_ARGUMENTS}) -> ({results})")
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


def _copy_with_strides(counts: Tensor) -> Tensor:
    """PyTorch's kernels read the counts of full blocks by these strides, even if one is 0."""
    last = sum(
        (size - 1) * stride for size, stride in zip(counts.shape, counts.stride(), strict=True)
    )
    memory = counts.as_strided([last + 1 if counts.numel() else 0], [1]).clone()
    return memory.as_strided(counts.shape, counts.stride())


def _on_pytorch(
    counts: Tensor,
    inputs: list[Tensor],
    reason: str,
    is_backward: bool,
    is_masked: bool,
    *last: Any,
) -> Tensor:
    """Counts a call. PyTorch's kernel reads this copy of a list, which keeps it in the graph."""
    if reason:
        ops._count_hand_back(reason, is_backward, counts.is_cuda)
    if Recorder.is_recording():
        lists, block, _, is_lasting, source, _, tensors, numbers, *_ = last
        # A count is kept with a copy of these, which may not stay in the pool of Inductor's graphs.
        is_lasting = is_lasting and not inductor_has_cuda_graphs(counts.device)
        counting.record(
            inputs,
            _mask_and_options(*last)[0],
            is_masked=is_masked,
            is_backward=is_backward,
            is_fused=True,
            identity=([*lists, *tensors] if is_lasting else [], f"{source} {block} {numbers}"),
        )
    return _copy_with_strides(counts)


_ON_PYTORCH = "tilewave::_flex_on_pytorch"
torch.library.define(
    _ON_PYTORCH,
    "(Tensor counts, Tensor[] inputs, str reason, bool is_backward, bool is_masked, "
    f"{_LAST_ARGUMENTS}) -> Tensor",
)
torch.library.impl(_ON_PYTORCH, "default", _on_pytorch)
torch.library.register_fake(
    _ON_PYTORCH, lambda counts, *_: counts.new_empty_strided(counts.shape, counts.stride())
)


def _last_arguments(
    call: Call, is_lasting: bool, mask_source: str, score_source: str = ""
) -> list[Any]:
    """A function with no source is left out."""
    score_values = call.score_values if score_source else ()
    values = *score_values, *(call.mask_values if mask_source else ())
    is_number = are_numbers(values)
    return [
        [each for each in call.lists if each is not None and call.has_mask and mask_source],
        call.block,
        places_read(call.block_mask[-1].graph_module),
        is_lasting,
        mask_source,
        score_source,
        *(_those(values, is_number, wanted) for wanted in (False, True)),
        is_number,
        len(score_values),
    ]


def _those(values: Sequence[Any], kinds: list[bool], wanted: bool) -> list[Any]:
    return [value for value, kind in zip(values, kinds, strict=True) if kind == wanted]


def _lower(stock: Callable[..., Any], args: Any, call: Call, is_backward: bool) -> Any:
    """PyTorch's results, or ours with the same layout."""
    tensors, mask_at = (7, 9) if is_backward else (3, 4)
    nodes: Any = lowered_node().args
    counts, mask_mod = nodes[mask_at][2], call.block_mask[-1].graph_module
    source, reason = source_of(mask_mod), None
    if call.options[_MARK]:
        inputs = [each.meta["val"] for each in nodes[:3]]
        score = call.score_source(call.score_mod.graph_module)
        reason = call.why_handed_back(inputs, counts.meta["val"], score, source and mask_mod)
        if not reason:
            last = _last_arguments(call, counts.op == "placeholder", source or "", score or "")
            if is_backward:
                grads = lower_to_call(ops._flex_backward.default, *args[:tensors], *last)
                return *grads, (None,) * len(call.score_values)
            out, lse = lower_to_call(ops._flex.default, *args[:tensors], *last)
            return out, lse, lse  # Nothing reads the third.

    # The call is counted when it runs, since a graph from a cache on disk is not lowered.
    read = *nodes[mask_at][2:6], *nodes[-1]
    is_lasting = all(getattr(each, "op", "placeholder") == "placeholder" for each in read)
    last = _last_arguments(call, is_lasting, (counts.meta["val"].dim() == 3 and source) or "")
    mask, scale, options, *rest = args[mask_at:]
    about = list(args[:3]), reason or "", is_backward, call.is_masked(mask_mod)
    copy = lower_to_call(ops._flex_on_pytorch.default, mask[2], *about, *last)
    options = {name: value for name, value in options.items() if name != _MARK}
    return stock(*args[:mask_at], (*mask[:2], copy, *mask[3:]), scale, options, *rest)


def forward(stock: Callable[..., Any], *args: Any) -> Any:
    call = Call(*args[3:])
    return _lower(stock, args, call, is_backward=False) if _MARK in call.options else stock(*args)


def backward(stock: Callable[..., Any], *args: Any) -> Any:
    call = Call(args[7], *args[9:])
    return _lower(stock, args, call, is_backward=True) if _MARK in call.options else stock(*args)
