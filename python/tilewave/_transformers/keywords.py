"""Decides on the keywords that an attention function gets and has no parameter for.

Models pass on all the keywords that they were given, so most have nothing to do with attention.
"""

import inspect
import sys
import warnings
from functools import cache
from typing import Any

from torch import Tensor, nn

from tilewave._internals.transformers import constant_in_a_trace

_PAGED, _SPARSE = "a paged cache", "sparse attention that the mask does not hold"
REFUSED = {
    **dict.fromkeys(("cache", "block_table", "k_cache", "v_cache"), _PAGED),
    **dict.fromkeys(("indices", "block_indices"), _SPARSE),
    "sinks": "a sink for each query",
    "head_mask": "a mask over heads",
    "position_bias": 'a bias, which needs attn_implementation="tilewave"',
}
# Either read from `**kwargs`, or said by the mask or the lengths as well.
UNDERSTOOD = {
    "deterministic",
    "max_length_k",
    "max_length_q",
    "output_attentions",
    "sliding_window",
}
# For the loss, the cache or other layers, from models, `generate`, `Trainer`, TRL, peft and Liger.
_HARMLESS = frozenset(
    """
    accum_dtype adapter_names assistant_masks cache_position completion_mask cu_seqlens
    encoder_attention_mask encoder_hidden_states ignore_index input_ids inputs_embeds labels
    layer_idx length logits_to_keep max_seqlen mm_token_type_ids num_items_in_batch past_key_value
    past_key_values position_embeddings seq_idx seq_lengths shift_labels skip_logits task_ids
    token_type_ids use_cache use_token_scaling
    """.split()  # noqa: SIM905
)


def why_unsupported(module: nn.Module, mask: object, kwargs: dict[str, Any]) -> str | None:
    """Names a keyword that would change the result. Warns of each that might."""
    has_whole_mask = isinstance(mask, Tensor) and mask.dim() == 4
    for name, value in kwargs.items():
        if value is None or name in UNDERSTOOD:
            continue
        if feature := _feature(type(module), name, has_whole_mask):
            return f"`{name}` ({feature})"
    if kwargs.get("output_attentions"):
        warn('tilewave returns no weights for `output_attentions=True`; use "eager"')
    return None


@constant_in_a_trace
def warn(message: str) -> None:
    """It breaks no graph: compiled code warns as it is traced."""
    warnings.warn(message, stacklevel=1)


@constant_in_a_trace
def _feature(layer: type, name: str, has_whole_mask: bool) -> str | None:
    names = getattr(sys.modules.get(layer.__module__), "__dict__", {})
    if REFUSED.get(name) == _SPARSE and has_whole_mask:
        # Older models select keys in the mask only for "eager" and "sdpa".
        return None if "build_attention_mask_from_topk" in names else _SPARSE
    if name in REFUSED:
        return REFUSED[name]
    if name in _read_by(names.get("eager_attention_forward")):
        return "which the model's eager attention reads"
    is_harmless = name in _HARMLESS or name.startswith(("output_", "return_"))
    if not is_harmless and name not in _inputs_of_models(layer.__module__):
        warn(
            f"tilewave does not know the keyword `{name}` that {layer.__name__} gives its "
            "attention function, and ignores it. If it is meant to change attention, the results "
            "are wrong"
        )
    return None


@cache
def _read_by(function: Any) -> tuple[object, ...]:
    """Its parameters, and its constants, among which are the keys that it reads from `**kwargs`."""
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return ()
    return *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_consts


@cache
def _inputs_of_models(file: str) -> frozenset[str]:
    """Such as `pixel_values`, which a model may pass down to all of its layers."""
    values = getattr(sys.modules.get(file), "__dict__", {}).values()
    models = (each for each in values if isinstance(each, type) and hasattr(each, "post_init"))
    return frozenset(name for each in models for name in inspect.signature(each.forward).parameters)  # type: ignore[attr-defined]
