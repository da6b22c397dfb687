"""Checks many calls in one test, and that tilewave counted them."""

from contextlib import contextmanager

import pytest
import torch

import tilewave
from accuracy import inaccuracies
from calls import kept_weights
from cases import Case
from inputs import ALL_DTYPES, DTYPES, KERNELS


def _on_gpu(names, rows):
    params = [pytest.param(*row, marks=pytest.mark.gpu) for row in rows]
    return pytest.mark.parametrize(names, params, ids=str)


every_dtype = _on_gpu(["dtype"], zip(ALL_DTYPES))
every_half_dtype = _on_gpu(["dtype"], zip(DTYPES))
every_kernel = _on_gpu(["dtype", "head_dim"], KERNELS)
three_kernels = _on_gpu(["dtype", "head_dim"], zip(ALL_DTYPES, (64, 256, 128), strict=True))
either_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)

NO_PRODUCTS = {
    "layers": {"served": 0, "handed_back": 0},
    "gemm": {"served": 0, "handed_back": 0},
    "overlap": {"signalled": 0, "chunked": 0, "baseline": 0, "plain": 0},
    "optimizer": {"served": 0, "handed_back": 0},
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


class _Checks:
    def __init__(self, function):
        self.function, self.device = function, None
        self.calls, self.forward_only_calls, self.failures = 0, 0, []

    def __call__(self, call, note="", **changes):
        """Runs a case or a call, with any changes to its arguments, and gives the results."""
        call = (call.call() if isinstance(call, Case) else call).but(**changes)
        title = f"call {self.calls + 1}{f' ({note})' if note else ''}: {call}"
        try:
            results, lines = self._run(call)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise RuntimeError(f"in {title}") from error
        self.calls += 1
        self.device = "cuda" if call.q.is_cuda else "cpu"
        if lines:
            self.failures.append("\n  ".join([title, *lines]))
        return results

    def _run(self, call):
        if call.options.get("dropout_p"):
            kept, calls = kept_weights(call)
            call = call.but(kept=kept)
            self.forward_only_calls += calls
        arguments = (call.q, call.k, call.v, call.grad_out, call.grad_lse, *call.options.values())
        pairs = [(t.detach(), t.detach().clone()) for t in arguments if torch.is_tensor(t)]
        results = call.run_on_nan(self.function)
        if not all(((t == old) | (t.isnan() & old.isnan())).all() for t, old in pairs):
            return results, ["an input was written to"]
        return results, inaccuracies(results, call)


@contextmanager
def accuracy_checks(function=None, copies=0):
    """Gives `check(call)`. The block fails at its end unless all were accurate and counted."""
    __tracebackhide__ = True
    torch.cuda.empty_cache()  # Less to fill with NaN for each call.
    check = _Checks(function)
    yield check
    if check.failures:
        summary = f"{len(check.failures)} of {check.calls} calls failed"
        titles = [failure.partition("\n")[0] for failure in check.failures[4:12]]
        pytest.fail("\n".join([summary, *check.failures[:4], *titles]), pytrace=False)
    assert check.calls > 0
    assert_counted(check.device, check.calls + check.forward_only_calls, check.calls, copies)


def check_all(cases, function=None, **changes):
    """Calls of `scaled_dot_product_attention` must also need no copy."""
    __tracebackhide__ = True
    cases = list(cases)
    with accuracy_checks(function, copies=0 if cases[0].is_sdpa else None) as check:
        return [check(case, **changes) for case in cases]


def check_masks(call, masks, function=None, **changes):
    __tracebackhide__ = True
    return check_all([call.but(attn_mask=mask) for mask in masks], function, **changes)
