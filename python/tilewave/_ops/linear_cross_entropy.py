"""`tilewave.linear_cross_entropy`: a head and its loss, a chunk of rows at a time.

A sum or a mean has one incoming gradient, which only scales the others. So its forward pass makes
those too, from the logits that it has just computed. A loss for each row computes them again.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewave._fuse import tensors
from tilewave._library import has_kernels, ops
from tilewave._untraced import untraced

# Each chunk reads and writes all of the weight's float32 gradient, so it needs many rows.
_ROWS_WITH_A_SUM = 4096
_ROWS = 2048
# Probabilities are multiplied by this before they are rounded to float16, where most are too small.
_FLOAT16_GAIN = 2.0**14


@dataclass
class _Head:
    """The inputs, in the dtype of the products."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    ignore_index: int
    softcap: float

    def run(self, grad_losses: Tensor | None, wanted: tuple[bool, ...]) -> list[Any]:
        """Each row's loss, then the wanted gradients of x, the weight and the bias, in float32."""
        x, vocabulary = self.x, len(self.weight)
        wide = torch.promote_types(x.dtype, torch.float32)
        # cuBLAS is several times slower unless rows are aligned. The padding's logits stay 0.
        padding = -vocabulary % 8
        weight = F.pad(self.weight, (0, 0, 0, padding)) if padding else self.weight
        bias = None if self.bias is None else F.pad(self.bias, (0, padding))
        losses = x.new_empty(len(x), dtype=wide)
        grad_x = x.new_empty(x.shape, dtype=wide) if wanted[0] else None
        grad_weight = x.new_empty(weight.shape, dtype=wide) if wanted[1] else None
        grad_bias = x.new_zeros(len(weight), dtype=wide) if wanted[2] else None

        chunks = max(math.ceil(len(x) / (_ROWS_WITH_A_SUM if wanted[1] else _ROWS)), 1)
        size = max(math.ceil(len(x) / (128 * chunks)), 1) * 128
        for first in range(0, max(len(x), 1), size):
            rows = slice(first, first + size)
            logits = F.linear(x[rows], weight, bias)
            grads = None if grad_losses is None else grad_losses[rows]
            losses[rows] = self._losses(logits[:, :vocabulary], self.labels[rows], grads)
            if grad_x is not None:
                _multiply(logits, weight, grad_x[rows], adds=False)
            if grad_weight is not None:
                _multiply(logits.T, x[rows], grad_weight, adds=first > 0)
            if grad_bias is not None:
                _multiply(x.new_ones(1, len(logits)), logits, grad_bias[None], adds=True)
            del logits  # Before the next are made.
        return [
            losses,
            grad_x,
            *(g if g is None else g[:vocabulary] for g in (grad_weight, grad_bias)),
        ]

    def _losses(self, logits: Tensor, labels: Tensor, grads: Tensor | None) -> Tensor:
        """With `grads`, the logits become their own gradient."""
        options = self.ignore_index, self.softcap
        if _is_served(self) and len(logits):
            served: Tensor = ops._cross_entropy_in_place.default(logits, labels, grads, *options)
            return served
        with torch.inference_mode(False), torch.enable_grad():
            leaf = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
            leaf.requires_grad_(grads is not None)
            capped = (leaf / self.softcap).tanh() * self.softcap if self.softcap else leaf
            losses = F.cross_entropy(capped, labels, ignore_index=options[0], reduction="none")
        if grads is not None:
            logits.copy_(torch.autograd.grad(losses, leaf, grads)[0])
        return losses.detach()


def _is_served(head: _Head) -> bool:
    signature = tensors.Signature(head.x.dtype, head.x.device, 2, len(head.weight))
    return has_kernels and head.x.is_cuda and not tensors.why_refused(signature)


def _multiply(left: Tensor, right: Tensor, out: Tensor, adds: bool) -> None:
    if left.is_cuda and left.dtype != out.dtype and left.numel():
        torch.addmm(out, left, right, out.dtype, beta=int(adds), out=out)
    else:
        torch.addmm(out, left.to(out.dtype), right.to(out.dtype), beta=int(adds), out=out)


class _Loss(torch.autograd.Function):
    """The inputs are as the caller gave them, so that under autocast gradients stay in float32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, head: _Head, *options: Any
    ) -> Tensor:
        ctx.reduction, is_training = options
        ctx.set_materialize_grads(False)
        ctx.dtypes = [None if each is None else each.dtype for each in (x, weight, bias)]
        ctx.gain = _FLOAT16_GAIN if head.x.dtype is torch.float16 else 1.0
        wanted = tuple(is_training and each for each in ctx.needs_input_grad[:3])
        if ctx.reduction == "none":
            ctx.options = head.ignore_index, head.softcap
            ctx.save_for_backward(head.x, head.weight, head.bias, head.labels)
            losses: Tensor = head.run(None, (False,) * 3)[0]
            return losses

        wide = torch.promote_types(head.x.dtype, torch.float32)
        gains = head.x.new_full((len(x),), ctx.gain, dtype=wide) if any(wanted) else None
        losses, *grads = head.run(gains, wanted)
        count = (head.labels != head.ignore_index).sum() if ctx.reduction == "mean" else None
        ctx.save_for_backward(count, *grads)
        total: Tensor = losses.sum()
        return total if count is None else total / count

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            raise RuntimeError("linear_cross_entropy has no second derivative: create_graph is set")
        if ctx.reduction == "none":
            head = _Head(*ctx.saved_tensors, *ctx.options)
            with torch.autocast(grad.device.type, enabled=False):
                _, *grads = head.run(grad.contiguous(), ctx.needs_input_grad[:3])
            scale = grad.new_ones(())
        else:
            count, *grads = ctx.saved_tensors
            scale = grad / (ctx.gain if count is None else ctx.gain * count.clamp_min(1))
        results = (
            None if g is None else torch.mul(g, scale, out=torch.empty_like(g, dtype=dtype))
            for g, dtype in zip(grads, ctx.dtypes, strict=True)
        )
        return *results, None, None, None


@untraced
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), labels)`, without holding all the logits.

    It holds those of at most 4,096 rows, and sums the weight's gradient in float32. It follows
    autocast. It has no second derivative, does not run under `torch.func`, and breaks a compiled
    graph.

    Args:
        x: [..., width].
        weight: [vocabulary, width].
        labels: int64 [...], each that of its own row of `x`: shift them first.
        bias: [vocabulary].
        reduction: "mean" divides by the number of labels that are not ignored. "none" gives
            [...], and takes a third more time in training.
        ignore_index: a row with this label has a loss and a gradient of 0.
        softcap: turns each logit z into `softcap * tanh(z / softcap)`.

    Raises:
        ValueError: if the arguments have wrong types or do not fit together.
    """
    given = {"x": x, "weight": weight, "labels": labels} | ({} if bias is None else {"bias": bias})
    for name, tensor in given.items():
        if not tensors.is_ordinary(tensor):
            _refuse(f"{name} is a {type(tensor).__name__}, but must be a plain, dense tensor")
        if tensor.device != x.device:
            _refuse(f"{name} is on {tensor.device}, but x is on {x.device}")
    if x.is_meta:
        _refuse("x is on the meta device, but must have values")
    _check_sizes(x, weight, labels, bias)
    if reduction not in ("mean", "sum", "none"):
        _refuse(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if type(ignore_index) is not int:
        _refuse(f"ignore_index is {ignore_index!r}, but must be an int")
    if softcap is not None and not (
        isinstance(softcap, int | float) and softcap is not True and 0 < softcap < math.inf
    ):
        _refuse(f"softcap is {softcap!r}, but must be a positive number or None")

    device, rows = x.device.type, x.reshape(labels.numel(), x.size(-1))
    narrow = [None if each is None else _as_autocast_has_it(each) for each in (rows, weight, bias)]
    if (
        len(dtypes := {each.dtype for each in narrow if each is not None}) > 1
        or not x.is_floating_point()
    ):
        _refuse(f"x, weight and bias have {sorted(map(str, dtypes))}, but need one floating dtype")
    head = _Head(*narrow, labels.flatten(), ignore_index, softcap or 0.0)  # type: ignore[arg-type, call-arg]
    ops._count("layers.served" if _is_served(head) else "layers.handed_back")
    with torch.autocast(device, enabled=False):
        loss: Tensor = _Loss.apply(rows, weight, bias, head, reduction, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return loss.view(labels.shape) if reduction == "none" else loss


def _as_autocast_has_it(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype in tensors.DTYPES
    return tensor.detach().to(torch.get_autocast_dtype(device) if is_cast else tensor.dtype)


def _check_sizes(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or not weight.numel():
        _refuse(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, but they must be "
            "[..., width] and [vocabulary, width], and the weight not empty"
        )
    if labels.dtype is not torch.int64 or labels.shape != x.shape[:-1]:
        _refuse(
            f"labels is {labels.dtype} {list(labels.shape)}, but must be torch.int64 "
            f"{list(x.shape[:-1])}, one for each row of x"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        _refuse(f"bias has shape {list(bias.shape)}, but must have [{len(weight)}]")


def _refuse(reason: str) -> None:
    raise ValueError(f"linear_cross_entropy: {reason}")
