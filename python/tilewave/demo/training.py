"""The Llama, and its timed steps."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewave
from tilewave._commands.blocks import count_attention_calls
from tilewave._commands.terminal import import_optional
from tilewave.demo.recipe import Recipe

Scope = Callable[[torch.nn.Module], AbstractContextManager[object]]


@dataclass(frozen=True)
class Step:
    """One optimizer step, as it was measured."""

    length: int
    loss: float
    seconds: float


def build_llama(recipe: Recipe) -> torch.nn.Module:
    """An unchanged, byte-level Llama in float32. A recipe always gives the same weights."""
    transformers = import_optional("transformers", "the demo")
    config = transformers.LlamaConfig.from_dict(
        {
            "vocab_size": 256,
            "hidden_size": recipe.hidden,
            "intermediate_size": 2 * recipe.hidden,
            "num_hidden_layers": recipe.layers,
            "num_attention_heads": recipe.heads,
            "num_key_value_heads": recipe.kv_heads,
            "head_dim": recipe.head_dim,
            "max_position_embeddings": max(recipe.lengths) + 1,
            "use_cache": False,
        }
    )
    torch.manual_seed(recipe.seed)
    with torch.device(recipe.device):
        model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa"
        )
    return model.train()


@contextmanager
def fused(model: torch.nn.Module) -> Iterator[object]:
    """All that a script adds for the fused step. Gives the list of what is fused."""
    with tilewave.enable(), tilewave.fuse(model) as fusion:
        yield fusion


class Run:
    """A model in training. Its steps run inside `scope(model)`, which selects the kernels."""

    def __init__(self, recipe: Recipe, scope: Scope) -> None:
        self._recipe = recipe
        self._scope = scope
        self.model = build_llama(recipe)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), fused=True)
        self.parameters = sum(weight.numel() for weight in self.model.parameters())
        self.attention_calls = count_attention_calls(self.model)
        self.steps: list[Step] = []

    def step(self, tokens: torch.Tensor) -> None:
        """Train on one batch: float32 weights and, on a GPU, bfloat16 arithmetic."""
        self._optimizer.param_groups[0]["lr"] = self._recipe.learning_rate(len(self.steps))
        with self._scope(self.model):
            start = time.perf_counter()
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
                loss = self.model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
            value = loss.item()  # Waits for the device to finish the whole step.
            seconds = time.perf_counter() - start
        self.steps.append(Step(tokens.shape[1], value, seconds))


def warm_up(recipe: Recipe) -> None:
    """Pay, on spare models, for everything that would be charged to whichever run came first."""

    def blank(length: int) -> torch.Tensor:
        return torch.zeros(recipe.batch, length, dtype=torch.long, device=recipe.device)

    # Each run loads its kernels at a length that training does not use.
    scopes: tuple[Scope, ...] = (nullcontext, fused)
    for scope in scopes:
        Run(recipe, scope).step(blank(max(recipe.lengths) + 1))

    # cuBLAS and the allocator meet every length, while neither run's attention meets any.
    spare = Run(recipe, lambda _model: sdpa_kernel(SDPBackend.FLASH_ATTENTION))
    for length in reversed(recipe.lengths):
        spare.step(blank(length))


def metered_run(recipe: Recipe, batches: Sequence[torch.Tensor]) -> str:
    """The meter's report on a run of its own, which leaves the two that are compared alike."""
    run = Run(recipe, fused)
    with tilewave.FlopMeter(run.model, warm_up_steps=1) as meter:
        for tokens in batches:
            run.step(tokens)
            meter.step()
    return meter.report()


def mean_step_seconds(steps: Sequence[Step]) -> tuple[float, float]:
    """The step time at a new length and at a repeated one, each a mean over the same lengths."""
    by_length: dict[int, list[float]] = {}
    for step in steps:
        by_length.setdefault(step.length, []).append(step.seconds)
    return (
        statistics.fmean(seconds[0] for seconds in by_length.values()),
        statistics.fmean(statistics.median(seconds[1:]) for seconds in by_length.values()),
    )
