"""Inputs in every layout, with NaN in all the memory around them."""

import itertools
import math

import torch

DTYPES = (torch.bfloat16, torch.float16)
HEAD_DIMS = (64, 128, 256, 512)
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
