"""A guard that Dynamo lacks: it tells DTensors of a fixed size apart by their local shards alone.

A rank whose shard is the same for 511 and 512 tokens would run one graph for both.
"""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from tilewave._internals.compiler import guard_on_sizes


def _fixed_sharded_dims(x: object) -> list[int]:
    if not isinstance(x, DTensor) or isinstance(x, nn.Parameter):
        return []
    dims = [each.dim for each in x.placements if isinstance(each, Shard)]
    return [dim for dim in dims if is_concrete_int(x.shape[dim])]


# Dynamo runs such a function, and does not trace it.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def guard_on_whole_lengths() -> None:
    guard_on_sizes(_fixed_sharded_dims)
