"""Checks FlashAttention's arguments, and turns them into those of `tilewave.attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewave._ops.scalars import check_scalars, unboxed
from tilewave._untraced import untraced

WindowSize = Sequence[int | Tensor] | Tensor | None


def _wrong_layout(name: str, tensor: Tensor, leading: tuple[str, ...]) -> ValueError:
    layout = ", ".join([*leading, "heads", "head_dim"])
    return ValueError(f"flash_attn: {name} must be [{layout}], got {list(tensor.shape)}")


def check_layout(name: str, tensor: Tensor, leading: tuple[str, ...]) -> None:
    if tensor.dim() != len(leading) + 2:
        raise _wrong_layout(name, tensor, leading)


def split(name: str, stacked: Tensor, leading: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views of the parts of `stacked`, which has one for each letter of its name."""
    if stacked.dim() != len(leading) + 3 or stacked.size(-3) != len(name):
        raise _wrong_layout(name, stacked, (*leading, str(len(name))))
    return stacked.unbind(-3)


def check_lengths(side: str, cu_seqlens: Tensor, max_seqlen: int | Tensor | None) -> None:
    if not isinstance(cu_seqlens, Tensor):
        raise ValueError(
            f"flash_attn: cu_seqlens_{side} must be a tensor, got {type(cu_seqlens).__name__}"
        )
    if max_seqlen is None:
        return
    # In a trace, a test of max_seqlen would be a guard on a number that changes with each batch.
    if torch.compiler.is_compiling() or (isinstance(max_seqlen, Tensor) and not max_seqlen.is_cpu):
        return
    least = 0
    if cu_seqlens.is_cpu and cu_seqlens.dim() == 1 and len(cu_seqlens) > 1:
        least = max(0, int(cu_seqlens.diff().max()))
    try:
        if max_seqlen < least:
            raise ValueError(
                f"flash_attn: max_seqlen_{side} must be at least {least}, got {int(max_seqlen)}"
            )
    except TypeError:
        check_scalars("flash_attn", **{f"max_seqlen_{side}": max_seqlen})
        raise


@untraced
def _read(sides: Sequence[int | Tensor] | Tensor) -> list[Any]:
    """The kernels take a window as numbers, so one that is on a GPU has to be waited for."""
    if isinstance(sides, Tensor):
        return sides.tolist()
    return [s.item() if isinstance(s, Tensor) and s.numel() == 1 else s for s in sides]


def attention_options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> dict[str, Any]:
    """The same options, as `tilewave.attention` takes them."""
    if window_size is None:
        window_size = (-1, -1)
    if isinstance(window_size, Tensor) and window_size.shape == (2,):
        window_size = _read(window_size)
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"flash_attn: window_size must be (left, right), got {window_size}")
    if isinstance(window_size[0], Tensor) or isinstance(window_size[1], Tensor):
        window_size = _read(window_size)
    if torch.compiler.is_compiling():
        dropout_p, softcap, left, right = unboxed(dropout_p, softcap, *window_size)
        window_size = (left, right)
    try:
        return {
            "causal": causal,
            "window": tuple(None if side is None or side < 0 else side for side in window_size),
            "align": "bottom_right",
            "scale": softmax_scale,
            "softcap": None if softcap is None or softcap <= 0 else softcap,
            "dropout_p": dropout_p,
            "deterministic": deterministic,
            **({} if alibi_slopes is None else {"alibi_slopes": alibi_slopes}),
        }
    except (TypeError, RuntimeError):
        check_scalars("flash_attn", window_size=window_size, softcap=softcap)
        raise
