"""The shapes that are timed, and random inputs for them."""

import itertools
import json
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import torch

from tilewave.bench.masks import dense_mask

DIRECTIONS = ("forward", "backward")
_TYPICAL_FLOPS_PER_SECOND = 500e12
_OFFSET_IN_KEYS = 4  # Large keys would amplify the rounding of dS in dq, for every contender.
_MEAN_SINK = 4  # It matters beside a hundred keys, so that a call without it fails the check.


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One attention call.

    With `packed_qkv`, q, k and v are slices of one projection's output. `mask` is "bias",
    "learned_bias" or a name from masks.py, and `dtype` the name of a torch dtype that replaces the
    run's. `lengths` are those of sequences packed into a batch of one. A `window` counts the
    query's own key. `value_dim` is `head_dim` unless given. Every scaled score lies near
    `logit_offset`.
    """

    name: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: bool
    packed_qkv: bool = False
    mask: str | None = None
    dropout: float = 0.0
    dtype: str | None = None
    forward_only: bool = False
    lengths: tuple[int, ...] | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    value_dim: int | None = None
    logit_offset: float = 0.0

    def flops(self, direction: str) -> float:
        """The customary count: a causal square is half the square, and backward is 2.5 forwards."""
        scores = float(self.q_len * self.kv_len)
        if self.causal:  # Aligned top-left: a triangle, and below it any rows that see every key.
            side = min(self.q_len, self.kv_len)
            scores = side * side / 2 + (self.q_len - side) * self.kv_len
        of_keys, of_values = (1, 1) if direction == "forward" else (3, 2)
        columns = of_keys * self.head_dim + of_values * (self.value_dim or self.head_dim)
        return 2 * self.batch * self.heads * scores * columns

    def rough_seconds(self) -> float:
        """A guess at forward plus backward on Hopper, to plan with. Short sequences take longer."""
        return sum(map(self.flops, DIRECTIONS)) / _TYPICAL_FLOPS_PER_SECOND


def standard_workloads() -> dict[str, Workload]:
    """The plain workloads, by name."""
    return _read("attention")


def feature_workloads() -> dict[str, Workload]:
    """The workloads with masks, dropout, float32 and decoding, by name."""
    return _read("attention_features")


def unusual_workloads() -> dict[str, Workload]:
    """The workloads with unusual head dims, biases, large logits and left padding, by name."""
    return _read("attention_unusual")


def read_section(section: str) -> list[dict[str, Any]]:
    """The rows of one section of workloads.json."""
    text = resources.files("tilewave.bench").joinpath("workloads.json").read_text(encoding="utf-8")
    return list(json.loads(text)[section])


def _read(section: str) -> dict[str, Workload]:
    return {row["name"]: Workload(**row) for row in read_section(section)}


class Options(NamedTuple):
    """What PyTorch's function has no argument for. `sinks` is a leaf of any graph."""

    starts: torch.Tensor | None = None
    longest: int = 0
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None


class Inputs(NamedTuple):
    """Tensors of shape (batch, heads, length, head_dim). q, k and v are leaves of any graph."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor
    causal: bool
    mask: torch.Tensor | None
    dropout: float
    options: Options = Options()

    @property
    def leaves(self) -> list[torch.Tensor]:
        """What has a gradient."""
        sinks = self.options.sinks
        bias = self.mask if self.mask is not None and self.mask.requires_grad else None
        return [self.q, self.k, self.v, *(each for each in (sinks, bias) if each is not None)]

    def gradients(self, out: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run backward from `out`, and keep the graph for another time."""
        return torch.autograd.grad(out, self.leaves, self.grad_out, retain_graph=True)


def make_inputs(workload: Workload, dtype: torch.dtype, device: torch.device) -> Inputs:
    """Seeded normal inputs, stored tokens-first as models make them."""
    generator = torch.Generator(device).manual_seed(0)
    if workload.dtype:
        dtype = getattr(torch, workload.dtype)

    value_dim = workload.value_dim or workload.head_dim

    def normal(length: int, heads: int, dim: int = workload.head_dim) -> torch.Tensor:
        shape = (workload.batch, length, heads, dim)
        return torch.randn(shape, generator=generator, dtype=dtype, device=device).transpose(1, 2)

    heads = [workload.heads, workload.kv_heads, workload.kv_heads]
    if workload.packed_qkv:
        parts = list(torch.split(normal(workload.q_len, sum(heads)), heads, dim=1))
    else:
        lengths = workload.q_len, workload.kv_len, workload.kv_len
        parts = list(map(normal, lengths, heads, (workload.head_dim, workload.head_dim, value_dim)))
    if workload.logit_offset:
        parts[0][..., 0] = workload.logit_offset * workload.head_dim**0.5 / _OFFSET_IN_KEYS
        parts[1][..., 0] = _OFFSET_IN_KEYS
    # Each slice is a leaf of its own, or backward would also time joining their gradients.
    q, k, v = (part.detach().requires_grad_(not workload.forward_only) for part in parts)
    grad_out = normal(workload.q_len, workload.heads, value_dim)
    mask = None
    if workload.mask in ("bias", "learned_bias"):
        shape = (1, workload.heads, workload.q_len, workload.kv_len)
        mask = torch.randn(shape, generator=generator, dtype=dtype, device=device)
        mask.requires_grad_(workload.mask == "learned_bias")
    elif workload.mask:
        mask = dense_mask(workload.mask, workload.batch, workload.kv_len, dtype, device)
    options = Options(window=workload.window, softcap=workload.softcap)
    if workload.lengths:
        starts = list(itertools.accumulate(workload.lengths, initial=0))
        options = options._replace(
            starts=torch.tensor(starts, dtype=torch.int32, device=device),
            longest=max(workload.lengths),
        )
    if workload.sinks:
        sinks = torch.randn(workload.heads, generator=generator, dtype=dtype, device=device)
        options = options._replace(sinks=(sinks + _MEAN_SINK).requires_grad_())
    return Inputs(q, k, v, grad_out, workload.causal, mask, workload.dropout, options)
