"""Masks: patterns of visible keys, the ways to write one down, and its layouts in memory.

A pattern takes the shape of the scores and returns a boolean mask that broadcasts to it.
"""

import itertools
import math

import torch

KINDS = ("bool", "-inf", "lowest", "bias", "float32 bias")


def written_as(kind, visible, dtype=torch.bfloat16):
    """A pattern as a mask for inputs of `dtype`. A bias has normal values where it is visible."""
    if kind == "bool":
        return visible
    dtype = torch.float32 if kind.startswith("float32") else dtype
    values = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    if kind.endswith("bias"):
        values.normal_()
    hidden = torch.finfo(dtype).min if kind.endswith("lowest") else -math.inf
    return values.masked_fill_(~visible, hidden)


def scattered(shape, share=0.7):
    visible = torch.rand(shape, device="cuda") < share
    visible.view(-1)[0] = True
    return visible


def random_mask(shape, kind="bool", dtype=torch.bfloat16):
    return written_as(kind, scattered(shape), dtype)


def broadcast_shapes(scores):
    """Every shape that broadcasts to that of the scores, at every rank."""
    for rank in range(len(scores) + 1):
        yield from itertools.product(*((1, size) for size in scores[len(scores) - rank :]))


def positions(scores):
    q_len, kv_len = scores[2:]
    return torch.arange(q_len, device="cuda")[:, None], torch.arange(kv_len, device="cuda")


def padding(scores):
    """The first sequence is whole, and the others end early."""
    batch, kv_len = scores[0], scores[3]
    lengths = torch.randint(min(kv_len, 8), kv_len + 1, (batch, 1, 1, 1), device="cuda")
    lengths[0] = kv_len
    return positions(scores)[1] < lengths


def causal(scores):
    """Aligned to the bottom right, as when the queries follow a cache."""
    queries, keys = positions(scores)
    return keys <= queries + scores[3] - scores[2]


def left_padding(scores):
    """Causal too, so that the queries of the padding see no key."""
    return padding(scores).flip(-1) & causal(scores)


def window(scores):
    queries, keys = positions(scores)
    return causal(scores) & (keys > queries + scores[3] - scores[2] - 150)


def documents(scores):
    """Causal within each of about four packed documents."""
    batch, _, q_len, kv_len = scores
    length = max(q_len, kv_len)
    ids = (torch.rand(batch, 1, length, device="cuda") < 3 / length).cumsum(dim=-1)
    return (ids[..., -q_len:, None] == ids[..., None, -kv_len:]) & causal(scores)


def tiles(scores, side):
    """Each square is empty, whole, partial, or one element away from empty or whole."""
    batch, heads, q_len, kv_len = scores
    grid = (batch, heads, math.ceil(q_len / side), 1, math.ceil(kv_len / side), 1)
    shares = torch.tensor([0, 0, 0, 1, 1, 1, 0.5, side**-2, 1 - side**-2], device="cuda")
    share = shares[torch.randint(len(shares), grid, device="cuda")]
    visible = torch.rand(batch, heads, grid[2], side, grid[4], side, device="cuda") < share
    return visible.flatten(4).flatten(2, 3)[..., :q_len, :kv_len].contiguous()


PATTERNS = {
    "scattered": scattered,
    "padding": padding,
    "left padding": left_padding,
    "window": window,
    "documents": documents,
    "tiles of 64": lambda scores: tiles(scores, 64),
    "tiles of 128": lambda scores: tiles(scores, 128),
}


def alibi(scores, dtype):
    """A penalty that grows with distance, more steeply in some heads than in others."""
    queries, keys = positions(scores)
    slopes = torch.logspace(-1, -8, scores[1], base=2, device="cuda")[:, None, None]
    return (-slopes * (keys - queries - scores[3] + scores[2]).abs()).to(dtype)


def laid_out(mask, order=None, margin=0, step=1):
    """A copy with its dimensions in `order`, outermost first, and NaN or True all around it.

    There are `margin` such elements at each end of each dimension, and `step - 1` after each key.
    """
    sizes = [*mask.shape[:-1], mask.size(-1) * step]
    buffer = torch.empty_permuted(
        [size + 2 * margin for size in sizes],
        order or tuple(range(mask.dim())),
        dtype=mask.dtype,
        device=mask.device,
    )
    view = buffer.fill_(True if mask.dtype == torch.bool else math.nan)
    for dim, size in enumerate(sizes):
        view = view.narrow(dim, margin, size)
    return view[..., ::step].copy_(mask)
