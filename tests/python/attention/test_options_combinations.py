"""Seeded random combinations of every option, dense and packed, against float64."""

import random

import pytest

from option_cases import every_kernel_and_cpu_dtype, random_dense_case, random_packed_case
from option_checks import check_all


@every_kernel_and_cpu_dtype
@pytest.mark.parametrize("make", [random_dense_case, random_packed_case], ids=["dense", "packed"])
def test_random_options(base, make):
    rng = random.Random(repr(base))
    check_all(base, [make(rng, base) for _ in range(40 if base.device == "cuda" else 5)])
