"""What a kernel saves for its backward pass.

A model's own code saves a float32 copy of a layer's input, and the program may rely on that. It may
go on with `x += ...`, or edit the logits. Through `.data`, nothing would notice.
"""

import torch
from torch import Tensor

# The kernels of norms and of the loss write the copy as they read their input.
needs_copy = torch.is_grad_enabled


def to_save(x: Tensor) -> Tensor:
    return x.clone() if needs_copy() else x
