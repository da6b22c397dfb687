"""The accuracy tests can fail: a fault that a check finds ends its block."""

import pytest

import checks
import tilewave
from cases import Case
from checks import accuracy_checks, check_all

SMALL = Case(1, 2, q_len=40, kv_len=40, head_dim=16, device="cpu", causal=True)


def with_a_wrong_gradient_if_causal(q, k, v, **options):
    k = k + 0.1 * (k - k.detach()) * ("is_causal" in options)
    return tilewave.scaled_dot_product_attention(q, k, v, **options)


def test_a_fault_is_reported_after_later_calls_pass():
    message = r"^1 of 2 calls failed\ncall 1: Case.*, is_causal=True\n  grad_k: .*$"
    with pytest.raises(pytest.fail.Exception, match=message):
        check_all([SMALL, SMALL.but(causal=False)], with_a_wrong_gradient_if_causal)


def test_no_calls_do_not_pass():
    with pytest.raises(AssertionError), accuracy_checks():
        pass


def test_calls_that_pass_must_have_been_counted(monkeypatch):
    counted = []
    monkeypatch.setattr(checks, "assert_counted", lambda *counts: counted.append(counts))
    check_all([SMALL])
    assert counted == [("cpu", 1, 1, 0)]
