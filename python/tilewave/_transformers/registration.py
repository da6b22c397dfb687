"""Registers the implementation with `transformers`, now or whenever that is imported."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from tilewave._import_hook import when_imported
from tilewave._internals.transformers import NAME_CHECKS, implementation_of
from tilewave._transformers import flash_callers, flash_names, towers
from tilewave._transformers.forward import attention_forward
from tilewave._transformers.mask import make_mask

NAME = "tilewave"
_MODELING, _MASKING = "transformers.modeling_utils", "transformers.masking_utils"

# The implementation that each class of model was last given, for the summary at exit.
implementations: dict[type, str | None] = {}


def register_when_imported() -> None:
    when_imported((_MODELING, _MASKING), _register)
    when_imported((_MODELING,), _wrap)
    for file in flash_callers.FILES:
        when_imported((file,), flash_names.wrap_callers_in)


def _register(modeling: ModuleType, masking: ModuleType) -> None:
    functions, masks = modeling.AttentionInterface, masking.AttentionMaskInterface
    flash_masks = {name: flash_names.masking(masks()[name]) for name in flash_names.NAMES}
    # First the mask: without one, transformers would drop the padding in silence.
    for name, mask in {NAME: make_mask, **flash_masks}.items():
        masks.register(name, mask)
    functions.register(NAME, attention_forward)


def _wrap(modeling: ModuleType) -> None:
    # All is looked up before anything is wrapped, since a failure here is tried again.
    functions, model = modeling.AttentionInterface, modeling.PreTrainedModel
    flash = {name: flash_names.attending(name, functions()[name]) for name in flash_names.NAMES}
    methods = {
        name: _with_masks(flash_names.accepting(getattr(model, name))) for name in NAME_CHECKS
    }
    for name in ("post_init", "set_attn_implementation"):
        methods[name] = _noting_the_model(getattr(model, name))
    for name, function in flash.items():
        functions.register(name, function)
    for name, method in methods.items():
        setattr(model, name, method)


def _with_masks(check: Callable[..., str]) -> Callable[..., str]:
    @wraps(check)
    def method(*args: Any, **kwargs: Any) -> str:
        # "tilewave" waits for this module, which a model with no masks may never import.
        import_module(_MASKING)
        return check(*args, **kwargs)

    return method


def _noting_the_model(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(model, *args, **kwargs)
        for module in model.modules():
            name = implementation_of(vars(module).get("config"))
            if name == NAME:
                towers.pack_calls_of(module)
            if hasattr(type(module), "post_init"):
                implementations[type(module)] = name
        return result

    return method
