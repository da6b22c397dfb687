"""The errors of PyTorch's fused kernel for float32, which are part of the standard there."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave
from calls import Call
from reference import differences, exact_results, logits_of, mask_of, spelt_out, with_heads_of


def fused_differences(call):
    assert not torch.backends.cuda.matmul.allow_tf32
    find = _differences_in_the_same_call if call.is_sdpa else _differences_with_the_same_weights
    with tilewave.disable():
        errors = find(call)
    # It cannot be told what to drop. Dropout scales the errors as it scales the weights.
    return {name: t / (1 - call.options.get("dropout_p", 0.0)) for name, t in errors.items()}


def _fused_sdpa(q, k, v, visible, scale, attn_mask=None, is_causal=False, **_):
    """The kernel, given the one form of arguments that it always takes."""
    k, v = with_heads_of(q, k), with_heads_of(q, v)
    leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    # It needs aligned head dims, and zeros change no product.
    tensors = [pad(t, (0, -t.size(-1) % 4)) for t in (q, k, v)]
    if attn_mask is not None or is_causal:
        bias = q.new_zeros(visible.shape)
        if attn_mask is not None and attn_mask.is_floating_point():
            bias = bias + attn_mask
        tensors.append(bias.where(visible, -math.inf))
    count = math.prod(leading)
    heads = math.gcd(count, 16)  # It takes at most 65,535 batches.
    tensors = [
        t.expand(*leading, -1, -1)
        .clone(memory_format=torch.contiguous_format)
        .view(count // heads, heads, *t.shape[-2:])
        for t in tensors
    ]
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = pytorch_attention(*tensors, scale=scale)
    return out.reshape(*leading, *out.shape[-2:])[..., : v.size(-1)]


def _differences_in_the_same_call(call):
    spelt = spelt_out(call, torch.float32).but(mask=None, attn_mask=mask_of(call), return_lse=False)
    theirs, exact = spelt.run(_fused_sdpa), exact_results(call.but(dropout_p=0.0))
    return {name: differences(t, exact[name].sum_to_size(t.shape)) for name, t in theirs.items()}


def _differences_with_the_same_weights(call):
    """It has none of the options, so a bias makes up the logits and one more key is the sink."""
    spelt = spelt_out(call)
    q, scale, (kv_heads, kv_len) = spelt.q, spelt.options["scale"], spelt.k.shape[1:3]
    more_keys = 16 - kv_len % 16  # It needs aligned rows, and zeros change no product.
    k, v = (pad(with_heads_of(q, t), (0, 0, 0, more_keys)) for t in (spelt.k, spelt.v))
    logits = logits_of(q, spelt.k, **spelt.options).detach()
    logits = pad(logits, (0, more_keys - 1), value=-math.inf)
    is_empty = logits.isneginf().all(dim=-1, keepdim=True)
    bias = (logits - q @ k.mT * scale).masked_fill(is_empty, 0).float()
    tensors = [
        pad(t, (0, -t.size(3) % 8)).float().contiguous()
        for t in (q, k, v, spelt.grad_out.masked_fill(is_empty, 0))
    ]

    def fused(q, k, v, mask, **_):
        op = torch.ops.aten._scaled_dot_product_efficient_attention
        out, lse, *_ = op(q, k, v, mask, True, scale=scale)
        return out, lse[..., : q.size(2)]

    same = Call(*tensors).but(mask=bias.requires_grad_(), scale=scale, return_lse=True)
    theirs, exact = same.run(fused), exact_results(same)
    errors = {name: differences(theirs[name], exact[name]) for name in exact}
    errors["grad_sinks"] = errors["grad_mask"][..., kv_len : kv_len + 1]
    errors["grad_mask"] = errors["grad_mask"][..., :kv_len]
    for name in ("grad_k", "grad_v"):
        errors[name] = errors[name].unflatten(1, (kv_heads, -1)).sum(2)[:, :, :kv_len]
    return errors
