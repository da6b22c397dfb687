"""What `torch.compile` must know about the attention calls that it traces.

The library decides what such a call becomes, below the graph that Dynamo guards and hashes. So it
calls these functions while it is being traced.
"""

from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Any

import torch

from tilewave._internals import compiler
from tilewave._internals.attention import FakeTensor, FunctionalTensor, arguments_of
from tilewave._library import implement, ops

_CACHE_TAG = f"+tilewave-{version('tilewave')}"


class _Switch:
    has_metered = False  # Whether this process has ever opened a FLOP meter.

    @property
    def is_enabled(self) -> bool:
        """In a backward pass, as it was in the forward pass."""
        is_enabled: bool = ops._is_enabled()
        return is_enabled


switch = _Switch()  # Dynamo's guards read it by this name.


def _note_own_trace() -> None:
    # The partitioner restores the generator only for what a checkpoint recomputes. To meet an
    # `activation_memory_budget` it would recompute dropout as it stands, with new random numbers.
    compiler.always_save(_draws)
    compiler.wrap_backend(_with_cache_tag)


def _with_cache_tag(backend: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the graph apart, in the caches on disk, from those of PyTorch and other versions."""

    @wraps(backend)
    def compile_tagged(*args: Any, **kwargs: Any) -> Any:
        settings = f"-{switch.is_enabled:d}{switch.has_metered:d}"
        tag = torch.compiler.config.cache_key_tag + _CACHE_TAG + settings
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return backend(*args, **kwargs)

    return compile_tagged


def note_switched_trace() -> None:
    """Has the graph traced again when `enable()` or `disable()` changes the setting."""
    compiler.guard_on(__name__, "switch", "is_enabled")
    if switch.is_enabled:
        _note_own_trace()


def note_metered_trace() -> bool:
    """Has the graph traced again once the first meter has opened. Returns whether it has."""
    compiler.guard_on(__name__, "switch", "has_metered")
    if switch.has_metered:
        _note_own_trace()
    return switch.has_metered


def is_being_compiled(*tensors: object) -> bool:
    """By `torch.compile` and not for an export, and none stands for a subclass such as DTensor."""
    return (
        compiler.is_dynamo_at_work()
        and not torch.compiler.is_exporting()
        and all(each is None or type(each) in (FakeTensor, FunctionalTensor) for each in tensors)
    )


def _draws(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments: dict[str, object] = {argument.name: 0 for argument in arguments_of(node.target)}
    arguments |= dict(zip(arguments, node.args, strict=False)) | dict(node.kwargs)
    return arguments.get("dropout_p", 1) != 0


implement("_is_being_compiled", is_being_compiled)
implement("_note_own_trace", _note_own_trace)
implement("_note_switched_trace", note_switched_trace)
# Also before the first enable(), so that a graph which is compiled by then gets its guard.
ops._install_composite_override()
