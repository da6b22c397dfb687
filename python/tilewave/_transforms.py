"""Tells the library which transforms of `torch.func` a call is under."""

from tilewave._internals.attention import transforms
from tilewave._library import implement
from tilewave._untraced import never_compiled

implement("_transforms", never_compiled(transforms))
