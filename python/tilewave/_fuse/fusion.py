"""`tilewave.fuse`, its result, and the same for every model of a script."""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from tilewave._fuse import tensors
from tilewave._fuse.survey import Findings, survey, survey_logits
from tilewave._internals.fuse import PART
from tilewave._library import build
from tilewave._locks import state_lock
from tilewave._untraced import outside_dynamo, untraced


class Fusion(AbstractContextManager["Fusion"]):
    """Takes effect when it is made, and a `with` undoes it. Print it to see what is fused."""

    def __init__(self, findings: list[Findings]) -> None:
        self._sites = [site for each in findings for site in each.sites]
        self._without_logits = [each.site for each in findings if each.site and each.drops_logits]
        self._fused = Counter(pair for each in findings for pair in each.fused)
        self._left = Counter(pair for each in findings for pair in each.left)
        self._handed_back_before = tensors.handed_back.copy()
        self._is_applied = False
        self._set(applied=True)

    def __enter__(self) -> "Fusion":
        self._set(applied=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._set(applied=False)

    @untraced
    def _set(self, applied: bool) -> None:
        with state_lock:
            for site in self._sites:
                site.add_fusions(applied - self._is_applied)
            for site in self._without_logits:
                site.fusions_without_logits += applied - self._is_applied
            self._is_applied = applied

    def __repr__(self) -> str:
        fused = sorted(self._fused.items(), key=lambda row: row[0][1])
        since = tensors.handed_back - self._handed_back_before
        return "\n".join(
            _section("Fused", (f"{kind}: {count} x {name}" for (name, kind), count in fused))
            + _section("Left", _with_reasons(self._left))
            + (_section("Calls handed back since", _with_reasons(since)) if since else [])
        )


def _with_reasons(counts: Counter[tuple[str, str]]) -> Iterable[str]:
    return (f"{count} x {name}: {reason}" for (name, reason), count in counts.items())


def _section(title: str, rows: Iterable[str]) -> list[str]:
    lines = [f"  {row}" for row in rows]
    return [f"{title}:", *lines] if lines else [f"{title}: nothing"]


@untraced
def fuse(model: nn.Module, *, logits: bool = True) -> Fusion:
    """Run the model's norms, rotary embeddings, activations, experts and loss on our kernels.

    A transformers model gets tilewave's attention too. Layers are recognised by what they compute,
    and any other is left to its own code, as is a call that the kernels don't take. Parameters,
    hooks, outputs and other models stay as they are.

    It takes effect at once. `with tilewave.fuse(model):` undoes it when the block ends. Print the
    result to see what is fused, and what is left and why.

    With `logits=False`, a transformers model's training steps that have labels never hold all the
    logits: see `linear_cross_entropy`. Any use of the logits that such a step returns is an error.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse: model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(logits, bool):
        raise TypeError(f"fuse: logits must be True or False, got {logits!r}")
    PART.check()
    if lack := build.lack():
        return Fusion([Findings(left=[(type(model).__name__, lack)])])
    findings = [survey(module) for module in model.modules()]
    if not logits:
        heads = [each for module in model.modules() for each in survey_logits(module)]
        reason = "its logits, since no part of it calls the `loss_function` of transformers"
        findings += heads or [Findings(left=[(type(model).__name__, reason)])]
    return Fusion(findings)


def fuse_every_model() -> None:
    """Fuse each module as it becomes part of another. It takes effect only on a Hopper GPU."""
    PART.check()
    seen: WeakSet[nn.Module] = WeakSet()

    @outside_dynamo
    def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if torch.compiler.is_compiling():
            return
        new = [each for each in (() if child is None else child.modules()) if each not in seen]
        seen.update(new)
        findings = [survey(each) for each in new]
        # The outermost module is part of no other, and its constructor is still running.
        if parent not in seen:
            findings.append(survey(parent, is_complete=False))
        for each in findings:
            for site in each.sites:
                site.is_automatic = True

    if not build.lack():
        register_module_module_registration_hook(on_registration)
