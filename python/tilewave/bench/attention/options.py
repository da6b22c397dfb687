"""`--options`: packed sequences beside the peers', and what a window, a cap and sinks cost."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewave.bench.contenders import TILEWAVE_OPTIONS, TILEWAVE_VARLEN, Contender
from tilewave.bench.masks import row_lengths
from tilewave.bench.workloads import Workload, feature_workloads

# One workload, or a baseline and the same call with one more option.
Comparison = tuple[Workload, ...]

# The time does not depend on it. With a cap of 50, a call that ignored it would pass the check.
_SOFTCAP = 2.0


def mixed_lengths(total: int, shortest: int, longest: int) -> tuple[int, ...]:
    """Seeded lengths that sum to `total`. Each doubling of the length is as likely as another."""
    rng, lengths = random.Random(0), [shortest, longest]
    while (left := total - sum(lengths)) > longest:
        length = round(shortest * (longest / shortest) ** rng.random())
        lengths.append(min(length, left - shortest))
    lengths.append(left)
    rng.shuffle(lengths)
    return tuple(lengths)


def _causal(name: str, tokens: int, **changes: Any) -> Workload:
    shape: dict[str, Any] = {"heads": 32, "kv_heads": 8, "head_dim": 128} | changes
    return Workload(name=name, batch=1, q_len=tokens, kv_len=tokens, causal=True, **shape)


def _packed(name: str, lengths: tuple[int, ...], **changes: Any) -> Comparison:
    return (_causal(name, sum(lengths), lengths=lengths, **changes),)


def _padding_free(padded: Workload) -> Comparison:
    lengths = tuple(row_lengths(padded.batch, padded.q_len).tolist())
    return _packed("padding-free", lengths, heads=padded.heads, kv_heads=padded.kv_heads)


def _adding(baseline: Workload, name: str, **option: Any) -> Comparison:
    return baseline, replace(baseline, name=name, **option)


def comparisons() -> list[Comparison]:
    """What `--options` times."""
    gemma_2 = _causal("causal-8k-d256", 8192, heads=16, head_dim=256)
    gpt_oss = _causal("gpt-oss-window", 8192, heads=64, head_dim=64, window=128)
    return [
        _packed("packed-mixed", mixed_lengths(16384, 64, 4096)),
        _packed("packed-skewed", (4096, *[64] * 192)),
        _padding_free(feature_workloads()["padded-mask"]),
        _adding(_causal("causal-16k", 16384), "window-1024", window=1024),
        _adding(_causal("causal-8k-d128", 8192), "softcap-d128", softcap=_SOFTCAP),
        _adding(gemma_2, "softcap-d256", softcap=_SOFTCAP),
        _adding(_causal("causal-8k-d64", 8192, head_dim=64), "softcap-d64", softcap=_SOFTCAP),
        _adding(gpt_oss, "gpt-oss-sinks", sinks=True),
    ]


def contenders_in(comparison: Comparison, packed_peers: Sequence[Contender]) -> list[Contender]:
    """Only packed sequences have peers."""
    if comparison[0].lengths is None:
        return [TILEWAVE_OPTIONS]
    return [TILEWAVE_OPTIONS, TILEWAVE_VARLEN, *packed_peers]
