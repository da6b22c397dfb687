"""In place of the kernels that FlexAttention's operators have outside Inductor's code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewave._flex import counting, passes
from tilewave._flex.call import Call, places_read
from tilewave._flex.mask import BlockList, BlockMask
from tilewave._flex.source import function_of
from tilewave._internals.flex import indexing_under_vmap
from tilewave._library import ops
from tilewave._meter.native import Recorder, ignoring


def _mask_of(call: Call) -> BlockMask | None:
    if not call.has_mask:
        return None
    mask_mod, lists = call.block_mask[-1], call.lists

    def at_one_place(*place: Tensor) -> Any:
        with indexing_under_vmap():
            return mask_mod(*place, *call.mask_values)

    def rule(batch: Tensor, head: Tensor, queries: Tensor, keys: Tensor) -> Any:
        mapped: Callable[..., Any] = at_one_place
        for dims in (None, None, None, 0), (None, None, 0, None), 0:
            mapped = torch.vmap(mapped, dims)
        places = batch.flatten(), head.flatten(), queries.flatten(1), keys.flatten(1)
        return mapped(*(each.long() for each in places))  # PyTorch's are int32 only in Inductor.

    full = None if lists[2] is None else BlockList(*lists[2:])
    reads, origin = places_read(mask_mod), (mask_mod, *call.mask_values)
    return BlockMask(BlockList(*lists[:2]), full, call.block, rule, reads, origin=origin)


def _options(call: Call, inputs: tuple[Tensor, ...], is_backward: bool) -> Any:
    if not ops._is_enabled():
        return None
    source = call.score_source(call.score_mod)
    if reason := call.why_handed_back(inputs, call.lists[0], source, call.block_mask[-1]):
        ops._count_hand_back(reason, is_backward, inputs[0].is_cuda)
        return None
    return function_of(source)(*call.score_values)


def _on_pytorch(run: Callable[[], Any], call: Call, inputs: Any, is_backward: bool) -> Any:
    """A meter would take its dense products for useful ones."""
    if not Recorder.is_recording():
        return run()
    with ignoring():
        results = run()
    mask = _mask_of(call) if call.lists[0].dim() == 3 else None
    is_masked = call.is_masked(call.block_mask[-1])
    counting.record(inputs, mask, is_masked=is_masked, is_backward=is_backward, is_fused=False)
    return results


def forward(stock: Callable[..., Any], *args: Any) -> Any:
    inputs, call = args[:3], Call(*args[3:])
    if (options := _options(call, inputs, is_backward=False)) is None:
        return _on_pytorch(partial(stock, *args), call, inputs, is_backward=False)
    with torch.no_grad():
        out, lse = passes.forward(*inputs, _mask_of(call), *options)  # type: ignore[call-arg]
    return out, lse, torch.empty_like(lse)


def backward(stock: Callable[..., Any], *args: Any) -> Any:
    tensors, call = args[:7], Call(args[7], *args[9:])
    if (options := _options(call, tensors[:3], is_backward=True)) is None:
        return _on_pytorch(partial(stock, *args), call, tensors[:3], is_backward=True)
    with torch.no_grad():
        grads = passes.backward(*tensors, _mask_of(call), *options)  # type: ignore[call-arg]
    return *grads, (None,) * len(call.score_values)
