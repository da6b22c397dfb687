"""FlexAttention as a contender: compiled for one shape, with its block mask built beforehand."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tilewave._internals.timing import without_donated_buffers
from tilewave.bench.contenders import Contender, Forward
from tilewave.bench.masks import BOOLEAN_RULES
from tilewave.bench.workloads import Inputs


def flex_contender(mask_name: str) -> Contender:
    """FlexAttention for one of `BOOLEAN_RULES`. Its first call compiles."""
    return Contender("FlexAttention", partial(_bind, mask_name), _graphs_can_be_kept)


def _bind(mask_name: str, inputs: Inputs) -> Forward:
    q, k, v = inputs.q, inputs.k, inputs.v
    batch, heads, length, _ = q.shape
    rule = BOOLEAN_RULES[mask_name](batch, length, q.device)
    block_mask = create_block_mask(rule, batch, None, length, length, device=q.device)
    compiled: Callable[..., Any] = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return partial(compiled, q, k, v, block_mask=block_mask, enable_gqa=heads != k.shape[1])


def _graphs_can_be_kept() -> AbstractContextManager[object]:
    """A compiled backward that may overwrite its saved tensors refuses `retain_graph=True`."""
    patch: AbstractContextManager[object] = without_donated_buffers()
    return patch
