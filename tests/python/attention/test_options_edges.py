"""Windows and diagonals at the edges of tiles, and few queries against many keys."""

import random

import pytest
import torch

from option_cases import ALIGNMENTS, EDGES, every_family, every_kernel, thinned
from option_checks import check_all


@every_kernel
@pytest.mark.parametrize("align", ALIGNMENTS)
def test_lengths(base, align):
    rng = random.Random(f"{base} {align}")
    cases = [
        base.but(
            q_len=q_len,
            kv_len=kv_len,
            align=align,
            causal=rng.random() < 0.6,
            window=rng.choice((None, (16, 16), (63, 1), (128, 64))),
        ).with_enough_rows()
        for q_len, kv_len in zip(EDGES, rng.sample(EDGES, len(EDGES)), strict=True)
    ]
    check_all(base, thinned(base, cases))


@every_kernel
def test_sides_of_a_window(base):
    rng = random.Random(repr(base))
    cases = [
        base.but(
            batch=1,
            q_len=600,
            kv_len=rng.choice((520, 600, 641)),
            window=window,
            align=rng.choice(ALIGNMENTS),
        )
        for window in zip(EDGES, rng.sample((0, *EDGES), len(EDGES)), strict=True)
    ]
    check_all(base, thinned(base, cases, 2))


@every_family
def test_long_sequence_with_a_narrow_window(base):
    base = base.but(batch=1, q_len=3000 if base.device == "cuda" else 500, causal=True)
    cases = [base.but(window=(127, 0)), base.but(window=(300, 0), deterministic=True)]
    check_all(base, cases)


DECODING = {
    "causal": {"causal": True},
    "window": {"causal": True, "window": (1023, 0)},
    "narrow window": {"window": (100, 5), "sinks": torch.float32},
    "softcap": {"softcap": 3.0, "lse": "used"},
    "sinks": {"causal": True, "sinks": torch.float32},
    "top left": {"window": (2, 700), "align": "top_left"},
    "masked": {"window": (2000, 0), "mask": "bool", "mask_dims": "bk", "softcap": 3.0},
}


@every_kernel
@pytest.mark.parametrize("name", DECODING)
def test_decoding(base, name):
    rng = random.Random(f"{base} {name}")
    cases = [
        base.but(
            q_len=q_len,
            kv_len=rng.choice((2049, 2560, 3003)) if base.device == "cuda" else 1100,
            kv_heads=1,
            group=group,
            **{"align": "bottom_right"} | DECODING[name],
        ).with_enough_rows()
        for q_len, group in ((rng.choice((16, 17)), 4), (1, 8), (rng.choice((2, 5)), 8), (64, 1))
    ]
    check_all(base, thinned(base, cases, 1))
