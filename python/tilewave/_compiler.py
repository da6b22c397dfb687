"""What `torch.compile` must know about the attention calls that it traces.

The library decides what such a call becomes, below the graph that Dynamo guards and hashes. So it
calls these functions while it is being traced. They use private names of the compiler.
"""

# PyTorch has no annotations for most of these.
# mypy: allow-untyped-calls

import sys
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewave._library import implement, ops

_CACHE_TAG = f"+tilewave-{version('tilewave')}"


class _Switch:
    @property
    def is_enabled(self) -> bool:
        """In a backward pass, as it was in the forward pass."""
        is_enabled: bool = ops._is_enabled()
        return is_enabled


switch = _Switch()  # Dynamo's guards read it by this name.


def _translator() -> Any:
    """The one that traces a frame on this thread, or None, as under `torch.export`."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    return None if dynamo is None else getattr(dynamo.tls, "current_tx", None)


def _note_own_trace() -> None:
    """Keeps the graph apart, in the caches on disk, from those of PyTorch and other versions."""
    from torch._functorch import partitioners

    if not hasattr(partitioners.choose_saved_values_set, "saves_random_numbers"):
        partitioners.choose_saved_values_set = _saving_random_numbers(
            partitioners.choose_saved_values_set
        )
    translator = _translator()
    if translator is not None and not hasattr(translator.output.compiler_fn, "is_tagged"):
        translator.output.compiler_fn = _with_cache_tag(translator.output.compiler_fn)


def _with_cache_tag(backend: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(backend)
    def compile_tagged(*args: Any, **kwargs: Any) -> Any:
        tag = torch.compiler.config.cache_key_tag + _CACHE_TAG
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return backend(*args, **kwargs)

    compile_tagged.is_tagged = True  # type: ignore[attr-defined]
    return compile_tagged


def _note_switched_trace() -> None:
    """Has the graph traced again when `enable()` or `disable()` changes the setting."""
    if (translator := _translator()) is not None:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource

        source = AttrSource(AttrSource(translator.import_source(__name__), "switch"), "is_enabled")
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    if switch.is_enabled:
        _note_own_trace()


def _saving_random_numbers(choose: Callable[..., list[Node]]) -> Callable[..., list[Node]]:
    """Keeps the partitioner from drawing again, in the backward pass, what dropout has drawn.

    It restores the generator only for what a checkpoint recomputes. To meet an
    `activation_memory_budget` it would recompute any other operator as it stands.
    """
    from torch._functorch.partitioners import must_recompute
    from torch.utils.checkpoint import CheckpointPolicy

    @wraps(choose)
    def choose_and_save(graph: Graph, node_info: Any, *args: Any, **kwargs: Any) -> list[Node]:
        drawn = [n for n in node_info.required_fw_nodes if _draws(n) and not must_recompute(n)]
        results = [result for node in drawn for result in _tensors_of(node)]
        for node in drawn:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        saved = choose(graph, node_info, *args, **kwargs)
        # A budget of 0 saves the inputs alone, whatever the nodes say.
        if set(saved) <= {*node_info.inputs, *drawn}:
            saved = [*saved, *(result for result in results if result not in saved)]
        return saved

    choose_and_save.saves_random_numbers = True  # type: ignore[attr-defined]
    return choose_and_save


def _draws(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = (argument.name for argument in node.target._schema.arguments)  # type: ignore[union-attr]
    arguments = dict.fromkeys(names, 0)
    arguments |= dict(zip(arguments, node.args, strict=False)) | dict(node.kwargs)  # type: ignore[arg-type]
    return arguments.get("dropout_p", 1) != 0


def _tensors_of(node: Node) -> list[Node]:
    results = list(node.users) if isinstance(node.meta["val"], (tuple, list)) else [node]
    return [result for result in results if isinstance(result.meta.get("val"), torch.Tensor)]


implement("_note_own_trace", _note_own_trace)
implement("_note_switched_trace", _note_switched_trace)
# Also before the first enable(), so that a graph which is compiled by then gets its guard.
ops._install_composite_override()
