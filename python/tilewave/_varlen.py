"""Lets `torch.compile` trace a `varlen_attn` whose values are narrower than its keys.

Older releases of torch, whose own kernels refuse such a call, give its output the query's shape.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewave._import_hook import when_imported
from tilewave._internals.attention import VARLEN, wrap_varlen_fake


def _fake(
    stock: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any
) -> Any:
    out, *others = stock(q, k, v, *rest, **named)
    if out.size(-1) != v.size(-1):
        out = out.new_empty((*out.shape[:-1], v.size(-1)))
    return out, *others


when_imported((VARLEN,), lambda _: wrap_varlen_fake(_fake))
