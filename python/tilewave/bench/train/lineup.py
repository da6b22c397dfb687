"""A job's contenders. Each is a scope, outside which the shared model is stock."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import torch

import tilewave
from tilewave.bench.contenders import (
    CUDNN,
    FLASH_ATTENTION_2,
    MEMORY_EFFICIENT,
    PYTORCH_DEFAULT,
    TILEWAVE_ENABLED,
    Contender,
)
from tilewave.bench.train import names
from tilewave.bench.train.compiling import compiled_scope
from tilewave.bench.train.liger import liger_contender
from tilewave.bench.train.training import Training


def contenders_in(training: Training, chosen: Collection[str]) -> list[Contender]:
    """Stock, by which the others are checked, and those of `chosen` that apply to the job."""
    job = training.job
    # On a GPU it raises rather than hand a call of attention back.
    enable = TILEWAVE_ENABLED.scope if training.device.type == "cuda" else tilewave.enable

    @contextmanager
    def fused(logits: bool = True) -> Iterator[object]:
        with enable(), tilewave.fuse(training.model, logits=logits) as fusion:
            yield fusion

    others = [CUDNN, FLASH_ATTENTION_2]
    if job.needs_mask or (job.dtype == torch.float32 and not job.autocast):  # FA2 refuses these.
        others.append(MEMORY_EFFICIENT)
    others += [
        _named(names.FUSED, fused),
        _named(names.NO_LOGITS, partial(fused, logits=False)),
        _named(names.ENABLED, enable),
    ]
    contenders = [PYTORCH_DEFAULT, *(each for each in others if each.name in chosen)]
    if names.COMPILED in chosen and not job.compiled:
        contenders.append(_named(names.COMPILED, compiled_scope(training, loss=True)))
    if names.LIGER in chosen and not job.compiled:
        contenders.append(liger_contender(training))
    return contenders


def _named(name: str, scope: Callable[[], AbstractContextManager[object]]) -> Contender:
    return replace(PYTORCH_DEFAULT, name=name, scope=scope)
