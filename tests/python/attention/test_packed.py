"""Packed sequences, against float64."""

import random

import pytest
import torch

import bases
import tilewave
from accuracy import assert_accurate
from calls import kept_weights
from cases import ALIGNMENTS, EDGES, MIXED, thinned
from checks import accuracy_checks, check_all
from reference import visibility

OTHER_KEYS = (130, 65, 129, 9, 0, 81, 300)

OPTIONS = {
    "none": {"lse": None},
    "causal": {"causal": True},
    "window": {"window": (40, 7)},
    "softcap": {"softcap": 3.0},
    "sinks": {"sinks": torch.float32, "causal": True},
    "lse": {"lse": "used"},
    "dropout": {"dropout_p": 0.2},
    "deterministic": {"deterministic": True, "causal": True},
}


@bases.every_kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_option(base, name):
    base = base.but(q_len=MIXED, **OPTIONS[name])
    cases = [base.but(kv_len=OTHER_KEYS, align=align) for align in reversed(ALIGNMENTS)]
    check_all(thinned(base, [*cases, base], 1))


@bases.every_kernel
def test_lengths_at_the_edges_of_tiles(base):
    rng = random.Random(repr(base))
    edges = EDGES if base.device == "cuda" else EDGES[:8]
    q_len, kv_len = (tuple(rng.sample(edges, len(edges))) for _ in range(2))
    base = base.but(q_len=q_len, kv_heads=1)
    cases = [
        base,
        base.but(causal=True),
        base.but(kv_len=kv_len, causal=True, align="bottom_right"),
        base.but(kv_len=kv_len, window=(64, 15), deterministic=True),
    ]
    check_all(cases)


@bases.every_kernel
def test_empty_sequences(base):
    base = base.but(causal=True, align="bottom_right", lse="used")
    lengths = [
        ((0, 0, 150, 0, 0, 70, 0), None),
        ((90, 0, 0, 140, 30), (0, 200, 0, 140, 0)),
        ((0, 150, 0), (130, 150, 40)),
    ]
    cases = [base.but(q_len=q, kv_len=k, sinks=s) for q, k in lengths for s in (None, base.dtype)]
    check_all(thinned(base, cases))


@bases.every_kernel
def test_tokens_in_no_sequence(base):
    base = base.but(q_len=(70, 129, 1), lse="used")
    cases = [
        base.but(outside=(0, 300), sinks=torch.float32),
        base.but(outside=(3, 1), causal=True),
        base.but(outside=(200, 0), kv_len=(5, 64, 130), sinks=torch.float32, deterministic=True),
    ]
    check_all(cases)


NOTHING = {
    "no tokens": {"q_len": (0, 0)},
    "no queries": {"q_len": (0, 0), "kv_len": (70, 5)},
    "no keys": {"q_len": (70, 200), "kv_len": (0, 0)},
    "no sequence with both": {"q_len": (270, 0), "kv_len": (0, 90)},
    "only empty sequences": {"q_len": (0, 0), "outside": (40, 100)},
    "no sequences": {"q_len": (), "outside": (0, 100)},
    "dense, no queries": {"q_len": 0, "kv_len": 70},
    "dense, no keys": {"q_len": 70, "kv_len": 0},
}


@bases.every_dtype
@pytest.mark.parametrize("name", NOTHING)
def test_nothing_to_attend_to(base, name):
    for sinks in (None, torch.float32):
        call = base.but(**NOTHING[name], sinks=sinks, causal=True, lse="used").call()
        assert_accurate(call.run_on_nan(), call)
    assert base.device == "cpu" or tilewave.stats()["reasons"] == {}


@bases.every_family
def test_thousands_of_tiny_sequences(base):
    rng, count = random.Random(0), 2500 if base.device == "cuda" else 200
    q_len, kv_len = (tuple(rng.choices((0, 1, 1, 2, 3), k=count)) for _ in range(2))
    base = base.but(q_len=q_len, kv_heads=1)
    check_all([base.but(causal=True, sinks=torch.float32), base.but(kv_len=kv_len)])


@bases.every_family
def test_one_long_sequence_among_short_ones(base):
    long = 2100 if base.device == "cuda" else 300
    base = base.but(q_len=(*[9] * 20, long, *[17] * 20), kv_heads=1, causal=True)
    check_all([base, base.but(window=(200, 0), deterministic=True)])


@bases.every_family
def test_one_query_each_against_many_keys(base):
    kv_len = (1, 700, 64, 1500, 129, 0, 300, 31) if base.device == "cuda" else MIXED
    base = base.but(q_len=(1,) * len(kv_len), kv_len=kv_len, kv_heads=4, group=8)
    base = base.but(causal=True, align="bottom_right")
    check_all([base, base.but(window=(127, 0), softcap=5.0, sinks=torch.float32)])


@bases.either_device
def test_lengths_of_either_dtype_device_and_any_stride(base):
    base = base.but(q_len=MIXED, kv_len=OTHER_KEYS)
    with accuracy_checks(copies=None) as check:
        check(base.but(index_dtype=torch.int64))
        check(base.but(lengths_on_cpu=True))
        check(base.but(index_dtype=torch.int64, lengths_on_cpu=True, kv_len=None))
        call = base.call()
        call.options["cu_seqlens_q"] = call.options["cu_seqlens_q"].repeat_interleave(2)[1::2]
        call.options["cu_seqlens_k"] = call.options["cu_seqlens_k"].long().cpu()
        check(call, "with strided and mixed lengths")


@bases.every_family
def test_slices_of_one_projection_are_not_copied(base):
    call = base.but(q_len=MIXED, causal=True).call()
    q, k, v = torch.cat([call.q, call.k, call.v], dim=1).split([4, 2, 2], dim=1)
    with accuracy_checks(copies=0) as check:
        check(call, q=q, k=k, v=v)


@bases.every_dtype
def test_dropout_is_independent_in_each_sequence_and_head(base):
    call = base.but(q_len=(64,) * 4, dropout_p=0.25).call()
    kept = kept_weights(call)[0][0]
    assert not kept[:, ~visibility(call)[0]].any()
    blocks = [kept[:, start : start + 64, start : start + 64] for start in range(0, 256, 64)]
    patterns = torch.cat(blocks).flatten(1).double()
    # Six standard deviations for 4,096 weights.
    assert (patterns.mean(dim=1) - 0.75).abs().max() <= 6 * (0.75 * 0.25) ** 0.5 / 64
    assert patterns.corrcoef().triu(1).abs().max() <= 6 / 64
