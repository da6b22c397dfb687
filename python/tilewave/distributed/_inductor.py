"""Has Inductor treat the fused operators as collectives.

It would otherwise take them for pure: it would order them by each rank's own sizes, and drop one
whose result is empty on a rank that still has rows to send.
"""

from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def _lower(op: Any, *arguments: Any) -> Any:
    from torch._inductor import ir

    made = ir._CollectiveKernel.create_out_of_place(op, *arguments)
    if isinstance(made, list):
        return [ir.TensorBox.create(node) for node in made]
    return ir.TensorBox.create(made)


def declare_collective(op: Any) -> None:
    """Call it while `op` is traced. Eager code is spared the seconds of importing Inductor."""
    with _disable_current_modes():
        from torch._inductor import lowering

    if op not in lowering.lowerings:
        torch.fx.node.has_side_effect(op)
        lowering.register_lowering(op, type_promotion_kind=None)(partial(_lower, op))
