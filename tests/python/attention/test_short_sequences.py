"""Many heads of few keys take backward kernels of their own, which zero no sums."""

import math

import pytest
import torch

import tilewave
from accuracy import assert_accurate_with_offset
from calls import forward_and_backward, sdpa_call
from cases import Case
from checks import accuracy_checks, assert_served, check_all, every_half_dtype

pytestmark = pytest.mark.gpu

# Head dim and length: one tile of 256 keys, and relays of three and four tiles.
every_path = pytest.mark.parametrize(("head_dim", "length"), [(64, 197), (64, 300), (128, 400)])


def many_heads(head_dim, q_len, kv_len, dtype, group=1, value_dim=None):
    return Case(48, 8 // group, group, q_len, kv_len, head_dim, value_dim, dtype, gaps=True)


@every_half_dtype
@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (40, 24), (128, 128), (56, 104)])
def test_lengths_around_the_tiles(dtype, head_dim, value_dim):
    lengths = [(129, 129, 1), (70, 256, 2), (260, 193, 8), (257, 257, 1), (130, 390, 4)]
    cases = [many_heads(head_dim, q, kv, dtype, group, value_dim) for q, kv, group in lengths]
    check_all(case.but(causal=causal) for case in cases for causal in (False, True))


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
    check_all([case], is_causal=is_causal)


@pytest.mark.parametrize(("head_dim", "group"), [(128, 6), (128, 7), (64, 8)])
def test_relays_that_split_their_groups(head_dim, group):
    check_all([Case(8, 2, group, 1100, 1100, head_dim, gaps=True, causal=True)])


@every_half_dtype
@every_path
def test_huge_scores(dtype, head_dim, length):
    q, k, v, grad_out = many_heads(head_dim, length, length, dtype).tensors()
    q.fill_(1000)
    k.fill_(1000)
    is_huge = torch.randint(16, (*q.shape[:3], 1), device="cuda") == 0
    with accuracy_checks() as check:
        for is_causal in (False, True):
            call = sdpa_call(q, k, v, grad_out / 4, is_causal=is_causal)
            check(call, "q of 1000")
            check(call, "some rows of 1000", q=q * is_huge)


@every_half_dtype
@every_path
@pytest.mark.parametrize("is_causal", [False, True])
def test_huge_scores_that_differ_by_row(dtype, head_dim, length, is_causal):
    """Each such row has a shift of its own, and a third of the strips of 16 rows have none."""
    offset = 6000
    q, k, v, grad_out = many_heads(head_dim, length, length, dtype).tensors()
    draw = torch.randint(32, q.shape[:3], device="cuda")
    q[..., 0] = 64 * ((draw == 0).int() - (draw == 1).int())
    k[..., 0] = offset * math.sqrt(head_dim) / 64
    call = sdpa_call(q, k, v, grad_out, is_causal=is_causal, enable_gqa=False)
    assert_accurate_with_offset(call.run_on_nan(), call, offset)
    assert_served(forward=1, backward=1)


@every_half_dtype
@every_path
def test_hard_scores_and_scales(dtype, head_dim, length):
    call = many_heads(head_dim, length, length, dtype).call()
    far_below_zero = call.but(q=call.q / 2 + 4, k=call.k / 2 - 4)
    calls = far_below_zero, call.but(scale=0.0), call.but(scale=-0.5)
    check_all(call.but(is_causal=is_causal) for call in calls for is_causal in (False, True))


@every_path
def test_nan_reaches_the_results_of_its_own_head_only(head_dim, length):
    """A block goes on to other heads with the same shared memory."""
    q, k, v, grad_out = many_heads(head_dim, length, length, torch.bfloat16).tensors()
    q[0, 0, 1, 5] = k[20, 1, 130, 5] = grad_out[47, 2, 1, 5] = math.nan
    results = forward_and_backward(tilewave.scaled_dot_product_attention, q, k, v, grad_out)
    heads = [result.isnan().flatten(2).any(dim=2).nonzero().tolist() for result in results]
    assert heads == [[[0, 0], [20, 1]], *[[[0, 0], [20, 1], [47, 2]]] * 3]
    assert_served(forward=1, backward=1)


@pytest.mark.parametrize("is_causal", [False, True])
def test_two_relays_at_once(is_causal):
    """Each then has only some of the SMs, so its tiles wait for each other far more."""
    cases = many_heads(64, 700, 700, torch.bfloat16), many_heads(128, 400, 400, torch.bfloat16)
    calls = [case.but(causal=is_causal, enable_gqa=False).call() for case in cases]
    alone = [call.run()["grad_q"] for call in calls]
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    differences = []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # Lets the host queue up work on both.
    for _ in range(20):
        for stream, call, expected in zip(streams, calls, alone, strict=True):
            with torch.cuda.stream(stream):
                differences.append((call.run()["grad_q"] != expected).any())
    torch.cuda.synchronize()
    assert not torch.stack(differences).any()
    assert_served(forward=42, backward=42)


RELAYED = [(64, 197, 1), (64, 300, 1), (128, 400, 1), (64, 700, 2), (128, 760, 4), (128, 1200, 2)]
RELAYED_IF_CAUSAL = [(128, 1200, 4), (128, 1200, 8)]  # The group of eight is split.


@pytest.mark.parametrize(
    ("head_dim", "length", "group", "is_causal"),
    [(*shape, False) for shape in RELAYED]
    + [(*shape, True) for shape in RELAYED + RELAYED_IF_CAUSAL],
)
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
