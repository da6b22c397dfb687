"""In deterministic mode, a sequence gets the same bits alone as in any batch."""

import pytest
import torch

import tilewave
from accuracy import assert_accurate
from calls import deterministic, forward_and_backward, sdpa_call
from cases import Case
from checks import every_kernel
from masks import padding

pytestmark = pytest.mark.gpu


@every_kernel
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 8000), (4, 1100), (200, 200), (500, 700)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_both_passes(attention, dtype, head_dim, q_len, kv_len, is_masked):
    case = Case(64, 2, 4, q_len, kv_len, head_dim, dtype=dtype)
    tensors, mask = case.tensors(), padding(case.scores).flip(0) if is_masked else None

    def run(batch):
        own = None if mask is None else mask[:batch]
        inputs = (t[:batch] for t in tensors)
        return forward_and_backward(attention, *inputs, attn_mask=own, enable_gqa=True)

    with deterministic():
        alone, *batches = run(1), run(5), run(64)
    for results in batches:
        assert all(torch.equal(a, b[:1]) for a, b in zip(alone, results, strict=True))


def test_option_of_one_call():
    q, k, v, grad_out = Case(64, 2, 4, q_len=1, kv_len=8000).tensors()
    out = tilewave.attention(q, k, v, deterministic=True)
    assert torch.equal(out[:1], tilewave.attention(q[:1], k[:1], v[:1], deterministic=True))
    assert_accurate([out[:8]], sdpa_call(q[:8], k[:8], v[:8], grad_out[:8]))
