"""Calls of PyTorch's cuDNN, flash and efficient operators, in one form."""

import torch

aten = torch.ops.aten


def forward(backend, q, k, v, bias=None, is_causal=True):
    op = getattr(aten, f"_scaled_dot_product_{backend}_attention")
    bias_and_wants_lse = () if backend == "flash" else (bias, True)
    return op(q, k, v, *bias_and_wants_lse, is_causal=is_causal and bias is None)


def backward(backend, grad_out, q, k, v, saved, bias=None, is_causal=True):
    """A call with a bias is never causal. Only the efficient operator gives that a gradient."""
    op = getattr(aten, f"_scaled_dot_product_{backend}_attention_backward")
    is_causal = is_causal and bias is None
    if backend == "efficient":
        wanted = [True, True, True, bias is not None]
        return op(grad_out, q, k, v, bias, *saved, 0.0, wanted, is_causal)[: sum(wanted)]
    out, lse, *lengths, seed, offset, _ = saved
    if backend == "cudnn":
        return op(grad_out, q, k, v, out, lse, seed, offset, bias, *lengths, 0.0, is_causal)
    return op(grad_out, q, k, v, out, lse, *lengths, 0.0, is_causal, seed, offset)
