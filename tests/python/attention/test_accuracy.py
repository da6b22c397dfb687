"""Lengths, windows and diagonals at the edges of tiles, against float64."""

import itertools
import random

import pytest

import bases
from cases import ALIGNMENTS, EDGES, Case, thinned
from checks import check_all
from inputs import DTYPES, HEAD_DIMS
from random_cases import random_case

# Every tile size is a multiple of 16, so this has the edges of tiles of 64, 80, 128 and 192 too.
SIDES = (*range(16, 401, 16), 480, 512, 576, 640)
LENGTHS = (*range(1, 10), *(edge + step for edge in SIDES for step in (-1, 0, 1)))

every_16_bit_kernel = pytest.mark.parametrize(
    ("dtype", "head_dim", "is_causal"),
    list(itertools.product(DTYPES, HEAD_DIMS, (False, True))),
    ids=str,
)


@pytest.mark.gpu
@every_16_bit_kernel
def test_lengths_around_every_tile_edge(dtype, head_dim, is_causal):
    rng = random.Random(f"edges {dtype} {head_dim} {is_causal}")
    # Each length is a q_len once and a kv_len once, and for a third of them both at once.
    square = set(rng.sample(LENGTHS, len(LENGTHS) // 3))
    others = [length for length in LENGTHS if length not in square]
    pairs = [(length, length) for length in sorted(square)]
    pairs += zip(others, rng.sample(others, len(others)), strict=True)
    check_all([random_case(rng, *pair, head_dim, dtype) for pair in pairs], is_causal=is_causal)


@pytest.mark.gpu
@every_16_bit_kernel
def test_random_long_shapes(dtype, head_dim, is_causal):
    rng = random.Random(f"long {dtype} {head_dim} {is_causal}")
    pairs = [(rng.randint(1, 2200), rng.randint(1, 2200)) for _ in range(4)]
    pairs += [(1, 1), (30, 300), (300, 30)]
    check_all([random_case(rng, *pair, head_dim, dtype) for pair in pairs], is_causal=is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_many_more_tiles_than_multiprocessors(head_dim, is_causal):
    case = Case(batch=4, kv_heads=12, group=2, q_len=900, kv_len=900, head_dim=head_dim)
    check_all([case], is_causal=is_causal)


@bases.every_kernel
@pytest.mark.parametrize("align", ALIGNMENTS)
def test_diagonals_and_windows_around_tile_edges(base, align):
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
    check_all(thinned(base, cases))


@bases.every_kernel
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
    check_all(thinned(base, cases, 2))


@bases.every_family
def test_long_sequence_with_a_narrow_window(base):
    base = base.but(batch=1, q_len=3000 if base.device == "cuda" else 500, causal=True)
    cases = [base.but(window=(127, 0)), base.but(window=(300, 0), deterministic=True)]
    check_all(cases)
