"""The output and all three gradients against float64, on the GPU."""

import itertools
import random

import pytest

from checks import accuracy_checks
from inputs import DTYPES, HEAD_DIMS, Case, random_case

pytestmark = pytest.mark.gpu

# Every tile size is a multiple of 16, so this has the edges of tiles of 64, 80, 128 and 192 too.
EDGES = (*range(16, 401, 16), 480, 512, 576, 640)
LENGTHS = (*range(1, 10), *(edge + step for edge in EDGES for step in (-1, 0, 1)))

every_16_bit_kernel = pytest.mark.parametrize(
    ("dtype", "head_dim", "is_causal"),
    list(itertools.product(DTYPES, HEAD_DIMS, (False, True))),
    ids=str,
)


def check_all(cases, **options):
    __tracebackhide__ = True
    with accuracy_checks() as check:
        for case in cases:
            check(case, *case.tensors(), **options)


@every_16_bit_kernel
def test_lengths_around_every_tile_edge(dtype, head_dim, is_causal):
    rng = random.Random(f"edges {dtype} {head_dim} {is_causal}")
    # Each length is a q_len once and a kv_len once, and for a third of them both at once.
    square = set(rng.sample(LENGTHS, len(LENGTHS) // 3))
    others = [length for length in LENGTHS if length not in square]
    pairs = [(length, length) for length in sorted(square)]
    pairs += zip(others, rng.sample(others, len(others)), strict=True)
    check_all([random_case(rng, *pair, head_dim, dtype) for pair in pairs], is_causal=is_causal)


@every_16_bit_kernel
def test_random_long_shapes(dtype, head_dim, is_causal):
    rng = random.Random(f"long {dtype} {head_dim} {is_causal}")
    pairs = [(rng.randint(1, 2200), rng.randint(1, 2200)) for _ in range(4)]
    pairs += [(1, 1), (30, 300), (300, 30)]
    check_all([random_case(rng, *pair, head_dim, dtype) for pair in pairs], is_causal=is_causal)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_many_more_tiles_than_multiprocessors(head_dim, is_causal):
    case = Case(batch=4, kv_heads=12, group=2, q_len=900, kv_len=900, head_dim=head_dim)
    check_all([case], is_causal=is_causal)
