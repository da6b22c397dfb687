"""The accuracy tests can fail: a fault that a check finds ends its block."""

import pytest
import torch

import checks
from tally import Tally


def test_a_fault_is_reported_after_later_calls_pass():
    tally = Tally()
    assert tally.run("first", lambda: (1, ["out is off"])) == 1
    assert tally.run("second", lambda: (2, [])) == 2
    with pytest.raises(pytest.fail.Exception, match=r"^1 of 2 calls failed\nfirst\n  out is off$"):
        tally.assert_passed()


def test_no_calls_do_not_pass():
    with pytest.raises(AssertionError):
        Tally().assert_passed()


@pytest.mark.parametrize("error", [0, 0.1])
def test_accuracy_checks_find_a_wrong_gradient(error, monkeypatch):
    monkeypatch.setattr(checks, "poison_free_memory", lambda: None)
    counted = []
    monkeypatch.setattr(checks, "assert_served", lambda *counts: counted.append(counts))

    def attention(q, k, v, **options):
        k = k + error * (k - k.detach())
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)

    def run():
        tensors = torch.randn(4, 1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
        with checks.accuracy_checks(attention) as check:
            check("small", *tensors.bfloat16(), is_causal=True)

    if error:
        with pytest.raises(pytest.fail.Exception, match=r"small, is_causal=True\n.*grad_k"):
            run()
    else:
        run()
        assert counted == [(1, 1, 0)]
