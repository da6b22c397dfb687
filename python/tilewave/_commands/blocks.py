"""The blocks of a `transformers` model, and its own count of attention calls."""

# Tensor hooks have no annotations.
# mypy: allow-untyped-calls

from collections import Counter

import torch

_SUFFIXES = ("DecoderLayer", "EncoderLayer", "GPT2Block")


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The transformer blocks. Each calls attention once."""
    return [each for each in model.modules() if type(each).__name__.endswith(_SUFFIXES)]


def count_attention_calls(model: torch.nn.Module, *, checkpointed: bool = False) -> Counter[str]:
    """A live count of the "forward" and "backward" passes through the blocks."""
    calls = Counter(forward=0, backward=0)

    def count_forward(_module: object, _inputs: object) -> None:
        if not torch.compiler.is_compiling():  # A graph would be guarded on the count.
            calls.update(forward=1)

    def watch_backward(_block: object, _inputs: object, output: torch.Tensor) -> None:
        output.register_hook(lambda _grad: calls.update(backward=1))

    for block in blocks_of(model):
        # A recomputation stops short of the block's end, and in transformers 5.27 skips its hooks.
        entered = block.get_submodule("self_attn") if checkpointed else block
        entered.register_forward_pre_hook(count_forward)
        block.register_forward_hook(watch_backward)
    return calls
