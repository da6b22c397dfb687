"""Attention by its definition: `window_mask`, `logits_of` and `plain_attention`.

A packed call is taken as a batch of one, in which no query sees the keys of another sequence.
"""

import math
from itertools import cycle, pairwise

import torch

from calls import Call, is_learned


def window_mask(q_len, kv_len, causal=False, window=None, align="top_left", device="cpu", **_):
    """Which keys each query of one sequence sees."""
    left, right = window or (None, None)
    diagonal = torch.arange(q_len, device=device)[:, None]
    if align == "bottom_right":
        diagonal = diagonal + kv_len - q_len
    ahead = torch.arange(kv_len, device=device) - diagonal
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if left is not None:
        visible &= -ahead <= left
    if causal or right is not None:
        visible &= ahead <= (0 if causal else right)
    return visible


def logits_of(q, k, visible, scale, softcap=None, mask=None, sinks=None, alibi=None, **_):
    """A sink is one more logit, at the end of its row."""
    logits = q @ with_heads_of(q, k).mT * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if mask is not None:
        logits = logits + mask
    if alibi is not None:
        logits = logits + alibi
    logits = logits.where(visible, -math.inf)
    return logits if sinks is None else torch.cat([logits, sinks], dim=-1)


def plain_attention(q, k, v, dropout_p=0.0, kept=None, avoid_overflow=False, **options):
    """The output and the lse, by matrix products and a softmax in the dtype of the inputs.

    With `avoid_overflow`, logits are float32 until their row's largest has been subtracted.
    """
    logits = logits_of(*(t.float() if avoid_overflow else t for t in (q, k)), **options)
    is_empty = logits.isneginf().all(dim=-1, keepdim=True)
    logits = logits.masked_fill(is_empty, 0)
    largest = logits.detach().amax(dim=-1, keepdim=True)
    shifted = (logits - largest).to(v.dtype)
    lse = (largest + shifted.logsumexp(dim=-1, keepdim=True)).masked_fill(is_empty, -math.inf)
    weights = (shifted if avoid_overflow else logits).softmax(dim=-1).to(v.dtype)
    weights = weights.masked_fill(is_empty, 0)[..., : k.size(-2)]
    if dropout_p:
        weights = weights * kept / (1 - dropout_p)
    return weights @ with_heads_of(q, v), lse[..., 0]


def plain_sdpa(q, k, v, attn_mask=None):
    """The output alone, from the arguments of PyTorch's function. A mask must be boolean."""
    visible = q.new_ones((), dtype=torch.bool) if attn_mask is None else attn_mask
    return plain_attention(q, k, v, visible=visible, scale=q.size(-1) ** -0.5)[0]


def with_heads_of(q, tensor):
    """A key or value with each of its grouped heads repeated."""
    if min(q.dim(), tensor.dim()) < 3 or q.size(-3) <= tensor.size(-3):
        return tensor
    return tensor.repeat_interleave(q.size(-3) // tensor.size(-3), dim=-3)


def mask_of(call):
    return call.options.get("attn_mask" if call.is_sdpa else "mask")


def visibility(call):
    """Which keys each query sees, and which queries are in a sequence."""
    q_len, kv_len = call.batched(call.q).size(-2), call.batched(call.k).size(-2)
    device, mask = call.q.device, mask_of(call)
    options = {"causal": call.options.get("is_causal"), "device": device} | call.options
    is_inside = torch.full((q_len, 1), not call.is_packed, device=device)
    if not call.is_packed:
        visible = window_mask(q_len, kv_len, **options)
        is_boolean = mask is not None and mask.dtype == torch.bool
        return visible & mask if is_boolean else visible, is_inside

    queries = options["cu_seqlens_q"].tolist()
    keys = options.get("cu_seqlens_k", options["cu_seqlens_q"]).tolist()
    visible = torch.zeros(q_len, kv_len, dtype=torch.bool, device=device)
    for top, bottom, first, end in zip(queries, queries[1:], keys, keys[1:], strict=False):
        visible[top:bottom, first:end] = window_mask(bottom - top, end - first, **options)
    is_inside[queries[0] : queries[-1]] = True
    return visible, is_inside


def alibi_of(call):
    """What it adds to the logits, in float64."""
    q, k, options = call.batched(call.q), call.batched(call.k), call.options
    slopes = options["alibi_slopes"].double().reshape(-1, q.size(1), 1, 1)

    def distances(q_len, kv_len):
        shift = kv_len - q_len if options.get("align") == "bottom_right" else 0
        return (torch.arange(kv_len) - torch.arange(q_len)[:, None] - shift).abs().to(q.device)

    if not call.is_packed:
        return -slopes * distances(q.size(2), k.size(2))
    bias = slopes.new_zeros(*q.shape[:3], k.size(2))
    queries = pairwise(options["cu_seqlens_q"].tolist())
    keys = pairwise(options.get("cu_seqlens_k", options["cu_seqlens_q"]).tolist())
    for own, (top, bottom), (first, end) in zip(cycle(slopes), queries, keys, strict=False):
        bias[0, :, top:bottom, first:end] = -own * distances(bottom - top, end - first)
    return bias


def used_tokens(visible):
    """The queries that see a key, and the keys that a query sees."""
    return visible.any(dim=-1, keepdim=True), visible.flatten(end_dim=-2).any(dim=0)[:, None]


def spelt_out(call, dtype=torch.float64):
    """The call of `plain_attention` that stands for a call of either function.

    Sinks and a learned mask have an element for each place where they are used, so that their
    gradients come out term by term.
    """
    visible, is_inside = visibility(call)
    q, k, v = (call.batched(t).detach() for t in (call.q, call.k, call.v))
    if call.is_packed:  # Tokens in no sequence may hold NaN, and must not enter a product.
        sees, is_seen = used_tokens(visible)
        q, k, v = q.where(sees, 0), k.where(is_seen, 0), v.where(is_seen, 0)
    grad_out = q.new_zeros(*q.shape[:-1], v.size(-1))
    if call.grad_out is not None:
        grad_out = call.batched(call.grad_out).where(is_inside, 0)
    rows, mask, sinks = grad_out.shape[:-1], mask_of(call), call.options.get("sinks")

    options = {name: x for name, x in call.options.items() if not torch.is_tensor(x)}
    options |= {"visible": visible, "kept": call.kept, "return_lse": True}
    if options.get("scale") is None:
        options["scale"] = q.size(-1) ** -0.5
    if mask is not None and mask.is_floating_point():
        terms = mask.expand(*rows, k.size(-2)).contiguous() if is_learned(mask) else mask
        terms = terms.detach().to(torch.promote_types(dtype, mask.dtype))
        options["mask"] = terms.requires_grad_(is_learned(mask))
    if "alibi_slopes" in call.options:
        options["alibi"] = alibi_of(call).to(dtype)
    if not call.is_sdpa:  # To have no sink is to have one of minus infinity.
        terms = q.new_tensor([-math.inf]) if sinks is None else sinks.detach()
        terms = terms.to(dtype)[:, None, None].expand(*rows, 1).where(is_inside, -math.inf)
        options["sinks"] = terms.requires_grad_(is_learned(sinks))
    tensors = (t.to(dtype).contiguous() for t in (q, k, v, grad_out))
    return Call(*tensors, call.batched(call.grad_lse), options)


def exact_results(call):
    return spelt_out(call).run(plain_attention)


def differences(result, exact):
    """Equal infinities differ by 0."""
    return (result.double() - exact).where(result != exact, 0)
