"""Attention by its definition, and the accuracy that the kernels are held to."""

import math
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave

NAMES = ("out", "grad_q", "grad_k", "grad_v", "grad_mask")


def allowed_ratio(name):
    """Of a result's error to PyTorch's."""
    return 3 if name.startswith("grad") else 2


def with_heads_of(q, tensor):
    """A key or value with each of its grouped heads repeated."""
    if min(q.dim(), tensor.dim()) < 3 or q.size(-3) <= tensor.size(-3):
        return tensor
    return tensor.repeat_interleave(q.size(-3) // tensor.size(-3), dim=-3)


def additive_mask(q, k, attn_mask, is_causal):
    """What is added to the scaled scores."""
    bias = q.new_zeros(q.size(-2), k.size(-2))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        bias = bias.where(attn_mask, -math.inf)
    elif attn_mask is not None:
        bias = bias + attn_mask
    if is_causal:
        bias = bias.where(torch.ones_like(bias, dtype=torch.bool).tril(), -math.inf)
    return bias


def plain_attention(
    q,
    k,
    v,
    is_causal=False,
    scale=None,
    enable_gqa=True,
    *,
    attn_mask=None,
    dropout_p=0.0,
    kept=None,
    avoid_overflow=False,
):
    """Matrix products and a softmax, all in the dtype of the inputs.

    With dropout, `kept` says which weights remain. With `avoid_overflow`, scores are float32 until
    their row's largest has been subtracted.
    """
    if enable_gqa:
        k, v = with_heads_of(q, k), with_heads_of(q, v)
    scores = q.float() @ k.float().mT if avoid_overflow else q @ k.mT
    scores = scores * (q.size(-1) ** -0.5 if scale is None else scale)
    is_masked = attn_mask is not None or is_causal
    if is_masked:
        bias = additive_mask(q, k, attn_mask, is_causal)
        sees_no_key = bias.isneginf().all(dim=-1, keepdim=True)
        scores = scores + bias.masked_fill(sees_no_key, 0)
    if avoid_overflow:
        scores = (scores - scores.detach().amax(dim=-1, keepdim=True)).to(q.dtype)
    weights = scores.softmax(dim=-1).to(q.dtype)
    if is_masked:
        weights = weights.masked_fill(sees_no_key, 0)
    if dropout_p:
        weights = weights * kept / (1 - dropout_p)
    return weights @ v


def pytorchs_fused_attention(q, k, v, is_causal=False, scale=None, attn_mask=None):
    """PyTorch's kernel for float32, given the one form of arguments that it always takes."""
    k, v = with_heads_of(q, k), with_heads_of(q, v)
    leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    # It needs aligned head dims, and zeros change no product.
    scale = q.size(-1) ** -0.5 if scale is None else scale
    tensors = [torch.nn.functional.pad(t, (0, -t.size(-1) % 4)) for t in (q, k, v)]
    if attn_mask is not None or is_causal:
        tensors.append(additive_mask(q, k, attn_mask, is_causal))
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


def is_learned(attn_mask):
    return attn_mask is not None and attn_mask.requires_grad


def forward_and_backward(function, q, k, v, grad_out, **options):
    """The output, the three gradients, and that of a learned mask. Inputs keep their strides."""
    inputs = [t.detach().requires_grad_() for t in (q, k, v)]
    out = function(*inputs, **options)
    if is_learned(options.get("attn_mask")):
        inputs.append(options["attn_mask"])
    return out.detach(), *torch.autograd.grad(out, inputs, grad_out)


def largest_error(result, exact):
    return (result.double() - exact).abs().max().item()


def exact_results(*tensors, attn_mask=None, **options):
    if is_learned(attn_mask):
        attn_mask = attn_mask.double()
    tensors = [t.double() for t in tensors]
    return forward_and_backward(plain_attention, *tensors, attn_mask=attn_mask, **options)


def exact_results_and_pytorchs_errors(q, k, v, grad_out, attn_mask=None, **options):
    """Each result in float64, and the largest error that PyTorch makes in it."""
    tensors = [t.detach().contiguous() for t in (q, k, v, grad_out)]
    full_mask = attn_mask
    if is_learned(attn_mask):
        full_mask = attn_mask.expand(*grad_out.shape[:-1], k.size(-2))
    run = partial(forward_and_backward, plain_attention, *tensors, attn_mask=full_mask, **options)
    exact, plain = list(exact_results(*tensors, attn_mask=full_mask, **options)), list(run())
    if q.dtype == torch.float16 and not plain[0].isfinite().all():
        plain = list(run(avoid_overflow=True))

    if is_learned(attn_mask):
        # A gradient that is summed to a few elements can come out right by luck. The errors of its
        # terms, added in quadrature, say how large its error is on average.
        typical = (plain[4] - exact[4]).square().sum_to_size(attn_mask.shape).max().sqrt().item()
        exact[4], plain[4] = (t.sum_to_size(attn_mask.shape) for t in (exact[4], plain[4]))
    errors = list(map(largest_error, plain, exact))
    if is_learned(attn_mask):
        errors[4] = max(errors[4], typical)

    if q.dtype == torch.float32:
        fused = fused_float32_errors(tensors, exact, attn_mask=attn_mask, **options)
        errors = [float32_standard(*pair) for pair in zip(errors, fused, strict=True)]
    return exact, errors


def float32_standard(plain_error, fused_error):
    """PyTorch has two float32 paths, and either sets the standard.

    The fused one gets some hard inputs wrong, so its error counts for at most 32 of the plain one.
    """
    return max(plain_error, min(32 * plain_error, fused_error))


def fused_float32_errors(tensors, exact, dropout_p=0.0, kept=None, **options):
    assert not torch.backends.cuda.matmul.allow_tf32
    if kept is not None:
        # It cannot be told what to drop. Dropout scales the errors as it scales the weights.
        exact = exact_results(*tensors, **options)
    with tilewave.disable():
        fused = forward_and_backward(pytorchs_fused_attention, *tensors, **options)
    return [error / (1 - dropout_p) for error in map(largest_error, fused, exact)]


def rounding_floor(q, k, grad_out, scale):
    """The limit for a result in which PyTorch's error is exactly 0, as with one visible key.

    A fused backward subtracts two float32 sums there. Their rounding adds up over the queries that
    share a key, and is multiplied by the scale and by q or k.
    """
    # From float32 inputs, tensor cores form products of 22 bits, in PyTorch's kernel too.
    eps = torch.finfo(torch.float32).eps * (4 if q.dtype == torch.float32 else 1)
    queries_per_key = math.prod(grad_out.shape[:-1]) / math.prod(k.shape[:-2])
    magnitude = max(t.double().abs().mean().item() for t in (q, k))
    gain = magnitude * (1 if scale is None else abs(scale) * math.sqrt(q.size(-1)))
    return 64 * eps * math.sqrt(queries_per_key) * max(1, gain)


def describe(wrong, errors, result, expected):
    """The worst of the wrong elements, and where they all lie."""
    places = wrong.nonzero()
    worst = tuple(places[errors[wrong].argmax()].tolist())
    return (
        f"error {errors[worst]:.3g}: {result[worst].item():.6g} for {expected[worst]:.6g} at "
        f"{list(worst)} of {list(result.shape)}; {len(places)} of {wrong.numel()} wrong, "
        f"{errors.isnan().sum().item()} NaN, within indices "
        f"{places.amin(dim=0).tolist()} to {places.amax(dim=0).tolist()}"
    )


def inaccuracies(results, q, k, v, grad_out, **options):
    """A line for each result whose error against float64 is too large beside PyTorch's.

    `results` holds the output, then any of the gradients in order; None skips one.
    """
    options.pop("enable_gqa", None)
    exact, pytorchs = exact_results_and_pytorchs_errors(q, k, v, grad_out, **options)
    lines = []
    for index, result in enumerate(results):
        if result is None:
            continue
        name, expected = NAMES[index], exact[index]
        dtype = options["attn_mask"].dtype if name == "grad_mask" else q.dtype
        assert (result.shape, result.dtype) == (expected.shape, dtype), name
        assert math.isfinite(pytorchs[index]), f"{name}: the reference is not finite"
        limit = allowed_ratio(name) * pytorchs[index]
        limit = limit or rounding_floor(q, k, grad_out, options.get("scale"))
        errors = (result.detach().double() - expected).abs()
        wrong = ~(errors <= limit)
        if wrong.any():
            heading = f"{name}: PyTorch's error {pytorchs[index]:.3g}, limit {limit:.3g}"
            lines.append(f"{heading}; {describe(wrong, errors, result, expected)}")
    return lines


def assert_accurate(results, q, k, v, grad_out, **options):
    __tracebackhide__ = True
    lines = inaccuracies(results, q, k, v, grad_out, **options)
    assert not lines, "\n".join(lines)


def assert_accurate_with_offset(results, q, k, v, grad_out, offset, **options):
    """For 16-bit inputs whose column 0 moves whole rows of logits by up to `offset`."""
    __tracebackhide__ = True
    exact = exact_results(q, k, v, grad_out, **options)
    # Plain 16-bit operators round such logits away, and so are no standard. In float32 a logit and
    # the lse are each off by a few steps, which is the weights' relative error.
    limit = 2 * torch.finfo(q.dtype).eps + 16 * torch.finfo(torch.float32).eps * abs(offset)
    # Column 0 of grad_q is a sum that cancels, times the huge column of k.
    errors = [
        ((result - expected)[..., 1:].norm() / expected[..., 1:].norm()).item()
        for result, expected in zip(results, exact, strict=True)
    ]
    assert all(error <= limit for error in errors), (errors, limit)


NO_PRODUCTS = {
    "gemm": {"served": 0, "handed_back": 0},
    "overlap": {"signalled": 0, "baseline": 0, "plain": 0},
}


def assert_served(forward, backward, copies=0):
    """Exactly these calls have been served, and none handed back. None allows any copies."""
    __tracebackhide__ = True
    expected = {
        "served": {"forward": forward, "backward": backward},
        "handed_back": {"forward": 0, "backward": 0},
        "reasons": {},
        "copies": tilewave.stats()["copies"] if copies is None else copies,
        **NO_PRODUCTS,
    }
    assert tilewave.stats() == expected, f"{tilewave.stats()} != {expected}"
