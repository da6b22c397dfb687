"""ALiBi, in the kernels and in the fallback."""

import random

import pytest
import torch

import tilewave
from cases import ALIGNMENTS, MIXED, OptionCase, thinned
from checks import check_all, either_device, every_kernel
from memory import peak_bytes
from random_cases import random_dense_case, random_packed_case

SLOPES = "by head", "by sequence"


def random_cases(base, count):
    rng = random.Random(repr(base))
    makers = [random_dense_case, random_packed_case] * count
    return [make(rng, base).but(alibi=rng.choice(SLOPES)) for make in makers]


@every_kernel
def test_with_every_option(dtype, head_dim):
    check_all(random_cases(OptionCase(dtype=dtype, head_dim=head_dim), 5))


@either_device
@pytest.mark.parametrize("align", ALIGNMENTS)
@pytest.mark.parametrize("alibi", SLOPES)
def test_distances_count_from_the_diagonal(device, align, alibi):
    base = OptionCase(device=device, align=align, alibi=alibi, dtype=torch.float32, lse="used")
    lengths = [(130, 333), (MIXED, MIXED[::-1]), (333, 130), (3, 900)]
    cases = [base.but(q_len=q, kv_len=k, causal=c) for c in (False, True) for q, k in lengths]
    check_all(case.with_enough_rows() for case in thinned(base, cases, 8))


@pytest.mark.usefixtures("fresh_compiler")
@either_device
@pytest.mark.parametrize("alibi", SLOPES)
def test_compiled_with_packed_sequences(device, alibi):
    case = OptionCase(device=device, q_len=MIXED, kv_len=MIXED[::-1], alibi=alibi, outside=(5, 9))
    call = case.but(align="bottom_right", dtype=torch.float32).call()
    compiled = torch.compile(tilewave.attention, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(call.run(compiled), call.run(), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_rows_whose_logits_are_all_far_below_zero():
    """Their lse is too large to recover the weights from."""
    base = OptionCase(q_len=40_000, kv_len=64, batch=1, kv_heads=1, alibi="by head")
    check_all([base.but(dtype=torch.float16)], alibi_slopes=torch.tensor([0.25, 0.5]).cuda())


@pytest.mark.gpu
def test_it_takes_no_memory():
    plain = OptionCase(q_len=16384, batch=1, causal=True)
    assert peak_bytes(plain.but(alibi="by head").call().run) <= 1.1 * peak_bytes(plain.call().run)


@either_device
def test_the_slopes_may_be_refilled_before_the_backward_pass(device):
    call = OptionCase(device=device, alibi="by head", deterministic=True).call()
    expected, passes = call.run(), iter([1, 0])
    slopes = call.options["alibi_slopes"]
    results = call.run(before_each_pass=lambda: slopes.data.mul_(next(passes)))
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("slopes", "message"),
    [
        (torch.ones(3), r"alibi_slopes is float32\[3\], but must be .* \[2, 4\]"),
        (torch.ones(3, 4), r"alibi_slopes is float32\[3, 4\]"),
        (torch.ones(2, 1), r"alibi_slopes is float32\[2, 1\]"),
        (torch.ones(4, dtype=torch.int64), "must be floating-point"),
        (torch.ones(4, requires_grad=True), "alibi_slopes requires a gradient, but gets none"),
        (torch.ones(4, device="meta"), "alibi_slopes is on device meta"),
        ([1.0] * 4, "alibi_slopes is a list, but must be a tensor"),
    ],
)
def test_bad_slopes_are_refused(slopes, message):
    with pytest.raises(ValueError, match=message):
        OptionCase(device="cpu").call().but(alibi_slopes=slopes).run()
