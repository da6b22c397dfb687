"""What a kernel is given to save for its backward pass."""

import torch
from torch import Tensor


def to_save(x: Tensor) -> Tensor:
    """A copy, since a model's own code saves a float32 one and the program may rely on that.

    It may go on with `x += ...`, or edit the logits. Through `.data`, nothing would notice.
    """
    return x.clone() if torch.is_grad_enabled() else x
