"""Inputs in every layout, with NaN in all the memory around them."""

import itertools
import math
from dataclasses import dataclass

import torch

DTYPES = (torch.bfloat16, torch.float16)
HEAD_DIMS = (64, 128, 256)
ALL_DTYPES = (*DTYPES, torch.float32)
# A dtype and a head dim for each family of kernels.
KERNELS = (*itertools.product(DTYPES, HEAD_DIMS), (torch.float32, 64), (torch.float32, 128))

# Batch, heads and tokens, from the outermost in memory to the innermost.
ORDERS = tuple(itertools.permutations(range(3)))
HEADS_FIRST = (0, 1, 2)
TOKENS_FIRST = (0, 2, 1)


def random_view(shape, order, dtype, gaps=False, device="cuda"):
    """Normal values laid out in `order`. With `gaps`, NaN surrounds them along every dimension."""
    margins = (1, 1, 1, 8) if gaps else (0, 0, 0, 0)
    padded = [size + 2 * margin for size, margin in zip(shape, margins, strict=True)]
    view = torch.empty_permuted(padded, (*order, 3), dtype=dtype, device=device).fill_(math.nan)
    for dim, margin in enumerate(margins):
        view = view.narrow(dim, margin, shape[dim])
    return view.normal_()


@dataclass(frozen=True)
class Case:
    batch: int = 2
    kv_heads: int = 4
    group: int = 1
    q_len: int = 200
    kv_len: int = 200
    head_dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    orders: tuple = (TOKENS_FIRST,) * 4
    gaps: bool = False
    seed: int = 0

    @property
    def scores(self):
        """The shape of the scores, and so of a mask that is not broadcast."""
        return (self.batch, self.kv_heads * self.group, self.q_len, self.kv_len)

    def tensors(self):
        """q, k, v and the gradient of the output."""
        torch.manual_seed(self.seed)
        queries, keys = self.scores[:3], (self.batch, self.kv_heads, self.kv_len)
        dim, value_dim = self.head_dim, self.value_dim or self.head_dim
        shapes = ((*queries, dim), (*keys, dim), (*keys, value_dim), (*queries, value_dim))
        return [
            random_view(shape, order, self.dtype, self.gaps)
            for shape, order in zip(shapes, self.orders, strict=True)
        ]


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


def packed_qkv(batch, heads, length, head_dim, device="cuda", dtype=torch.bfloat16):
    """q, k and v as slices of one projection, as GPT-2 makes them."""
    packed = torch.randn(batch, length, 3, heads, head_dim, dtype=dtype, device=device)
    return [part.transpose(1, 2) for part in packed.unbind(2)]


def poison_free_memory():
    """Fill the allocator's free blocks with NaN, since results and workspace come from them."""

    def allocate(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    # Blocks of up to 1 MB have a pool of their own. Leave enough free in both.
    spare = [allocate(size) for size in (2**27, *[2**20] * 8)]
    del spare
    stream = torch.cuda.current_stream().cuda_stream
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] != stream or tuple(segment["segment_pool_id"]) != (0, 0):
            continue
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            is_split = segment["segment_type"] == "small" and size > 2**20
            sizes += [2**20, size - 2**20] if is_split else [size]
    # All are held at once, so that each takes a different block. Bytes of 255 are NaN in any dtype.
    for block in [allocate(size) for size in sorted(sizes, reverse=True)]:
        block.fill_(255)
