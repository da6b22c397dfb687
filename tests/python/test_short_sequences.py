"""Many heads of few keys take backward kernels of their own, which zero no sums."""

import pytest
import torch

import tilewave
from checks import accuracy_checks
from inputs import DTYPES, Case
from reference import assert_served

pytestmark = pytest.mark.gpu

every_half_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# Head dim and length: one tile of 256 keys, and relays of three and four tiles.
every_path = pytest.mark.parametrize(("head_dim", "length"), [(64, 197), (64, 300), (128, 400)])


def many_heads(head_dim, q_len, kv_len, dtype, group=1, value_dim=None):
    return Case(48, 8 // group, group, q_len, kv_len, head_dim, value_dim, dtype, gaps=True)


@every_half_dtype
@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (40, 24), (128, 128), (56, 104)])
def test_lengths_around_the_tiles(dtype, head_dim, value_dim):
    lengths = [(129, 129, 1), (70, 256, 2), (260, 193, 8), (257, 257, 1), (130, 390, 4)]
    with accuracy_checks() as check:
        for q_len, kv_len, group in lengths:
            case = many_heads(head_dim, q_len, kv_len, dtype, group, value_dim)
            for is_causal in (False, True):
                check(case, *case.tensors(), is_causal=is_causal)


@pytest.mark.parametrize(
    ("batch", "head_dim", "length", "group", "is_causal"),
    [
        (4, 64, 2250, 1, True),
        (4, 128, 2250, 1, True),
        (4, 128, 2500, 4, True),
        (12, 64, 760, 1, False),
        (8, 128, 1270, 2, False),
    ],
)
def test_long_relays(batch, head_dim, length, group, is_causal):
    case = Case(batch, 8 // group, group, length, length, head_dim, gaps=True)
    with accuracy_checks() as check:
        check(case, *case.tensors(), is_causal=is_causal)


@every_half_dtype
@every_path
def test_huge_scores(dtype, head_dim, length):
    """Their shifts wait in the very rows of grad_q that these kernels write."""
    q, k, v, grad_out = many_heads(head_dim, length, length, dtype).tensors()
    with accuracy_checks() as check:
        for is_causal in (False, True):
            check("q of 1000", q.fill_(1000), k.fill_(1000), v, grad_out / 4, is_causal=is_causal)


@pytest.mark.parametrize(
    ("head_dim", "length", "group"),
    [(64, 197, 1), (64, 300, 1), (128, 400, 1), (64, 700, 2), (128, 1200, 4)],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_no_tile_reads_sums_before_they_arrive(head_dim, length, group, is_causal):
    """The workspace holds the sums of the call before, whose gradient has the other sign."""
    *inputs, grad_out = many_heads(head_dim, length, length, torch.bfloat16, group).tensors()
    inputs = [t.requires_grad_() for t in inputs]
    out = tilewave.scaled_dot_product_attention(*inputs, is_causal=is_causal, enable_gqa=True)
    grads_out = (grad_out, -grad_out)

    def grad_q(run):
        return torch.autograd.grad(out, inputs, grads_out[run % 2], retain_graph=True)[0]

    expected = [grad_q(0), grad_q(1)]
    differing = sum((grad_q(run) != expected[run % 2]).any() for run in range(200))
    assert differing.item() == 0
    assert_served(forward=1, backward=202)
