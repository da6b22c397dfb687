"""Descriptions of calls of attention, and the tensors that they stand for."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

import torch

from calls import Call
from inputs import TOKENS_FIRST, random_view
from masks import PATTERNS, written_as
from reference import window_mask

ALIGNMENTS = ("top_left", "bottom_right")
# Around the sides of every kernel's tiles.
EDGES = (1, 2, 15, 16, 17, 63, 64, 65, 79, 80, 81, 127, 128, 129, 191, 192, 193, 256, 257)
MIXED = (70, 1, 129, 0, 33, 200, 64)
MANY_OPTIONS = {"window": (90, 5), "softcap": 5.0, "sinks": torch.float32, "lse": "used"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is passed on under its own name, unless it has its default."""

    causal: bool = False
    window: tuple | None = None
    align: str = "top_left"
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    enable_gqa: bool = True  # Only `scaled_dot_product_attention` has it.


@dataclass(frozen=True, repr=False)
class Case(Options):
    """With these defaults, a call of `scaled_dot_product_attention`."""

    is_sdpa = True

    batch: int = 2
    kv_heads: int = 4
    group: int = 1
    q_len: int | tuple = 200  # A tuple of lengths makes a call packed.
    kv_len: int | tuple | None = 200  # None is `q_len`.
    head_dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    outside: tuple = (0, 0)  # Tokens of NaN before the first sequence and after the last.
    index_dtype: torch.dtype = torch.int32
    lengths_on_cpu: bool = False
    orders: tuple = (TOKENS_FIRST,) * 4
    gaps: bool = False
    magnitude: float = 1.0  # Of q.
    sinks: torch.dtype | None = None
    learns_sinks: bool = True
    alibi: str | None = None  # Slopes "by head", or "by sequence".
    mask: str | None = None  # A kind or a pattern of masks.py, or "learned".
    mask_dims: str = "bhqk"  # Those of batch, heads, queries and keys that it does not broadcast.
    lse: str | None = None  # Or "returned", or "used", which gives it a gradient.
    seed: int = 0

    def __repr__(self):
        """Tests seed their random choices with this."""
        shown = sorted(self._changed(type(self)).items())
        return f"{type(self).__name__}({', '.join(f'{n}={x!r:.200}' for n, x in shown)})"

    def _changed(self, kind):
        fields = dataclasses.fields(kind)
        return {f.name: x for f in fields if (x := getattr(self, f.name)) != f.default}

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def is_packed(self):
        return isinstance(self.q_len, tuple)

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def lengths(self):
        return self.q_len, self.q_len if self.kv_len is None else self.kv_len

    @property
    def scores(self):
        """The shape of the scores, and so of a mask that is not broadcast."""
        return (self.batch, self.heads, *self.lengths)

    def window_masks(self):
        """Which keys each query sees, for each sequence."""
        pairs = zip(*self.lengths, strict=True) if self.is_packed else [self.lengths] * self.batch
        return [window_mask(*lengths, self.causal, self.window, self.align) for lengths in pairs]

    def with_enough_rows(self):
        """The ratio of two maxima is noise over few rows, so few rows get a larger batch."""
        rows = sum(int(visible.any(dim=1).sum()) for visible in self.window_masks()) * self.heads
        keys = sum(int(visible.any(dim=0).sum()) for visible in self.window_masks()) * self.kv_heads
        times = math.ceil(max(256 / rows, 32 / keys)) if rows else 1
        if self.is_packed:
            return self.but(q_len=self.q_len * times, kv_len=self.kv_len and self.kv_len * times)
        return self.but(batch=self.batch * times)

    def starts(self, lengths):
        starts = list(itertools.accumulate(lengths, initial=self.outside[0]))
        device = "cpu" if self.lengths_on_cpu else self.device
        return torch.tensor(starts, dtype=self.index_dtype, device=device)

    def _tensor(self, heads, length, dim, order):
        if not self.is_packed:
            shape = (self.batch, heads, length, dim)
            return random_view(shape, order, self.dtype, self.gaps, self.device)
        before, end = self.outside[0], self.outside[0] + sum(length)
        shape = (1, heads, end + self.outside[1], dim)
        order = (0, *(dim for dim in order if dim))
        tensor = random_view(shape, order, self.dtype, self.gaps, self.device)[0].transpose(0, 1)
        tensor[:before] = tensor[end:] = math.nan
        return tensor

    def tensors(self):
        """q, k, v and the gradient of the output."""
        torch.manual_seed(self.seed)
        queries, keys = zip((self.heads, self.kv_heads), self.lengths, strict=True)
        dim, value_dim = self.head_dim, self.value_dim or self.head_dim
        sizes = ((*queries, dim), (*keys, dim), (*keys, value_dim), (*queries, value_dim))
        q, *others = (self._tensor(*s, order) for s, order in zip(sizes, self.orders, strict=True))
        return [q.mul_(self.magnitude), *others]

    def _mask(self):
        if self.mask in PATTERNS:
            return PATTERNS[self.mask](self.scores)
        sizes = zip("bhqk", self.scores, strict=True)
        shape = [size if letter in self.mask_dims else 1 for letter, size in sizes]
        visible = torch.rand(shape, device=self.device) < 0.8
        if self.mask == "learned":
            return written_as("bias", visible, self.dtype).requires_grad_()
        return written_as(self.mask, visible, self.dtype)

    def _options(self):
        options = self._changed(Options)
        if self.lse:
            options["return_lse"] = True
        if self.is_packed:
            options["cu_seqlens_q"] = self.starts(self.q_len)
            if self.kv_len is not None:
                options["cu_seqlens_k"] = self.starts(self.kv_len)
        if self.mask:
            options["mask"] = self._mask()
        if self.alibi:
            sequences = len(self.q_len) if self.is_packed else self.batch
            shape = (self.heads,) if self.alibi == "by head" else (sequences, self.heads)
            options["alibi_slopes"] = torch.rand(shape, device=self.device) / 16
        if self.sinks:
            # Large enough to matter among hundreds of keys, and the same in every dtype.
            sinks = (torch.rand(self.heads, device=self.device) * 96).round() / 16 - 1
            options["sinks"] = sinks.to(self.sinks).requires_grad_(self.learns_sinks)
        names = {"causal": "is_causal", "mask": "attn_mask"} if self.is_sdpa else {}
        return {names.get(name, name): value for name, value in options.items()}

    def call(self):
        q, k, v, grad_out = self.tensors()
        grad_lse = None
        if self.lse == "used":
            # As large as the gradient that reaches the logits through the values.
            grad_lse = 4 * torch.randn_like(q[..., 0]).float()
            grad_lse.masked_fill_(q[..., 0].isnan(), math.nan)
            grad_lse = grad_lse.mT if self.is_packed else grad_lse
        return Call(q, k, v, grad_out, grad_lse, self._options(), self.is_sdpa, label=repr(self))


@dataclass(frozen=True, repr=False)
class OptionCase(Case):
    """With these, a call of `tilewave.attention`."""

    is_sdpa = False

    kv_heads: int = 2
    group: int = 2
    kv_len: int | tuple | None = None
    gaps: bool = True
    lse: str | None = "returned"


def thinned(base, items, count=3):
    """All of them for a kernel, and about `count` for the CPU, where a check is slow."""
    items = list(items)
    return items if base.device == "cuda" else items[:: max(1, len(items) // count)]
