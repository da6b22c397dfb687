"""Descriptions of calls of `tilewave.attention`, and the tensors that they stand for."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

import pytest
import torch

from inputs import ALL_DTYPES, KERNELS, ORDERS, TOKENS_FIRST, random_view
from masks import written_as
from option_reference import Call, band

ALIGNMENTS = ("top_left", "bottom_right")
# Around the sides of every kernel's tiles.
EDGES = (1, 2, 15, 16, 17, 63, 64, 65, 79, 80, 81, 127, 128, 129, 191, 192, 193, 256, 257)
MIXED = (70, 1, 129, 0, 33, 200, 64)

_OPTIONS = ("causal", "window", "align", "scale", "softcap", "dropout_p", "deterministic")


@dataclass(frozen=True, repr=False)
class OptionCase:
    """A tuple of lengths makes a call packed. A `kv_len` of None is `q_len`."""

    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    head_dim: int = 64
    value_dim: int | None = None
    batch: int = 2
    kv_heads: int = 2
    group: int = 2
    q_len: int | tuple = 200
    kv_len: int | tuple | None = None
    outside: tuple = (0, 0)  # Tokens of NaN before the first sequence and after the last.
    index_dtype: torch.dtype = torch.int32
    lengths_on_cpu: bool = False
    orders: tuple = (TOKENS_FIRST,) * 4
    gaps: bool = True
    magnitude: float = 1.0  # Of q.
    causal: bool = False
    window: tuple | None = None
    align: str = "top_left"
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    sinks: torch.dtype | None = None
    learns_sinks: bool = True
    mask: str | None = None  # A kind of masks.py, or "learned".
    mask_dims: str = "bhqk"  # Those of batch, heads, queries and keys that it does not broadcast.
    lse: str | None = "returned"  # Or "used", which gives it a gradient.
    seed: int = 0

    def __repr__(self):
        shown = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return f"OptionCase({', '.join(f'{n}={getattr(self, n)!r:.200}' for n in shown)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def is_packed(self):
        return isinstance(self.q_len, tuple)

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def sequences(self):
        """The numbers of queries and keys of each."""
        kv_len = self.q_len if self.kv_len is None else self.kv_len
        if self.is_packed:
            return list(zip(self.q_len, kv_len, strict=True))
        return [(self.q_len, kv_len)] * self.batch

    def bands(self):
        return [band(*lengths, self.causal, self.window, self.align) for lengths in self.sequences]

    def with_enough_rows(self):
        """The ratio of two maxima is noise over few rows, so few rows get a larger batch."""
        rows = sum(int(visible.any(dim=1).sum()) for visible in self.bands()) * self.heads
        keys = sum(int(visible.any(dim=0).sum()) for visible in self.bands()) * self.kv_heads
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

    def _mask(self):
        sizes = zip("bhqk", (self.batch, self.heads, *self.sequences[0]), strict=True)
        shape = [size if letter in self.mask_dims else 1 for letter, size in sizes]
        visible = torch.rand(shape, device=self.device) < 0.8
        if self.mask == "learned":
            return written_as("bias", visible, self.dtype).requires_grad_()
        return written_as(self.mask, visible, self.dtype)

    def _options(self):
        defaults = OptionCase()
        options = {n: x for n in _OPTIONS if (x := getattr(self, n)) != getattr(defaults, n)}
        if self.lse:
            options["return_lse"] = True
        if self.is_packed:
            options["cu_seqlens_q"] = self.starts(self.q_len)
            if self.kv_len is not None:
                options["cu_seqlens_k"] = self.starts(self.kv_len)
        if self.mask:
            options["mask"] = self._mask()
        if self.sinks:
            # Large enough to matter among hundreds of keys, and the same in every dtype.
            sinks = (torch.rand(self.heads, device=self.device) * 96).round() / 16 - 1
            options["sinks"] = sinks.to(self.sinks).requires_grad_(self.learns_sinks)
        return options

    def call(self):
        torch.manual_seed(self.seed)
        kv_len = self.q_len if self.kv_len is None else self.kv_len
        queries, keys = (self.heads, self.q_len), (self.kv_heads, kv_len)
        dim, value_dim = self.head_dim, self.value_dim or self.head_dim
        sizes = ((*queries, dim), (*keys, dim), (*keys, value_dim), (*queries, value_dim))
        q, k, v, grad_out = (
            self._tensor(*size, order) for size, order in zip(sizes, self.orders, strict=True)
        )
        grad_lse = None
        if self.lse == "used":
            # As large as the gradient that reaches the logits through the values.
            grad_lse = 4 * torch.randn_like(q[..., 0]).float()
            grad_lse.masked_fill_(q[..., 0].isnan(), math.nan)
            grad_lse = grad_lse.mT if self.is_packed else grad_lse
        return Call(q.mul_(self.magnitude), k, v, grad_out, grad_lse, self._options())


def _bases(cpu, cuda):
    bases = [OptionCase("cpu", *kernel) for kernel in cpu]
    bases += [OptionCase("cuda", *kernel) for kernel in cuda]
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    params = [
        pytest.param(
            base,
            id=f"{base.device}-{str(base.dtype).removeprefix('torch.')}-d{base.head_dim}",
            marks=marks[base.device],
        )
        for base in bases
    ]
    return pytest.mark.parametrize("base", params)


# Each gives a test its `base`: the case that it varies.
_CPU, _DTYPES = [(torch.bfloat16, 16)], [(dtype, 64) for dtype in ALL_DTYPES]
_FAMILIES = [(torch.bfloat16, 128), (torch.float16, 64), (torch.bfloat16, 256), (torch.float32, 64)]
every_kernel = _bases(_CPU, KERNELS)
every_kernel_on_gpu = _bases([], KERNELS)
every_kernel_and_cpu_dtype = _bases([(dtype, 16) for dtype in ALL_DTYPES], KERNELS)
every_family = _bases(_CPU, _FAMILIES)
every_family_on_gpu = _bases([], _FAMILIES)
every_dtype = _bases(_CPU, _DTYPES)
either_device = _bases(_CPU, _DTYPES[:1])
on_gpu = _bases([], _DTYPES[:1])


def thinned(base, items, count=3):
    """All of them for a kernel, and about `count` for the CPU, where a check is slow."""
    items = list(items)
    return items if base.device == "cuda" else items[:: max(1, len(items) // count)]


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
    if max(int(visible.sum(dim=1).max()) if visible.numel() else 0 for visible in case.bands()) > 8:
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
