"""With a mask, the backward pass skips tiles of queries whose grad_out is all zero."""

import pytest
import torch

from cases import Case
from checks import check_all, every_half_dtype
from masks import random_mask

pytestmark = pytest.mark.gpu


def with_zero_rows(dtype, head_dim, **changes):
    """Whole tiles are zero, also the last, but one entry keeps a tile and one a head alive."""
    case = Case(3, 2, 2, q_len=530, kv_len=300, head_dim=head_dim, dtype=dtype, gaps=True)
    call = case.but(**changes).call()
    call.grad_out[0, :, 100:] = call.grad_out[1, :, :400] = call.grad_out[2] = 0
    call.grad_out[0, 1, 383, -1] = call.grad_out[2, 0, 529, 0] = 8
    return call


@every_half_dtype
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_are_right(dtype, head_dim, deterministic):
    call = with_zero_rows(dtype, head_dim, deterministic=deterministic)
    bias = random_mask(call.scores[2:], "bias", dtype).requires_grad_()
    for results in check_all(call.but(attn_mask=m) for m in (random_mask(call.scores), bias)):
        assert results["grad_q"][0, 1, 383].any()
        assert results["grad_q"][2, 0, 529].any()
        assert not results["grad_q"][1, :, :400].any()


def test_nan_in_a_row_without_a_gradient_still_spreads():
    call = with_zero_rows(torch.bfloat16, 128)
    call.q[2, 3, 200] = torch.nan
    grad_k = call.but(attn_mask=random_mask(call.scores)).run()["grad_k"]
    assert grad_k[2, 1].isnan().any()
    assert grad_k[:2].isfinite().all()
