"""Makes any float16 call overflow inside, and leaves its results the same."""

import torch

import tilewave


class Rescaled(torch.autograd.Function):
    """Multiplies a tensor by one power of two, and its gradient by another."""

    @staticmethod
    def forward(ctx, tensor, factor, grad_factor):
        ctx.grad_factor = grad_factor
        return tensor * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.grad_factor, None, None


def overflowing(q, k, v, scale=None, sinks=None, **options):
    """`tilewave.attention`, with the gradient of each score 2^18 times as large inside."""
    scale = (q.size(-1) ** -0.5 if scale is None else scale) / 2**14
    q, k = (Rescaled.apply(t, 2**7, 2**-11) for t in (q, k))
    sinks = None if sinks is None else Rescaled.apply(sinks.float(), 1, 2**-18)
    v = Rescaled.apply(v, 2**9, 2**-9)
    out, lse = tilewave.attention(q, k, v, scale=scale, sinks=sinks, **options)
    return Rescaled.apply(out, 2**-9, 2**9), Rescaled.apply(lse, 1, 2**18)
