"""What the eager kernels and Inductor's lowerings share: a call's options, and who takes it."""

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

    def kernel_options(
        self, inputs: Sequence[Tensor], counts: Tensor, mask_mod: object, is_backward: bool
    ) -> tuple[float, float] | None:
        """The scale and the cap. None, and the call is counted, if it must be handed back."""
        is_fixed = isinstance(self.scale, int | float) and not self.score_values
        found = scale_and_cap(self.score_mod, self.scale) if is_fixed else None
        refusals = {
            "max_scores": self.options.get("OUTPUT_MAX"),
            "BACKEND FLASH": self.options.get("BACKEND") == "FLASH",
            "score_mod": found is None,
            "mask_mod": not isinstance(mask_mod, GraphModule),
            "block lists of another rank": counts.dim() != 3,
        }
        reason = next((f"flex {name}" for name, holds in refusals.items() if holds), None)
        if reason := reason or ops._why_flex_is_refused(*inputs):
            ops._count_hand_back(reason, is_backward, inputs[0].is_cuda)
            return None
        return found


def places_read(mask_mod: GraphModule) -> list[bool]:
    """Whether it reads the batch, and the head."""
    batch, head, *_ = mask_mod.graph.nodes
    return [bool(batch.users), bool(head.users)]
