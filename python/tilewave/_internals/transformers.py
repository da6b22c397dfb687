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
FLASH_FUNCTION = "_flash_attention_forward"
# Libraries replace these for sequence parallelism, or to give padding masks another meaning.
_FLASH_STEPS = (
    ("transformers.integrations.flash_attention", FLASH_FUNCTION),
    (_FLASH, FLASH_FUNCTION),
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


def implementation_of_experts(config: object) -> str | None:
    return getattr(config, "_experts_implementation", None)


def supports_flash(model: Any) -> bool:
    return bool(model._supports_flash_attn)


def asks_the_interface(model: Any) -> bool:
    """Whether its layers get their attention function from `AttentionInterface`."""
    return bool(model._can_set_attn_implementation())


def flash_function() -> Any:
    """The one through which every model of `transformers` calls FlashAttention."""
    return getattr(sys.modules[_FLASH], FLASH_FUNCTION)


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
