"""Attention on rows that are laid end to end, from [batch, heads, tokens, dim].

Every function here returns [batch, tokens, heads, dim], and makes the host wait for nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewave
from tilewave._library import ops
from tilewave._ops.scalars import unboxed
from tilewave._ops.subclasses import PLAIN

Inputs = tuple[Tensor, Tensor, Tensor]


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
    """For sequences whose number the host does not know. `ids` rise at each start in a row.

    There may be one for each token, and lengths with that many entries would multiply the backward
    pass's workspace by 17. So the kernels get a mask's summary, which is made straight from `ids`.
    """
    ids, sinks = ids.to(inputs[0].device), options.get("sinks")
    if not all(each is None or type(each) in PLAIN for each in (*inputs, sinks)):
        mask = ids[:, None, :, None] == ids[:, None, None, :]
        whole: Tensor = tilewave.attention(*inputs, mask=mask, **options)
        return whole.transpose(1, 2)
    left, right = options.get("window") or (None, None)
    numbers = {
        "dropout_p": options.get("dropout_p", 0.0),
        "causal": options.get("causal", False),
        "scale": options.get("scale"),
        "window_size_left": left,
        "window_size_right": right,
        "bottom_right": options.get("align") == "bottom_right",
        "softcap": options.get("softcap") or 0.0,
        "deterministic": options.get("deterministic", False),
    }
    numbers = dict(zip(numbers, unboxed(*numbers.values()), strict=True))
    out: Tensor = ops._attend_by_ids.default(*inputs, sinks=sinks, ids=ids, **numbers)[0]
    return out.transpose(1, 2)


def _end_to_end(rows: Tensor) -> Tensor:
    return rows.transpose(1, 2).flatten(0, 1)
