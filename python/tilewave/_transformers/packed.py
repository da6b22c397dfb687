"""Attention on rows that are laid end to end, from [batch, heads, tokens, dim].

Every function here returns [batch, tokens, heads, dim], and makes the host wait for nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewave

Inputs = tuple[Tensor, Tensor, Tensor]

# Up to here a queries x keys mask takes at most 16 MiB for a row, and less time than the second
# call of `attend_by_ids` does.
LONGEST_MASKED_ROW = 4096
_BLOCK = 128


def attend_by_lengths(
    inputs: Inputs, starts_q: Tensor, starts_k: Tensor, options: dict[str, Any]
) -> Tensor:
    batch, _, q_len, _ = inputs[0].shape
    q, k, v = map(_end_to_end, inputs)
    for name, starts in (("cu_seqlens_q", starts_q), ("cu_seqlens_k", starts_k)):
        options = options | {name: starts if starts.is_cpu else starts.to(q.device)}
    return torch.unflatten(tilewave.attention(q, k, v, **options), 0, (batch, q_len))


def attend_without_pads(
    inputs: Inputs,
    is_query: Tensor,
    is_key: Tensor,
    attend: Callable[[Inputs, Tensor, Tensor], Tensor],
) -> Tensor:
    """As if each row had only the tokens that these two, of [batch, tokens], mark.

    `attend` gets one row that has all the pads at its end, and the starts of queries and of keys.
    """
    places_q, starts_q = _pads_last(is_query)
    places_k, starts_k = (places_q, starts_q) if is_key is is_query else _pads_last(is_key)

    def moved(rows: Tensor, places: Tensor) -> Tensor:
        flat = _end_to_end(rows)
        return flat.new_empty(flat.shape).index_copy_(0, places, flat).transpose(0, 1)[None]

    q, k, v = inputs
    out = attend((moved(q, places_q), moved(k, places_k), moved(v, places_k)), starts_q, starts_k)
    return torch.unflatten(out.flatten(0, 1).index_select(0, places_q), 0, is_query.shape)


def _pads_last(is_token: Tensor) -> tuple[Tensor, Tensor]:
    """Where each token goes if all pads move behind the last row, and where the rows then start."""
    flat = is_token.flatten()
    starts = F.pad(is_token.sum(dim=1).cumsum(dim=0), (1, 0))
    return flat.cumsum(dim=0).where(flat, starts[-1] + (~flat).cumsum(dim=0)) - 1, starts.int()


def attend_by_ids(inputs: Inputs, ids: Tensor, options: dict[str, Any]) -> Tensor:
    """For sequences whose number the host does not know, in memory that is linear in the tokens.

    There may be one for each token, and lengths with that many entries would multiply the backward
    pass's workspace by 17. So the lengths hold only the first and the last start in each block of
    tokens. The sequences between those two lie within the block, and a second call attends to them,
    with the blocks as its batch. `ids` broadcasts to [batch, tokens], and changes at each start.
    """
    batch, _, length, _ = inputs[0].shape
    tokens, device = batch * length, inputs[0].device
    blocks = (tokens + _BLOCK - 1) // _BLOCK
    spare = blocks * _BLOCK - tokens

    is_start = F.pad(starts_of(ids.to(device).expand(batch, -1)), (0, spare)).view(-1, _BLOCK)
    index = torch.arange(blocks * _BLOCK, device=device).view(-1, _BLOCK)
    first, last = index.where(is_start, tokens).amin(1), index.where(is_start, 0).amax(1)
    # A block with no start repeats the entry before it.
    entries = torch.stack([first.minimum(last), last], dim=1).flatten().cummax(dim=0).values
    # Not F.pad, whose value would tie a compiled graph to this number of tokens.
    starts = torch.cat([entries, entries.new_full((1,), tokens)]).int()
    outer = attend_by_lengths(inputs, starts, starts, options)

    is_inner = (index >= first[:, None]) & (index < last[:, None])
    numbers = is_start.cumsum(dim=1)
    mask = (numbers[:, :, None] == numbers[:, None, :]) & is_inner[:, :, None]
    flat = [_end_to_end(each) for each in inputs]
    if spare != 0:
        flat = [F.pad(each, (0, 0, 0, 0, 0, spare)) for each in flat]
    q, k, v = (torch.unflatten(each, 0, (blocks, _BLOCK)).transpose(1, 2) for each in flat)
    inner = _end_to_end(tilewave.attention(q, k, v, mask=mask[:, None], **options))
    out = inner[:tokens].where(is_inner.flatten()[:tokens, None, None], outer.flatten(0, 1))
    return torch.unflatten(out, 0, (batch, length))


def starts_of(ids: Tensor) -> Tensor:
    """Whether each token of [batch, tokens], laid end to end, starts a row or a sequence."""
    return (ids.diff(prepend=ids[:, :1] - 1) != 0).flatten()


def _end_to_end(rows: Tensor) -> Tensor:
    return rows.transpose(1, 2).flatten(0, 1)
