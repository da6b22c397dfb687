"""`fuse(model, logits=False)`: in a training step, the head waits for the loss and runs with it.

The head gives a `Logits`, which is no tensor. It notes the casts, views, factors and soft cap that
a model applies before its loss. Anything else that the model does computes the real logits. Once
the model has returned, its weights may change, so every use is an error.
"""

import operator
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewave._fuse import tensors
from tilewave._fuse.functions import is_torchs_own
from tilewave._internals.attention import tree_map_only, version_of
from tilewave._internals.fuse import is_bare
from tilewave._ops.linear_cross_entropy import linear_cross_entropy

_EXPIRED = (
    "These logits were never computed: under tilewave.fuse(model, logits=False), a training step "
    "that has labels gives only its loss. Leave that option out, or call the model under no_grad."
)


class _Step(threading.local):
    head: nn.Module | None = None  # That of the model which this thread is running.
    calls: "list[_HeadCall]"


step = _Step()


@dataclass
class _HeadCall:
    inputs: tuple[Any, ...]  # x, the weight and the bias. They are dropped when the step ends.
    autocast: torch.dtype | None
    versions: list[int]
    results: "list[Logits]" = field(default_factory=list)  # And what the model has made of them.

    def end(self) -> None:
        self.inputs = ()
        while self.results:
            self.results.pop().real = None

    def checked_inputs(self) -> tuple[Any, ...]:
        if not self.inputs:
            raise RuntimeError(_EXPIRED)
        if self.versions != list(map(version_of, self.inputs)):
            raise RuntimeError(
                "The model changed its head's input or weight in place before it took the loss, "
                "so it cannot run under tilewave.fuse(model, logits=False)."
            )
        return self.inputs

    def as_it_was(self) -> torch.autocast:
        device = self.inputs[0].device.type
        return torch.autocast(device, self.autocast, enabled=self.autocast is not None)


@dataclass(frozen=True)
class _Form:
    """factor * (x @ weight.T + bias), or with `inner`, factor * tanh(inner * (...))."""

    shape: torch.Size
    dtype: torch.dtype
    factor: float = 1.0
    inner: float | None = None


class Logits:
    """It is no dataclass, whose fields FSDP would search for tensors."""

    def __init__(self, call: _HeadCall, form: _Form, compute: Callable[[], Tensor]) -> None:
        """`compute` takes the model's own steps."""
        self._call, self._form, self.compute = call, form, compute
        self.shape, self.dtype, self.device = form.shape, form.dtype, call.inputs[0].device
        self.real: Tensor | None = None
        call.results.append(self)

    def __repr__(self) -> str:
        return f"<logits of shape {list(self.shape)} that were not computed>"

    def _made_real(self) -> Tensor:
        if self.real is None:
            self._call.checked_inputs()
            # All at once, before the model changes one in place, and as when they were put off.
            with torch.inference_mode(False), torch.enable_grad():
                for each in self._call.results:
                    each.real = each.compute()
        assert self.real is not None
        return self.real

    def _then(self, function: Callable[[Tensor], Tensor], **changes: Any) -> Any:
        if self.real is not None or not torch.is_grad_enabled():
            return function(self._made_real())
        self._call.checked_inputs()
        form = replace(self._form, **changes)
        return Logits(self._call, form, lambda: function(self._made_real()))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> Any:
        if not self._call.inputs:  # accelerate widens every output, used or not.
            return self
        return self._then(Tensor.float, dtype=torch.float32)

    def contiguous(self) -> Any:
        return self._then(Tensor.contiguous)

    def view(self, *shape: Any) -> Any:
        rows = torch.Size((self.shape[:-1].numel(), self.shape[-1]))
        if shape == (-1, self.shape[-1]):
            return self._then(lambda real: real.reshape(rows), shape=rows)
        return self._made_real().view(*shape)

    def __mul__(self, other: Any) -> Any:
        if type(other) not in (int, float) or not other > 0:
            return self._made_real() * _real(other)
        return self._then(lambda real: real * other, factor=self._form.factor * other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if type(other) not in (int, float) or not other > 0:
            return self._made_real() / _real(other)
        return self._then(lambda real: real / other, factor=self._form.factor / other)

    def __len__(self) -> int:
        return len(self._made_real())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._made_real().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._made_real(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and type(first := args[0]) is cls and first.real is None:
            if function is torch.tanh and first._form.inner is None and not kwargs:
                return first._then(torch.tanh, factor=1.0, inner=first._form.factor)
            is_loss = function is F.cross_entropy and is_torchs_own(function)
            if is_loss and (loss := first._loss(*args[1:], **kwargs)) is not None:
                return loss
        return function(*_real(args), **_real(kwargs))

    def _loss(self, labels: Any, *, reduction: str, ignore_index: int, **others: Any) -> Any:
        x, weight, bias = self._call.checked_inputs()
        if (
            any(isinstance(value, Tensor) or value for value in others.values())
            or self.dtype is not torch.float32
            or len(self.shape) != 2
            or type(labels) is not Tensor
            or (labels.dtype, labels.shape) != (torch.int64, self.shape[:1])
        ):
            return None
        # cap * tanh(inner * z) is a soft cap on cap * inner * z.
        scale = self._form.factor * (self._form.inner or 1.0)
        if abs(scale - 1) > 1e-12:
            x, bias = x * scale, None if bias is None else bias * scale
        options: dict[str, Any] = {"reduction": reduction, "ignore_index": ignore_index}
        options["softcap"] = self._form.factor if self._form.inner else None
        with self._call.as_it_was():
            return linear_cross_entropy(x.flatten(0, -2), weight, labels, bias, **options)


def _real(tree: Any) -> Any:
    return tree_map_only(Logits, Logits._made_real, tree)


def _on_real_logits(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: function(*_real(args[::-1] if is_reflected else args))


for _name in "add sub pow matmul truediv".split():  # noqa: SIM905
    setattr(Logits, f"__r{_name}__", _on_real_logits(getattr(operator, _name), is_reflected=True))
for _name in "add sub pow matmul neg abs getitem setitem lt le gt ge eq ne".split():  # noqa: SIM905
    setattr(Logits, f"__{_name}__", _on_real_logits(getattr(operator, _name)))


def defer(head: nn.Linear, x: Any, linear: Callable[..., Tensor]) -> Logits | None:
    """For a call of `step.head`. None if it must be computed now."""
    inputs = x, head.weight, head.bias
    given = [each for each in inputs if each is not None]
    if not torch.is_grad_enabled():
        return None
    if not (is_bare(head) and all(map(tensors.is_ordinary, given)) and x.dim() >= 2):
        tensors.count_handed_back("logits", f"a head with a hook, or {tensors.NOT_PLAIN}")
        return None
    device = x.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    call = _HeadCall(inputs, autocast, list(map(version_of, inputs)))
    step.calls.append(call)

    def compute() -> Tensor:
        tensors.count_handed_back("logits", "the model does more with them than take the loss")
        with call.as_it_was():
            return linear(*call.checked_inputs())

    shape = torch.Size((*x.shape[:-1], len(head.weight)))
    return Logits(call, _Form(shape, autocast or x.dtype), compute)


def run_without_logits(
    forward: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if kwargs.get("labels") is None or not torch.is_grad_enabled() or step.head is not None:
        return forward(model, *args, **kwargs)
    step.head, step.calls = model.get_output_embeddings(), []
    try:
        return forward(model, *args, **kwargs)
    finally:
        step.head = None
        while step.calls:
            step.calls.pop().end()
