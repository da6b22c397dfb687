"""What attention needs under `torch.compile`. These functions are called during a trace."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from tilewave._internals import Part

PART = Part("tilewave's attention under torch.compile")

_dynamo_state = PART.declare("torch._dynamo:symbolic_convert.tls")
_install_guard = PART.declare("torch._dynamo.guards:install_guard")
_equals_match = PART.declare("torch._dynamo.guards:GuardBuilder.EQUALS_MATCH")
_AttrSource = PART.declare("torch._dynamo.source:AttrSource")
_GetItemSource = PART.declare("torch._dynamo.source:GetItemSource")
_choose_saved = PART.declare("torch._functorch.partitioners:choose_saved_values_set")
_must_recompute = PART.declare("torch._functorch.partitioners:must_recompute")


def _translator() -> Any:
    """The one that traces a frame on this thread, or None, as under `torch.export`."""
    PART.check()
    # test_the_caches_on_disk_keep_the_settings_apart
    return getattr(_dynamo_state.peek(), "current_tx", None)


def is_dynamo_at_work() -> bool:
    """From the start of a frame's trace until its backend has returned."""
    return _translator() is not None


def guard_on(module: str, name: str, attribute: str) -> None:
    """Have Dynamo trace the frame again when `module.name.attribute` changes."""
    if (translator := _translator()) is not None:
        source = _AttrSource(_AttrSource(translator.import_source(module), name), attribute)
        _install_guard(source.make_guard(_equals_match.get()))


def guard_on_sizes(dims_of: Callable[[Any], list[int]]) -> None:
    """Have Dynamo trace the frame again when one of these sizes of an input so far changes."""
    if (translator := _translator()) is None:
        return
    for each in translator.output.tracked_fakes:
        for dim in dims_of(each.fake):
            source = _GetItemSource(_AttrSource(each.source, "shape"), dim)
            _install_guard(source.make_guard(_equals_match.get()))


def wrap_backend(wrap: Callable[[Any], Any]) -> None:
    """Replace the backend that will compile Dynamo's graph by `wrap(backend)`, once."""
    translator = _translator()
    if translator is not None and not hasattr(translator.output.compiler_fn, "is_tilewaves"):
        translator.output.compiler_fn = wrap(translator.output.compiler_fn)
        translator.output.compiler_fn.is_tilewaves = True


def always_save(is_wanted: Callable[[Node], bool]) -> None:
    """Have the partitioner save the results of these forward nodes, unless they are checkpointed.

    Only the first call has an effect. test_memory_budget_does_not_draw_dropout_again
    """
    if hasattr(choose := _choose_saved.get(), "is_tilewaves"):
        return

    @wraps(choose)
    def choose_and_save(graph: Graph, info: Any, *args: Any, **kwargs: Any) -> list[Node]:
        wanted = [n for n in info.required_fw_nodes if is_wanted(n) and not _must_recompute(n)]
        results = [result for node in wanted for result in _tensors_of(node)]
        for node in wanted:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        saved: list[Node] = choose(graph, info, *args, **kwargs)
        # A budget of 0 saves the inputs alone, whatever the nodes say.
        if set(saved) <= {*info.inputs, *wanted}:
            saved = [*saved, *(result for result in results if result not in saved)]
        return saved

    choose_and_save.is_tilewaves = True  # type: ignore[attr-defined]
    vars(import_module(_choose_saved.module))["choose_saved_values_set"] = choose_and_save


def _tensors_of(node: Node) -> list[Node]:
    results = list(node.users) if isinstance(node.meta["val"], (tuple, list)) else [node]
    return [result for result in results if isinstance(result.meta.get("val"), Tensor)]
