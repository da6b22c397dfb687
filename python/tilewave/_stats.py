"""What became of the calls that reached tilewave."""

from typing import Any, TypedDict, cast

from tilewave._library import ops
from tilewave._untraced import untraced


class Passes(TypedDict):
    forward: int
    backward: int


class Calls(TypedDict):
    served: int
    handed_back: int


class OverlapCalls(TypedDict):
    signalled: int
    chunked: int
    baseline: int
    plain: int


class Stats(TypedDict):
    served: Passes
    handed_back: Passes
    reasons: dict[str, int]
    copies: int
    layers: Calls
    gemm: Calls
    overlap: OverlapCalls
    optimizer: Calls


# The groups of attention's counters from which a reset has removed calls.
attention_was_reset: set[str] = set()


@untraced
def stats(reset: bool = False) -> Stats:
    """Return a snapshot of the process-wide counters, as a plain dict.

    "served" counts the attention calls that ran on our kernels and "handed_back" those left to
    PyTorch, each as {"forward": int, "backward": int}. "reasons" splits the latter by reason.
    "copies" counts tensors that were copied because the kernels cannot address them in place.
    "gemm" counts the products of `gemm()`, as {"served", "handed_back"}, and "overlap" the calls of
    `tilewave.distributed` by path, as {"signalled", "chunked", "baseline", "plain"}.
    Like "gemm", "layers" counts the calls of layers that `fuse()` has fused, and "optimizer" those
    of fused AdamW on CUDA tensors under `enable()`.

    Args:
        reset: also set every counter to zero.
    """
    counts, reasons = ops._stats(reset)
    result: dict[str, Any] = {"served": {}, "handed_back": {}, "reasons": reasons}
    for name, count in counts.items():
        group, _, key = name.rpartition(".")
        (result.setdefault(group, {}) if group else result)[key] = count
    if reset:
        attention_was_reset.update(g for g in ("served", "handed_back") if result[g]["forward"])
    return cast(Stats, result)
