"""What the eager kernels and Inductor's lowerings share: a call's options, and who takes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from tilewave._flex.score import scale_and_cap
from tilewave._library import ops

_NO_MASK = 1 << 30  # The side of the one block that PyTorch makes for a call with no `block_mask`.


@dataclass
class Call:
    """Its tensors are real ones, or Inductor's."""

    score_mod: Any
    block_mask: Sequence[Any]  # `BlockMask.as_tuple()`, whose middle differs between releases.
    scale: Any
    options: dict[str, Any]
    score_values: Sequence[Any] = ()  # What each function captured.
    mask_values: Sequence[Any] = ()

    @property
    def lists(self) -> Sequence[Any]:
        """The counts and the columns of the partial blocks, and then of the full ones."""
        return self.block_mask[2:6]

    @property
    def block(self) -> list[Any]:
        return list(self.block_mask[-3:-1])

    @property
    def has_mask(self) -> bool:
        return self.block != [_NO_MASK, _NO_MASK]

    def is_masked(self, mask_mod: object) -> bool:
        return self.has_mask or (isinstance(mask_mod, GraphModule) and not _hides_nothing(mask_mod))

    def score_source(self, score_mod: object) -> str | None:
        if not (isinstance(self.scale, int | float) and math.isfinite(self.scale)):
            return None
        return scale_and_cap(score_mod, self.scale, are_numbers(self.score_values))

    def why_handed_back(
        self, inputs: Sequence[Tensor], counts: Tensor, score_source: str | None, mask_mod: object
    ) -> str | None:
        is_known = isinstance(mask_mod, GraphModule) and (self.has_mask or _hides_nothing(mask_mod))
        refusals = {
            "max_scores": self.options.get("OUTPUT_MAX"),
            "BACKEND FLASH": self.options.get("BACKEND") == "FLASH",
            "score_mod": score_source is None,
            "mask_mod": not is_known,
            "block lists of another rank": counts.dim() != 3,
        }
        reason = next((f"flex {name}" for name, holds in refusals.items() if holds), None)
        return reason or ops._why_flex_is_refused(*inputs)


def are_numbers(values: Sequence[Any]) -> list[bool]:
    """The others are tensors."""
    return [not hasattr(each, "get_device") for each in values]


def _hides_nothing(mask_mod: GraphModule) -> bool:
    """Whether it is `noop_mask`, as Dynamo or Inductor has it."""
    return any(
        str(each.target) == "new_ones"
        or (str(each.target), each.args[1:]) == ("aten.full.default", (1,))
        for each in mask_mod.graph.output_node().all_input_nodes
    )


def places_read(mask_mod: object) -> list[bool]:
    """Whether it may read the batch, and the head."""
    if not isinstance(mask_mod, GraphModule):
        return [True, True]
    batch, head, *_ = mask_mod.graph.nodes
    return [bool(batch.users), bool(head.users)]
