"""Seeded random cases."""

import math

import torch

from cases import ALIGNMENTS, EDGES, Case
from inputs import ORDERS


def random_case(rng, q_len, kv_len, head_dim, dtype, value_dim=None):
    # The ratio of two maxima is noise over few rows, so short inputs get a larger batch.
    kv_heads, group = rng.randint(1, 3), rng.choice((1, 2, 3, 4, 8))
    enough_queries = math.ceil(128 / (kv_heads * group * q_len))
    enough_keys = math.ceil(16 / (kv_heads * kv_len))
    return Case(
        batch=max(rng.randint(1, 3), enough_queries, enough_keys),
        kv_heads=kv_heads,
        group=group,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
        value_dim=value_dim,
        dtype=dtype,
        orders=tuple(rng.choices(ORDERS, k=4)),
        gaps=rng.random() < 0.75,
        seed=rng.randrange(2**31),
    )


def random_length(rng, longest=330):
    return rng.choice(EDGES) if rng.random() < 0.6 else rng.randint(1, longest)


def with_random_options(rng, case):
    """Each option is on in about a third of the cases."""

    def sometimes(*values, otherwise=None):
        return rng.choice(values) if rng.random() < 0.35 else otherwise

    sides = (None, 0, 1, 7, 16, 63, 64, 100, 128, 200)
    window = (rng.choice(sides), rng.choice(sides))
    softcap = sometimes(2.0, 10.0, 50.0)
    case = case.but(
        causal=rng.random() < 0.5,
        window=window if rng.random() < 0.6 else None,
        align=rng.choice(ALIGNMENTS),
        scale=sometimes(0.05, 0.1, -0.08),
        softcap=softcap,
        magnitude=rng.choice((1.0, 3.0)) if softcap else 1.0,
        sinks=sometimes(torch.float32, case.dtype),
        lse=rng.choice((None, "returned", "used")),
        deterministic=rng.random() < 0.3,
        orders=tuple(rng.choices(ORDERS, k=4)),
        gaps=rng.random() < 0.75,
        seed=rng.randrange(2**31),
    )
    # Where a row has one key, PyTorch's error is 0 in ways that no fused kernel can match.
    if (
        max(
            int(visible.sum(dim=1).max()) if visible.numel() else 0
            for visible in case.window_masks()
        )
        > 8
    ):
        kinds = ("bool", "-inf", "bias", "float32 bias", *(() if softcap else ("learned",) * 2))
        case = case.but(
            dropout_p=rng.choice((0, 0, 0, 0, 0.1, 0.5)),
            mask=None if case.is_packed else sometimes(*kinds),
            mask_dims=rng.choice(("bhqk", "bqk", "hqk", "qk", "bk")),
        )
    return case.with_enough_rows()


def with_random_heads(rng, base):
    """Head dims that the kernel of `base` takes, whole or padded."""
    dim = base.head_dim
    dims = [(dim, None)] * 5 + [(dim, dim // 2), (dim - 8, dim), (dim - 3, None), (dim * 3 // 4, 9)]
    head_dim, value_dim = rng.choice(dims)
    kv_heads, group = rng.choice(((1, 4), (2, 1), (2, 2), (3, 1), (2, 3), (1, 8), (4, 1)))
    return base.but(head_dim=head_dim, value_dim=value_dim, kv_heads=kv_heads, group=group)


def random_dense_case(rng, base):
    q_len = random_length(rng)
    kv_len = q_len if rng.random() < 0.3 else random_length(rng, 600)
    return with_random_options(rng, with_random_heads(rng, base).but(q_len=q_len, kv_len=kv_len))


def random_packed_case(rng, base):
    count = rng.randint(0, 5)

    def lengths():
        some = [0 if rng.random() < 0.15 else random_length(rng) for _ in range(count)]
        return (*some[: count // 2], rng.randint(20, 200), *some[count // 2 :])

    case = with_random_heads(rng, base).but(
        q_len=lengths(),
        kv_len=lengths() if rng.random() < 0.5 else None,
        outside=rng.choice(((0, 0), (0, 0), (0, 37), (5, 0), (130, 200))),
        index_dtype=rng.choice((torch.int32, torch.int64)),
        lengths_on_cpu=rng.random() < 0.2,
    )
    return with_random_options(rng, case)
