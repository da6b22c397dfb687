"""Calls with more tiles than the GPU has SMs, so that each block goes from one to another.

Only there does the forward pass trim a tile, and the backward pass walk some tiles the other way.
"""

import pytest
import torch

import tilewave
from checks import accuracy_checks
from inputs import DTYPES, Case
from option_cases import OptionCase
from option_checks import check_all

pytestmark = pytest.mark.gpu

every_half_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# On either side of a warpgroup's last query, and of the middle of a tile of keys.
EDGES = {
    64: [(129, 64), (192, 65), (513, 513), (512 + 64, 192), (1025 + 64, 193)],
    128: [(64, 64), (65, 65), (129, 129), (192, 192), (193, 193), (300, 1), (40, 300)],
    256: [(64, 48), (65, 49), (129, 128), (192, 129), (193, 209), (257, 257)],
}


@every_half_dtype
@pytest.mark.parametrize("head_dim", EDGES)
def test_trimmed_tiles(dtype, head_dim):
    with accuracy_checks() as check:
        for q_len, kv_len in EDGES[head_dim]:
            case = Case(35, 4, 2, q_len, kv_len, head_dim, dtype=dtype, gaps=True)
            for is_causal in (False, True):
                check(case, *case.tensors(), is_causal=is_causal)


@pytest.mark.parametrize("head_dim", EDGES)
@pytest.mark.parametrize("scale", [None, -0.3, 40.0])
@pytest.mark.parametrize("is_causal", [False, True])
def test_trimming_changes_no_bit(head_dim, scale, is_causal):
    """A block's first tile is never trimmed, and all copies of a head must agree."""
    q, k, v, _ = Case(1, 1, 1, 513, 530, head_dim).tensors()
    copies = (t.expand(300, -1, -1, -1) for t in (q, k, v))
    out = tilewave.scaled_dot_product_attention(*copies, is_causal=is_causal, scale=scale)
    assert torch.equal(out, out[:1].expand_as(out))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"head_dim": 64, "kv_len": 4700, "dtype": torch.float16},
        {"head_dim": 80, "kv_len": 3900},
        {"q_len": 2200, "kv_heads": 8, "group": 2, "softcap": 2.0, "sinks": torch.float32},
        {"q_len": 1400, "kv_heads": 2, "group": 9, "batch": 3},
        {"q_len": 2200, "head_dim": 256, "kv_heads": 3, "group": 4},
    ],
    ids=str,
)
def test_long_causal_calls(changes):
    case = OptionCase(batch=1, kv_heads=5, group=1, q_len=4200, head_dim=128, causal=True)
    check_all(case, [case.but(**changes)])
