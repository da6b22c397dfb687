"""`tilewave.attention`. Checks, autocast and the choice of kernel are in the compiled operator."""

from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from tilewave._library import ops
from tilewave._ops.scalars import check_scalars, unboxed
from tilewave._ops.subclasses import PLAIN, overrides

_operator: Callable[..., tuple[Tensor, Tensor]] = ops.attend.default


def _uploaded(starts: Tensor, q_tokens: object, kv_tokens: object, device: torch.device) -> Tensor:
    return starts.new_empty(starts.shape, dtype=torch.int32, device=device)


torch.library.register_fake("tilewave::_upload_starts", _uploaded)

Alignment = Literal["top_left", "bottom_right"]


class _Options(TypedDict, total=False):
    causal: bool
    window: Sequence[int | None] | None
    align: Alignment
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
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
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention with packed sequences, a sliding window, a soft cap, sinks and ALiBi.

    The kernels take float16, bfloat16 and float32 on a Hopper GPU, at head dims up to 512 (128 in
    float32). Any other call runs on PyTorch's kernels, and `stats()` counts it.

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
        alibi_slopes: [heads] or [sequences, heads]. Each logit falls by its slope times the key's
            distance from the query's diagonal.
        mask: boolean (true is seen) or added after the cap. It broadcasts to the scores, and is
            no `CausalBias`.
        dropout_p: the share of the weights to drop.
        cu_seqlens_q: where each packed sequence's queries start, and where the last one's end.
        cu_seqlens_k: the same for keys, by default `cu_seqlens_q`.
        deterministic: gradients are the same on every run, whatever PyTorch's own setting.
        return_lse: also return each row's log-sum-exp, through which gradients flow. It is float32
            (float64 for float64 inputs), and [batch, heads, q_len], or if packed, [heads, tokens].

    Raises:
        ValueError: if the arguments have wrong types or do not fit together. Malformed lengths on
            a GPU cannot be seen without a wait, and make the whole result NaN instead.
        RuntimeError: if TILEWAVE_STRICT=1 and a call on CUDA tensors would go to PyTorch.
    """
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"attention: align is {align!r}, but must be 'top_left' or 'bottom_right'")
    if window is None:
        left = right = None
    elif not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"attention: window is {window!r}, but must be a pair, (left, right)")
    else:
        left, right = window
    if torch.compiler.is_compiling():
        dropout_p, scale, softcap, left, right = unboxed(dropout_p, scale, softcap, left, right)
        causal, deterministic, return_lse = unboxed(causal, deterministic, return_lse)
    if not (left is None or type(left) is int) or not (right is None or type(right) is int):
        _check_sides((left, right))

    try:
        # The options that follow the mask, and those that follow the sinks, as in the schema.
        numbers = dropout_p, causal, scale, left, right, align == "bottom_right", softcap or 0.0
        last = cu_seqlens_q, cu_seqlens_k, deterministic, return_lse, alibi_slopes
        if not (
            type(q) in PLAIN
            and type(k) in PLAIN
            and type(v) in PLAIN
            and (mask is None or type(mask) in PLAIN)
            and (sinks is None or type(sinks) in PLAIN)
            and (alibi_slopes is None or type(alibi_slopes) in PLAIN)
            and (cu_seqlens_q is None or type(cu_seqlens_q) in PLAIN)
            and (cu_seqlens_k is None or type(cu_seqlens_k) in PLAIN)
        ):
            optional = {
                "mask": mask,
                "sinks": sinks,
                "alibi_slopes": alibi_slopes,
                "cu_seqlens_q": cu_seqlens_q,
                "cu_seqlens_k": cu_seqlens_k,
            }
            given = {"q": q, "k": k, "v": v} | {n: t for n, t in optional.items() if t is not None}
            for name, tensor in given.items():
                _check_kind(name, type(tensor))
            if any(type(tensor).__name__ == "DTensor" for tensor in given.values()):
                for name in "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes":
                    if name in given:
                        raise ValueError(
                            f"attention: a DTensor cannot go with {name}; use to_local()"
                        )
                from tilewave._ops.sharded import attend_locally_with_sinks

                def attend(*local: Tensor | None) -> tuple[Tensor, Tensor]:
                    return _operator(*local[:4], *numbers, local[4], *last)

                return attend_locally_with_sinks(attend, (q, k, v, mask), sinks, return_lse)

        out, lse = _operator(q, k, v, mask, *numbers, sinks, *last)
    except RuntimeError:
        check_scalars(
            "attention",
            causal=causal,
            window=window,
            scale=scale,
            softcap=softcap,
            dropout_p=dropout_p,
            deterministic=deterministic,
            return_lse=return_lse,
        )
        raise
    return (out, lse) if return_lse else out


def _check_sides(window: Sequence[object]) -> None:
    if not all(side is None or hasattr(side, "__index__") for side in window):
        raise ValueError(f"attention: window is {window!r}, but each side must be an int or None")


def _check_kind(name: str, kind: type) -> None:
    """Classes are told by name, since importing them would slow down `import tilewave`."""
    if not issubclass(kind, Tensor):
        raise ValueError(f"attention: {name} is a {kind.__name__}, but must be a tensor")
    if kind.__name__ == "CausalBias":
        raise ValueError(
            f"attention: {name} is a CausalBias, which holds no values. Pass causal=True instead, "
            'and for causal_lower_right, align="bottom_right" too'
        )
    # The result of a functional collective passes any operator on to the tensor inside it.
    is_known = kind.__name__ in ("DTensor", "AsyncCollectiveTensor")
    if not is_known and overrides(kind, "__torch_dispatch__"):
        raise ValueError(
            f"attention: {name} is a {kind.__name__}, whose __torch_dispatch__ does not know "
            "tilewave's operators. Pass a plain tensor"
        )
