"""Registers the implementation with `transformers`, now or whenever that is imported."""

from types import ModuleType

from tilewave._import_hook import when_imported
from tilewave._transformers.forward import attention_forward
from tilewave._transformers.mask import make_mask

NAME = "tilewave"


def register_when_imported() -> None:
    when_imported(("transformers.modeling_utils", "transformers.masking_utils"), _register)


def _register(modeling: ModuleType, masking: ModuleType) -> None:
    functions = modeling.AttentionInterface
    # First the mask: without one, transformers would drop the padding in silence.
    masking.AttentionMaskInterface.register(NAME, make_mask)
    functions.register(NAME, attention_forward)
