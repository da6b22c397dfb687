"""`torch.compile` on a model's blocks and loss function, for one contender's turns."""

# The compiler's registry has no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from tilewave._commands.blocks import blocks_of
from tilewave._internals.timing import (
    allowing_side_effects_in_checkpoints,
    lookup_backend,
    without_autograd_cache,
)
from tilewave.bench.train.patches import restoring, unwrapped
from tilewave.bench.train.training import Training


def compiled_scope(training: Training, *, loss: bool) -> Callable[[], AbstractContextManager[None]]:
    """A scope that keeps its graphs from one entry to the next. Blocks' hooks stay outside them."""
    compiled = partial(
        torch.compile,
        # Inductor would need a C++ compiler for the CPU, and many seconds.
        backend=_own_backend("inductor" if training.device.type == "cuda" else "aot_eager"),
        fullgraph=True,  # Or past the limit on recompilations, eager code would be timed.
        # None makes only the length symbolic, once it changes. True would take the vocabulary too.
        dynamic=None if training.job.new_lengths else False,
    )
    model = unwrapped(training.model)
    patches = [(block, "forward", compiled(block.forward)) for block in blocks_of(model)]
    if loss:
        patches.append((model, "loss_function", compiled(model.loss_function)))

    @contextmanager
    def scope() -> Iterator[None]:
        # Newer `transformers` checkpoint inside `forward`, where `kernels` sets a context variable.
        with restoring(owner for owner, _, _ in patches), allowing_side_effects_in_checkpoints():
            for patch in patches:
                setattr(*patch)
            yield

    return scope


def _own_backend(name: str) -> Callable[..., Any]:
    """The compiler's backend `name`, with graphs that no other contender gets.

    Tracing fixes the attention operator, but neither Dynamo's guards nor AOTAutograd's cache know
    of `sdpa_kernel`. Dynamo does tell backends apart. Inductor's own cache sees the operator.
    """

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        with without_autograd_cache():
            return lookup_backend(name)(graph, inputs)

    return backend
