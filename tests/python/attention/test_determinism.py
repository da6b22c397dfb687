"""Under torch.use_deterministic_algorithms(True), every run gives the same bits."""

import pytest
import torch

import bases
from accuracy import assert_accurate, by_name
from calls import deterministic, kept_weights, sdpa_call
from cases import Case
from checks import (
    assert_counted,
    assert_served,
    differing,
    every_dtype,
    every_kernel,
    three_kernels,
)
from inputs import poison_free_memory
from masks import documents, random_mask, tiles

RUNS = 5
# Many key tiles add to each query's gradient, and there are more of them than multiprocessors.
LARGE = Case(batch=3, kv_heads=8, q_len=1100, kv_len=1100)


def assert_same_bits(all_results):
    __tracebackhide__ = True
    lines = []
    for run, results in enumerate(all_results[1:], start=1):
        for name, first in all_results[0].items():
            result = results[name]
            if len(places := (result != first).nonzero()):
                lines.append(
                    f"{name} of run {run}: {len(places)} of {first.numel()} differ, by up to "
                    f"{(result - first).abs().max():.3g}, {result.isnan().sum().item()} NaN, "
                    f"within indices {places.amin(dim=0).tolist()} to {places.amax(dim=0).tolist()}"
                )
    assert not lines, "\n".join(lines)


def assert_repeatable_and_accurate(case, attention=None, warn_only=False, **options):
    __tracebackhide__ = True
    torch.cuda.empty_cache()
    call = case.call().but(**options)
    state = torch.cuda.get_rng_state()
    kept, extra_calls = kept_weights(call) if "dropout_p" in options else (None, 0)

    other_stream = torch.cuda.Stream()
    other_work = torch.empty(2**26, device="cuda")
    all_results = []
    for run in range(RUNS):
        torch.cuda.set_rng_state(state)
        poison_free_memory()
        torch.cuda.synchronize()
        with torch.cuda.stream(other_stream):  # Blocks then start in another order in each run.
            for _ in range(2 * run):
                other_work.sin_()
        with deterministic(warn_only):
            all_results.append(call.run(attention))
    torch.cuda.synchronize()
    assert_accurate(all_results[0], call.but(kept=kept))
    assert_same_bits(all_results)
    assert_served(forward=RUNS + extra_calls, backward=RUNS)


@every_kernel
@pytest.mark.parametrize("variant", ["full", "causal", "masked"])
def test_every_kernel(dtype, head_dim, variant):
    case = LARGE.but(head_dim=head_dim, dtype=dtype)
    mask = tiles((3, 1, 1100, 1100), 128) if variant == "masked" else None
    assert_repeatable_and_accurate(case, attn_mask=mask, is_causal=variant == "causal")


SHAPES = {
    "grouped heads": LARGE.but(kv_heads=2, group=4, head_dim=128),
    "one key head": LARGE.but(batch=1, kv_heads=1, group=16, q_len=2000, kv_len=2000),
    "one key head of 256": LARGE.but(batch=1, kv_heads=1, group=8, head_dim=256),
    "one key head in float32": LARGE.but(batch=1, kv_heads=1, group=8, dtype=torch.float32),
    "more key tiles than multiprocessors": Case(1, 2, q_len=300, kv_len=20000),
    "few keys": Case(1, 2, group=2, q_len=9000, kv_len=100),
    "few queries": Case(4, 2, group=4, q_len=4, kv_len=9000, head_dim=128),
    "192 and 128": LARGE.but(head_dim=192, value_dim=128),
}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_causal", [False, True])
def test_other_shapes(shape, is_causal):
    assert_repeatable_and_accurate(SHAPES[shape], is_causal=is_causal)


@pytest.mark.parametrize(
    "shape", [(1, 8, 520, 520), (6, 1, 520, 520), (520, 520), (6, 1, 1, 520), (520, 1), ()], ids=str
)
@three_kernels
def test_gradient_of_a_broadcast_bias(shape, dtype, head_dim):
    # In float32 the last bits of the sum are not rounded away.
    bias = random_mask(shape, "float32 bias").requires_grad_()
    case = Case(6, 4, group=2, q_len=520, kv_len=520, head_dim=head_dim, dtype=dtype)
    assert_repeatable_and_accurate(case, attn_mask=bias)


@every_dtype
def test_bias_gradient_survives_outliers_that_do_not_reach_it(dtype):
    q, k, v, grad_out = Case(batch=4, kv_heads=2, q_len=130, kv_len=130, dtype=dtype).tensors()
    bias = torch.randn(1, 2, 130, 130, device="cuda")
    bias[..., 100:] = -torch.inf
    bias.requires_grad_()
    call = sdpa_call(q, k, v, grad_out, attn_mask=bias, deterministic=True, enable_gqa=False)
    before = call.run()["grad_mask"]
    outlier = torch.finfo(dtype).max ** 0.5
    v[0, 0, 120, 0] = outlier  # A hidden key.
    grad_out[0, 1, 5, 0] = outlier  # Another head.
    assert before[0, 0, :, :100].count_nonzero() == 130 * 100
    assert torch.equal(call.run()["grad_mask"][0, 0], before[0, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("warn_only", [False, True])
def test_documents_with_dropout(attention, warn_only):
    case = LARGE.but(kv_heads=4, group=2, head_dim=128)
    mask = documents(case.scores)
    assert_repeatable_and_accurate(case, attention, warn_only, attn_mask=mask, dropout_p=0.1)


@pytest.mark.gpu
def test_mode_turned_on_after_the_forward(attention):
    *inputs, grad_out = LARGE.tensors()
    out = attention(*(t.requires_grad_() for t in inputs))
    with deterministic():
        all_results = [
            by_name((out, *torch.autograd.grad(out, inputs, grad_out, retain_graph=True)))
            for _ in range(RUNS)
        ]
    assert_accurate(all_results[0], sdpa_call(*inputs, grad_out))
    assert_same_bits(all_results)
    assert_served(forward=1, backward=RUNS)


@bases.every_kernel_on_gpu
@pytest.mark.parametrize("q_len", [1500, (700, 0, 33, 1400, 129)], ids=["dense", "packed"])
def test_option_of_a_call_gives_the_bits_of_the_mode(base, q_len):
    base = base.but(q_len=q_len, group=4, sinks=torch.float32, lse="used")
    for case in (base, base.but(causal=True, softcap=5.0), base.but(window=(400, 130))):
        first, *others = (case.but(deterministic=True).call().run_on_nan() for _ in range(3))
        with deterministic():
            others.append(case.call().run())
        assert [differing(first, other) for other in others] == [[]] * 3, case
    assert_counted("cuda", 12, 12)
