"""Huge logits, sinks and caps."""

import math

import pytest
import torch

from option_cases import MIXED, every_family, every_kernel, thinned
from option_checks import assert_counted, option_checks, run_on_nan

# Few queries take other kernels than many.
FORMS = {
    "window": {"batch": 4, "q_len": 140, "kv_len": 200, "window": (50, 9)},
    "decoding": {"batch": 32, "q_len": 3, "kv_len": 300, "window": (150, 0)},
    "packed": {"q_len": MIXED, "kv_heads": 4, "causal": True},
}
every_form = pytest.mark.parametrize("form", FORMS)


def in_form(base, form, **changes):
    return base.but(align="bottom_right", **FORMS[form], **changes)


@every_kernel
@every_form
def test_huge_equal_logits(base, form):
    """Their lse is too large to say how many keys a row has."""
    variants = [(sign, sinks) for sinks in (None, torch.float32) for sign in (1, -1)]
    with option_checks(base) as check:
        for sign, sinks in thinned(base, variants, 2):
            case = in_form(base, form, sinks=sinks)
            call = case.call()
            call.q.fill_(1024)
            call.k.fill_(sign * 1024)
            call.grad_out.div_(4)
            check(case, call, f"with q of 1024 and k of {sign * 1024}")


@every_kernel
@every_form
def test_huge_unequal_logits_send_each_gradient_to_one_key(base, form):
    """The backward pass must find the largest logit among the very keys that the forward saw."""
    call = in_form(base, form, sinks=torch.float32, magnitude=2**12).call()
    call.k.mul_(2**12)
    call.options["sinks"] = torch.full((call.q.size(1),), -1e12, device=base.device)
    results = run_on_nan(call)
    # The weights of a row sum to 1, whichever key wins.
    ours = call.batched(results["grad_v"]).double().sum(dim=2)
    expected = call.batched(call.grad_out).double().sum(dim=2).unflatten(1, (-1, base.group)).sum(2)
    assert (ours - expected).norm() <= 4 * torch.finfo(base.dtype).eps * expected.norm()
    assert_counted(base.device, 1, 1)


@every_kernel
@every_form
def test_logits_far_beyond_the_cap(base, form):
    with option_checks(base) as check:
        for softcap, magnitude in thinned(base, ((50.0, 100), (5.0, 30)), 1):
            check(in_form(base, form, softcap=softcap, magnitude=magnitude, sinks=torch.float32))


@every_family
@every_form
def test_sinks_far_from_the_logits(base, form):
    case = in_form(base, form, sinks=torch.float32, lse="used")
    with option_checks(base) as check:
        for values in thinned(base, ([96, -96, 2, 3], [2**15, -(2**15), 2, -math.inf]), 1):
            call = case.call()
            sinks = torch.tensor(values * (case.heads // 4), device=base.device).float()
            call.options["sinks"] = sinks.requires_grad_()
            check(case, call, f"with sinks of {values}")


@every_family
@every_form
def test_huge_logits_outside_the_window_do_not_count(base, form):
    case = in_form(base, form).but(causal=True)
    call = case.call()
    # Only the last query of a sequence sees its last key.
    lasts = case.starts(MIXED)[1:].long() - 1 if case.is_packed else [-1]
    q, k = call.batched(call.q), call.batched(call.k)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, lasts, 0], q[:, :, lasts, 0] = 4096, 0
    results = run_on_nan(call)
    k[..., 0] = 0
    expected = run_on_nan(call)
    for name in ("out", "lse", "grad_v"):
        torch.testing.assert_close(results[name], expected[name], msg=lambda m, n=name: f"{n}: {m}")
    assert results["grad_q"].isfinite().all()
    assert_counted(base.device, 2, 2)
