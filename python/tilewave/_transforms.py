"""Tells the library which transforms of `torch.func` a call is under."""

from torch._C import _functorch

from tilewave._library import implement
from tilewave._untraced import never_compiled


@never_compiled
def _transforms() -> tuple[list[str], int, int, bool]:
    """Their names, and the innermost's level, its samples, and whether their randomness differs."""
    stack = _functorch.get_interpreter_stack()
    names, innermost = [transform.key().name for transform in stack], stack[-1]
    if names[-1] != "Vmap":
        return names, innermost.level(), 1, False
    vmap = _functorch.CVmapInterpreterPtr(innermost)
    return names, innermost.level(), vmap.batchSize(), vmap.randomness().name == "Different"


implement("_transforms", _transforms)
