"""Checks many calls of `tilewave.attention` in one test."""

from contextlib import contextmanager

import torch

import tilewave
from inputs import poison_free_memory
from option_reference import inaccuracies
from reference import assert_served
from tally import Tally

_PLACING = ("causal", "window", "align", "cu_seqlens_q", "cu_seqlens_k", "dropout_p")


def kept_weights(call):
    """Which weights this call will keep if it is the next, and the calls made to find that out.

    With equal scores and columns of the identity as values, the output is the weights themselves.
    The generator is left as it was.
    """
    q, k = call.q.new_zeros(call.q.shape), call.k.new_zeros(call.k.shape)
    options = {name: value for name, value in call.options.items() if name in _PLACING}
    kv_len, value_dim = call.batched(call.v).shape[2:]
    keys = torch.arange(kv_len, device=q.device)[:, None]
    generator = torch.cuda if q.is_cuda else torch
    state = generator.get_rng_state()
    parts = []
    for first in range(0, kv_len, value_dim):
        values = q.new_empty(call.v.shape)
        call.batched(values).copy_(keys == torch.arange(first, first + value_dim, device=q.device))
        parts.append(call.batched(tilewave.attention(q, k, values, **options)) != 0)
        generator.set_rng_state(state)
    return torch.cat(parts, dim=-1)[..., :kv_len], len(parts)


def run_on_nan(call, function=None):
    """The results of a call whose results and workspace begin as NaN."""
    return call.run(function, poison_free_memory if call.q.is_cuda else lambda: None)


def assert_counted(device, forward, backward, copies=None):
    """On a GPU these calls have been served, and on the CPU handed back."""
    __tracebackhide__ = True
    if device == "cuda":
        assert_served(forward, backward, copies)
        return
    stats = tilewave.stats()
    assert stats["served"] == {"forward": 0, "backward": 0}
    assert stats["reasons"] == {"device cpu": forward}


def differing(results, others):
    """The names of the results that are not identical. NaN is identical to nothing."""
    return [name for name in results if not torch.equal(results[name], others[name])]


class _Checks(Tally):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __call__(self, case, call=None, note=""):
        """Runs a case, or a call that was made from it, and returns the results."""
        title = f"{case} {note}"
        return self.run(title, lambda: self._run(call or case.call()))

    def _run(self, call):
        kept = None
        if call.options.get("dropout_p"):
            kept, calls = kept_weights(call)
            self.forward_only_calls += calls
        arguments = (call.q, call.k, call.v, call.grad_out, call.grad_lse, *call.options.values())
        tensors = [t.detach() for t in arguments if torch.is_tensor(t)]
        before = [t.nan_to_num() for t in tensors]
        results = run_on_nan(call, self.function)
        if not all(
            torch.equal(t.nan_to_num(), old) for t, old in zip(tensors, before, strict=True)
        ):
            return results, ["an input was written to"]
        return results, inaccuracies(results, call, kept)


@contextmanager
def option_checks(base, function=None, copies=None):
    """Gives `check(case)`. The block fails at its end unless all were accurate and counted."""
    __tracebackhide__ = True
    torch.cuda.empty_cache()  # Less to fill with NaN for each call.
    checks = _Checks(function)
    yield checks
    checks.assert_passed()
    assert_counted(base.device, checks.calls + checks.forward_only_calls, checks.calls, copies)


def check_all(base, cases):
    __tracebackhide__ = True
    with option_checks(base) as check:
        for case in cases:
            check(case)
