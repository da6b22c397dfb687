"""Under torch.use_deterministic_algorithms(True), every run gives the same bits."""

from dataclasses import replace

import pytest
import torch

import tilewave
from checks import deterministic, every_dtype, kept_weights
from inputs import KERNELS, Case, poison_free_memory
from masks import documents, random_mask, tiles
from reference import NAMES, assert_accurate, assert_served, forward_and_backward

pytestmark = pytest.mark.gpu

RUNS = 5
# Many key tiles add to each query's gradient, and there are more of them than multiprocessors.
LARGE = Case(batch=3, kv_heads=8, q_len=1100, kv_len=1100)


def assert_same_bits(all_results):
    __tracebackhide__ = True
    lines = []
    for run, results in enumerate(all_results[1:], start=1):
        for name, first, result in zip(NAMES, all_results[0], results, strict=False):
            if len(places := (result != first).nonzero()):
                lines.append(
                    f"{name} of run {run}: {len(places)} of {first.numel()} differ, by up to "
                    f"{(result - first).abs().max():.3g}, {result.isnan().sum().item()} NaN, "
                    f"within indices {places.amin(dim=0).tolist()} to {places.amax(dim=0).tolist()}"
                )
    assert not lines, "\n".join(lines)


def assert_repeatable_and_accurate(
    case, attention=tilewave.scaled_dot_product_attention, warn_only=False, **options
):
    __tracebackhide__ = True
    torch.cuda.empty_cache()
    tensors = case.tensors()
    state = torch.cuda.get_rng_state()
    dropout, extra_calls = {}, 0
    if "dropout_p" in options:
        dropout["kept"], extra_calls = kept_weights(*tensors[:3], options["dropout_p"])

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
            results = forward_and_backward(attention, *tensors, enable_gqa=True, **options)
        all_results.append(results)
    torch.cuda.synchronize()
    assert_accurate(all_results[0], *tensors, **options, **dropout)
    assert_same_bits(all_results)
    assert_served(forward=RUNS + extra_calls, backward=RUNS)


@pytest.mark.parametrize(("dtype", "head_dim"), KERNELS, ids=str)
@pytest.mark.parametrize("variant", ["full", "causal", "masked"])
def test_every_kernel(dtype, head_dim, variant):
    case = replace(LARGE, head_dim=head_dim, dtype=dtype)
    mask = tiles((3, 1, 1100, 1100), 128) if variant == "masked" else None
    assert_repeatable_and_accurate(case, attn_mask=mask, is_causal=variant == "causal")


SHAPES = {
    "grouped heads": replace(LARGE, kv_heads=2, group=4, head_dim=128),
    "one key head": replace(LARGE, batch=1, kv_heads=1, group=16, q_len=2000, kv_len=2000),
    "one key head of 256": replace(LARGE, batch=1, kv_heads=1, group=8, head_dim=256),
    "one key head in float32": replace(LARGE, batch=1, kv_heads=1, group=8, dtype=torch.float32),
    "more key tiles than multiprocessors": Case(1, 2, q_len=300, kv_len=20000),
    "few keys": Case(1, 2, group=2, q_len=9000, kv_len=100),
    "few queries": Case(4, 2, group=4, q_len=4, kv_len=9000, head_dim=128),
    "192 and 128": replace(LARGE, head_dim=192, value_dim=128),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_causal", [False, True])
def test_other_shapes(shape, is_causal):
    assert_repeatable_and_accurate(SHAPES[shape], is_causal=is_causal)


@pytest.mark.parametrize(
    "shape", [(1, 8, 520, 520), (6, 1, 520, 520), (520, 520), (6, 1, 1, 520), (520, 1), ()], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [(torch.bfloat16, 64), (torch.float16, 256), (torch.float32, 128)],
    ids=str,
)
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

    def gradient():
        with deterministic():
            attention = tilewave.scaled_dot_product_attention
            return forward_and_backward(attention, q, k, v, grad_out, attn_mask=bias)[4]

    before = gradient()
    outlier = torch.finfo(dtype).max ** 0.5
    v[0, 0, 120, 0] = outlier  # A hidden key.
    grad_out[0, 1, 5, 0] = outlier  # Another head.
    assert before[0, 0, :, :100].count_nonzero() == 130 * 100
    assert torch.equal(gradient()[0, 0], before[0, 0])


@pytest.mark.parametrize("warn_only", [False, True])
def test_documents_with_dropout(attention, warn_only):
    case = replace(LARGE, kv_heads=4, group=2, head_dim=128)
    mask = documents(case.scores)
    assert_repeatable_and_accurate(case, attention, warn_only, attn_mask=mask, dropout_p=0.1)


def test_mode_turned_on_after_the_forward(attention):
    *inputs, grad_out = LARGE.tensors()
    out = attention(*(t.requires_grad_() for t in inputs))
    with deterministic():
        all_results = [
            (out, *torch.autograd.grad(out, inputs, grad_out, retain_graph=True))
            for _ in range(RUNS)
        ]
    assert_accurate(all_results[0], *inputs, grad_out)
    assert_same_bits(all_results)
    assert_served(forward=1, backward=RUNS)
