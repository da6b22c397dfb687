"""Seeded random combinations of all the features of either function."""

import random

import pytest
import torch

import bases
import tilewave
from checks import accuracy_checks, check_all
from inputs import ALL_DTYPES
from masks import KINDS, PATTERNS, laid_out, written_as
from random_cases import random_case, random_dense_case, random_packed_case


def random_dims(rng, dtype):
    largest = 128 if dtype == torch.float32 else 256

    def one():
        return rng.choice([64, 128, largest, rng.randrange(8, largest, 8), rng.randint(8, largest)])

    head_dim = one()
    return head_dim, one() if rng.random() < 0.25 else head_dim


def random_mask_for(rng, case, is_causal):
    pattern = rng.choice(list(PATTERNS))
    visible = PATTERNS[pattern](case.scores)
    visible = visible[(None,) * (4 - visible.dim())]
    for dim in range(3):
        if rng.random() < 0.25:
            visible = visible.narrow(dim, visible.size(dim) - 1, 1)
    # Rows of the lowest number up to the causal edge have a test of their own.
    kind = rng.choice([kind for kind in KINDS if not (is_causal and kind == "lowest")])
    mask = laid_out(
        written_as(kind, visible, case.dtype),
        order=rng.sample(range(4), 4) if rng.random() < 0.3 else None,
        margin=rng.choice([0, 0, 1]),
    )
    if rng.random() < 0.2:
        mask = mask.expand(case.scores)
    return f"{pattern} as {kind}", mask.requires_grad_(kind != "bool" and rng.random() < 0.4)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_random_combinations(attention, seed):
    rng = random.Random(f"{seed} {attention is tilewave.scaled_dot_product_attention}")
    with accuracy_checks(attention, copies=None) as check:
        for _ in range(25):
            dtype = rng.choice(ALL_DTYPES)
            head_dim, value_dim = random_dims(rng, dtype)
            q_len = rng.choice([rng.randint(2, 16), rng.randint(17, 200), rng.randint(200, 600)])
            kv_len = rng.choice([q_len + 16, rng.randint(16, 200), rng.randint(200, 900)])
            case = random_case(rng, q_len, kv_len, head_dim, dtype, value_dim)
            call = case.call()

            label, options = "", {"is_causal": q_len > 16 and rng.random() < 0.3}
            if rng.random() < 0.8:
                label, options["attn_mask"] = random_mask_for(rng, case, options["is_causal"])
            if rng.random() < 0.3:
                options["dropout_p"] = rng.choice([0.1, 0.5])
            if rng.random() < 0.3:
                options["scale"] = rng.uniform(-2, 2) * head_dim**-0.5
            check(call, label, deterministic=rng.random() < 0.25, **options)


@bases.every_kernel_and_cpu_dtype
@pytest.mark.parametrize("make", [random_dense_case, random_packed_case], ids=["dense", "packed"])
def test_random_options(base, make):
    rng = random.Random(repr(base))
    check_all([make(rng, base) for _ in range(40 if base.device == "cuda" else 5)])
