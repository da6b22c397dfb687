"""`tilewave.attention`. Checks, autocast and the choice of kernel are in the compiled operator."""

from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from tilewave._library import ops

_operator: Callable[..., tuple[Tensor, Tensor]] = ops.attend.default

Alignment = Literal["top_left", "bottom_right"]


class _Options(TypedDict, total=False):
    causal: bool
    window: Sequence[int | None] | None
    align: Alignment
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    mask: Tensor | None
    dropout_p: float
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    deterministic: bool


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    align: Alignment = "top_left",
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention with packed sequences, a sliding window, a soft cap and sinks.

    The kernels take float16, bfloat16 and float32 on a Hopper GPU, at head dims up to 256 (128 in
    float32). Any other call runs on PyTorch's unfused operators, and `stats()` counts it.

    Args:
        q: [batch, heads, q_len, head_dim], or if packed, [tokens, heads, head_dim].
        k: like `q`, with its own length. Its heads must divide those of `q`.
        v: like `k`, with its own last dimension.
        causal: no query sees a key after its diagonal.
        window: (left, right), how many keys a query sees on either side of its diagonal. None is
            no limit.
        align: whether the diagonal starts at a sequence's first query and key, or ends at its last.
        scale: the factor on `q @ k.mT`, by default `head_dim ** -0.5`.
        softcap: turns each scaled score x into `softcap * tanh(x / softcap)`.
        sinks: [heads], one more logit in each row's softmax. It has no value.
        mask: boolean (true is seen) or added after the cap. It broadcasts to the scores.
        dropout_p: the share of the weights to drop.
        cu_seqlens_q: where each packed sequence's queries start, and where the last one's end.
        cu_seqlens_k: the same for keys, by default `cu_seqlens_q`.
        deterministic: gradients are the same on every run, whatever PyTorch's own setting.
        return_lse: also return each row's log-sum-exp, through which gradients flow. It is float32,
            and [batch, heads, q_len], or if packed, [heads, tokens].

    Raises:
        ValueError: if the arguments do not fit together. Malformed lengths on a GPU cannot be
            seen without a wait, and make the whole result NaN instead.
        RuntimeError: if TILEWAVE_STRICT=1 and a call on CUDA tensors would go to PyTorch.
    """
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"attention: align is {align!r}, but must be 'top_left' or 'bottom_right'")
    if window is None:
        window = (None, None)
    elif not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"attention: window is {window!r}, but must be a pair, (left, right)")
    out, lse = _operator(
        q, k, v, mask, dropout_p, causal, scale, *window, align == "bottom_right", softcap or 0.0,
        sinks, cu_seqlens_q, cu_seqlens_k, deterministic, return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out
