"""Tells the library which transforms of `torch.func` a call is under."""

from torch._C import _functorch

from tilewave._library import implement
from tilewave._untraced import never_compiled


@never_compiled
def _transforms() -> tuple[list[str], int, bool]:
    """Their names, the innermost's level, and whether that has `randomness="different"`."""
    stack = _functorch.get_interpreter_stack()
    names, innermost = [transform.key().name for transform in stack], stack[-1]
    differs = (
        names[-1] == "Vmap"
        and _functorch.CVmapInterpreterPtr(innermost).randomness().name == "Different"
    )
    return names, innermost.level(), differs


implement("_transforms", _transforms)
