"""Liger's kernels on the shared model, for one contender's turns."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewave.bench.contenders import PYTORCH_DEFAULT, Contender
from tilewave.bench.failures import first_line
from tilewave.bench.train.names import LIGER, LIGER_FA3, LIGER_SDPA
from tilewave.bench.train.patches import restoring, unwrapped
from tilewave.bench.train.training import Training


def liger_contender(training: Training) -> Contender:
    """Named for its attention. Where Liger cannot be applied, its first turn raises the reason."""
    model, job = unwrapped(training.model), training.job
    try:
        patchers = importlib.import_module("liger_kernel.transformers.monkey_patch")
    except (ImportError, OSError, RuntimeError) as error:
        return _refusing(f"liger-kernel did not import ({first_line(error)})")
    if (patch := patchers.MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)) is None:
        return _refusing(f"it has no patch for {job.model}")
    # FlashAttention-3 takes neither float32 nor the masks of images.
    fits = (job.autocast or job.dtype != torch.float32) and not model.config.sub_configs
    if fits and importlib.import_module("transformers.utils").is_flash_attn_3_available():
        name, attention = LIGER_FA3, "flash_attention_3"
    else:
        name, attention = LIGER_SDPA, "sdpa"
    return replace(PYTORCH_DEFAULT, name=name, scope=partial(_patched, model, patch, attention))


@contextmanager
def _patched(model: Any, patch: Callable[..., None], attention: str) -> Iterator[None]:
    # Even for one instance, Liger replaces functions and classes in the model's source module.
    with restoring([sys.modules[type(model).__module__], *model.modules()]):
        try:
            model.set_attn_implementation(attention)
            patch(model=model)
            yield
        finally:
            model.set_attn_implementation("sdpa")


def _refusing(reason: str) -> Contender:
    def refuse() -> Any:
        raise RuntimeError(reason)

    return replace(PYTORCH_DEFAULT, name=LIGER, scope=refuse)
