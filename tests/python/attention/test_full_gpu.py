"""Calls with more tiles than the GPU has SMs, so that each block goes from one to another.

Only there does the forward pass score half a tile, or the backward pass walk a second wave.
"""

import pytest
import torch

import tilewave
from cases import Case, OptionCase
from checks import check_all, every_half_dtype

pytestmark = pytest.mark.gpu


# On either side of a warpgroup's last query, and of the middle of a tile of keys.
EDGES = {
    64: [(129, 64), (192, 65), (257, 257), (513, 513), (641, 641), (1153, 193)],
    128: [(64, 64), (65, 65), (129, 129), (192, 192), (193, 193), (300, 1), (40, 300)],
    160: [(64, 95), (65, 97), (193, 289)],
    512: [(64, 63), (129, 129), (257, 300)],
    256: [(64, 48), (65, 49), (129, 128), (192, 129), (193, 209), (257, 257)],
}


@every_half_dtype
@pytest.mark.parametrize("head_dim", EDGES)
def test_trimmed_tiles(dtype, head_dim):
    cases = [Case(35, 4, 2, *pair, head_dim, dtype=dtype, gaps=True) for pair in EDGES[head_dim]]
    check_all(case.but(causal=causal) for case in cases for causal in (False, True))


@pytest.mark.parametrize("head_dim", EDGES)
@pytest.mark.parametrize("scale", [None, -0.3, 40.0])
@pytest.mark.parametrize("is_causal", [False, True])
def test_trimming_changes_no_bit(head_dim, scale, is_causal):
    """A block scores its first tile whole, and all copies of a head must agree."""
    q, k, v, _ = Case(1, 1, 1, 513, 528, head_dim).tensors()
    copies = (t.expand(300, -1, -1, -1) for t in (q, k, v))
    out = tilewave.scaled_dot_product_attention(*copies, is_causal=is_causal, scale=scale)
    assert torch.equal(out, out[:1].expand_as(out))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"head_dim": 64, "dtype": torch.float16},
        {"head_dim": 80},
        {"q_len": 2200, "kv_heads": 8, "group": 2, "softcap": 2.0, "sinks": torch.float32},
        {"q_len": 1100, "kv_heads": 8, "group": 8, "batch": 2, "softcap": 2.0},
        {"q_len": 4100, "kv_heads": 2, "group": 4, "deterministic": True},
        {"q_len": 2200, "head_dim": 256, "kv_heads": 3, "group": 4},
        {"q_len": 2200, "head_dim": 192, "value_dim": 128},
        {"q_len": 2200, "head_dim": 512, "kv_heads": 1, "group": 4},
        {"q_len": 2200, "head_dim": 512, "kv_heads": 2, "deterministic": True},
    ],
    ids=str,
)
def test_long_causal_calls(changes):
    case = OptionCase(batch=1, kv_heads=5, group=1, q_len=4200, head_dim=128, causal=True)
    check_all([case.but(**changes)])
