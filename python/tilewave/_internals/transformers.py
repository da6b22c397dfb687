"""What the routes from `transformers` need, of its private names and of torch's.

test_transformers_flash.py notices when one of those of `transformers` changes.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from tilewave._internals import Part

PART = Part("tilewave's attention for transformers")

F = TypeVar("F", bound=Callable[..., Any])

# The methods of `PreTrainedModel` that accept, replace or refuse the name of an implementation.
NAME_CHECKS = "_check_and_adjust_attn_implementation", "get_correct_attn_implementation"

_FLASH = "transformers.modeling_flash_attention_utils"
# Libraries replace these for sequence parallelism, or to give padding masks another meaning.
_FLASH_STEPS = (
    ("transformers.integrations.flash_attention", "_flash_attention_forward"),
    (_FLASH, "_flash_attention_forward"),
    (_FLASH, "_get_unpad_data"),
    (_FLASH, "_upad_input"),
    (_FLASH, "_is_packed_sequence"),
    (_FLASH, "_prepare_from_posids"),
    (_FLASH, "prepare_fa_kwargs_from_position_ids"),
)


def constant_in_a_trace(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def implementation_of(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def calls_the_flash_function(model: Any) -> bool:
    """Whether it supports flash attention, and gets that from `AttentionInterface`."""
    return bool(model._supports_flash_attn and model._can_set_attn_implementation())


def flash_kernels_for(model: Any) -> list[str] | None:
    """The only ones that have all that the model needs, or None if any will do."""
    return getattr(model, "_compatible_flash_implementations", None)


def replaced_flash_step() -> str | None:
    """A function on the way to FlashAttention that is not the one which `transformers` defined."""
    home = vars(sys.modules[_FLASH])
    for module, name in _FLASH_STEPS:
        step = vars(sys.modules[module]).get(name)
        if step is not None and getattr(step, "__globals__", None) is not home:
            return name
    return None
