"""Checks many calls of `scaled_dot_product_attention` in one test."""

from contextlib import contextmanager, nullcontext

import pytest
import torch

import tilewave
from inputs import ALL_DTYPES, KERNELS, poison_free_memory
from reference import assert_served, inaccuracies, is_learned
from tally import Tally

every_dtype = pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
every_kernel = pytest.mark.parametrize(("dtype", "head_dim"), KERNELS, ids=str)
either_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@contextmanager
def deterministic(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def kept_weights(q, k, v, dropout_p):
    """Which weights the next call of these sizes will keep, and the calls made to find that out.

    With equal scores and columns of the identity as values, the output is the weights themselves.
    The generator is left as it was.
    """
    q, k = q.new_zeros(q.shape), k.new_zeros(k.shape)
    kv_len, value_dim = v.shape[-2:]
    keys = torch.arange(kv_len, device=v.device)[:, None]
    state = torch.cuda.get_rng_state()
    parts = []
    for first in range(0, kv_len, value_dim):
        columns = torch.arange(first, first + value_dim, device=v.device)
        values = v.new_empty(v.shape).copy_(keys == columns)
        out = tilewave.scaled_dot_product_attention(
            q, k, values, dropout_p=dropout_p, enable_gqa=min(q.dim(), k.dim()) > 2
        )
        parts.append(out != 0)
        torch.cuda.set_rng_state(state)
    return torch.cat(parts, dim=-1)[..., :kv_len], len(parts)


def describe(value):
    if not torch.is_tensor(value):
        return repr(value)
    learned = ", learned" if value.requires_grad else ""
    return f"<{value.dtype} {list(value.shape)}, strides {list(value.stride())}{learned}>"


class _Checks(Tally):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def __call__(self, label, q, k, v, grad_out, **options):
        """Runs a call forward and backward, on memory full of NaN, and returns the results."""
        title = ", ".join([str(label), *(f"{name}={describe(x)}" for name, x in options.items())])
        return self.run(title, lambda: self._run(q, k, v, grad_out, **options))

    def _run(self, q, k, v, grad_out, enable_gqa=True, is_deterministic=False, **options):
        mask = options.get("attn_mask")
        tensors = [q, k, v, grad_out, *([] if mask is None else [mask])]
        before = [t.detach().clone() for t in tensors]
        dropout = {}
        if options.get("dropout_p"):
            dropout["kept"], calls = kept_weights(q, k, v, options["dropout_p"])
            self.forward_only_calls += calls

        inputs = [t.detach().requires_grad_() for t in (q, k, v)]
        leaves = [*inputs, mask] if is_learned(mask) else inputs
        with deterministic() if is_deterministic else nullcontext():
            poison_free_memory()
            out = self.attention(*inputs, enable_gqa=enable_gqa, **options)
            poison_free_memory()
            grads = torch.autograd.grad(out, leaves, grad_out)

        results = (out.detach(), *grads)
        lines = inaccuracies(results, *before[:4], **options, **dropout)
        if not all(map(torch.equal, tensors, before)):
            lines.append("an input was written to")
        return results, lines


@contextmanager
def accuracy_checks(attention=tilewave.scaled_dot_product_attention, copies=0):
    """Gives `check(label, q, k, v, grad_out, **options)`, where `enable_gqa` is on by default.

    The block fails at its end unless every call was accurate and was served.
    """
    __tracebackhide__ = True
    torch.cuda.empty_cache()  # Less to fill with NaN for each call.
    checks = _Checks(attention)
    yield checks
    checks.assert_passed()
    assert_served(checks.calls + checks.forward_only_calls, checks.calls, copies)
