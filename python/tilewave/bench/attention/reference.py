"""Checks a contender's output and gradients before it is timed."""

import math
from collections.abc import Sequence

import torch

from tilewave.bench.failures import WrongResultError
from tilewave.bench.workloads import Inputs

_NAMES = ("out", "dq", "dk", "dv", "dsinks")
_SCORES_AT_ONCE = 2**26
_TOLERANCE_EPS = 4  # Rounding to 16 bits leaves an error of less than one machine epsilon.
# In float32 the rounding of long sums shows. A single TF32 product is several times further off.
_FLOAT32_TOLERANCE = 5e-5
_SMALLEST_SCALE = 1e-2  # With a single key dq and dk are zero, and have no relative error.


class Reference:
    """Plain attention in a wider dtype for the first, middle and last (batch, KV head) pair.

    Pairs are independent problems, so three of them are checked in full at little cost. With
    dropout, `kept` says which weights survive, as (batch, heads, q_len, kv_len). Sinks need a batch
    of one, and their gradient is the last of the results. So is that of a learned bias, which is
    checked for the heads of the first pair, over the whole batch.
    """

    def __init__(self, inputs: Inputs, kept: torch.Tensor | None = None) -> None:
        batch, self._kv_heads = inputs.k.shape[:2]
        if inputs.q.dtype == torch.float32:
            self._dtype, self._limit = torch.float64, _FLOAT32_TOLERANCE
        else:
            self._dtype = torch.float32
            self._limit = _TOLERANCE_EPS * torch.finfo(inputs.q.dtype).eps
        last = batch * self._kv_heads - 1
        sinks = inputs.options.sinks
        self._expected = {
            pair: _plain_attention(
                inputs._replace(
                    q=self._select(inputs.q, pair),
                    k=self._select(inputs.k, pair),
                    v=self._select(inputs.v, pair),
                    grad_out=self._select(inputs.grad_out, pair),
                    mask=self._select_mask(inputs, pair),
                    options=inputs.options._replace(
                        sinks=None if sinks is None else self._select(sinks, pair)
                    ),
                ),
                None if kept is None else self._select(kept, pair),
            )
            for pair in sorted({0, last // 2, last})
        }
        is_learned = inputs.mask is not None and inputs.mask.requires_grad
        self._grad_bias = self._first_bias_gradient(inputs) if is_learned else None

    def check(self, results: Sequence[torch.Tensor]) -> float:
        """The largest relative RMS error in (out, dq, dk, dv) or (out). Raises if one is wrong."""
        errors = []
        for index, (name, result) in enumerate(zip(_NAMES, results, strict=False)):
            expected = {pair: each[index:] for pair, each in self._expected.items()}
            if index == 4 and self._grad_bias is not None:
                name, expected = "dbias", {0: [self._grad_bias]}
            if not result.isfinite().all():
                raise WrongResultError(f"{name} is not finite")
            error = max(
                _rms(self._select(result, pair) - own) / max(_rms(own), _SMALLEST_SCALE)
                for pair, (own, *_) in expected.items()
            )
            if error > self._limit:
                raise WrongResultError(
                    f"{name} has a relative error of {error:.2g}; the limit is {self._limit:.2g}"
                )
            errors.append(error)
        return max(errors)

    def _select(self, tensor: torch.Tensor, pair: int) -> torch.Tensor:
        """The heads of `tensor` that belong to a pair, without the batch, in the wider dtype."""
        batch, kv_head = divmod(pair, self._kv_heads)
        heads = tensor if tensor.dim() == 1 else tensor[batch]
        return heads.detach().chunk(self._kv_heads)[kv_head].to(self._dtype)

    def _select_mask(self, inputs: Inputs, pair: int) -> torch.Tensor | None:
        if inputs.mask is None:
            return None
        batch, kv_head = divmod(pair, self._kv_heads)
        mask = inputs.mask.detach().expand(*inputs.q.shape[:2], -1, -1)
        return mask[batch].chunk(self._kv_heads)[kv_head]

    def _first_bias_gradient(self, inputs: Inputs) -> torch.Tensor:
        assert inputs.mask is not None
        q, k, v, grad_out, bias = (
            each.detach().chunk(self._kv_heads, dim=1)[0].to(self._dtype)
            for each in (*inputs[:4], inputs.mask)
        )
        scores = q @ k.mT / math.sqrt(q.shape[3]) + bias.requires_grad_()
        return torch.autograd.grad((scores.softmax(dim=-1) @ v * grad_out).sum(), bias)[0][0]


def _rms(tensor: torch.Tensor) -> float:
    return math.sqrt(tensor.square().mean().item())


def _weights(inputs: Inputs, rows: torch.Tensor) -> torch.Tensor:
    """The softmax of some rows."""
    q, k, _, _, causal, mask, _, (starts, _, window, softcap, sinks) = inputs
    keys = torch.arange(k.shape[1], device=q.device)
    scores: torch.Tensor = (q[:, rows] / math.sqrt(q.shape[2])) @ k.mT
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if causal:
        scores = scores.masked_fill(keys > rows[:, None], -math.inf)
    if window:
        scores = scores.masked_fill(keys <= rows[:, None] - window, -math.inf)
    if starts is not None:
        sequence = (keys[:, None] >= starts).sum(dim=1)
        scores = scores.masked_fill(sequence != sequence[rows, None], -math.inf)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask[:, rows], -math.inf)
    elif mask is not None:
        scores = scores + mask[:, rows]
    if sinks is None:
        return scores.softmax(dim=-1)
    column = sinks[:, None, None].expand(-1, len(rows), 1)
    return torch.cat([scores, column], dim=-1).softmax(dim=-1)[..., :-1]


def _plain_attention(inputs: Inputs, kept: torch.Tensor | None) -> list[torch.Tensor]:
    """The results for one KV head, some rows at a time so that long sequences fit."""
    q, k, v, grad_out = inputs[:4]
    heads, q_len, _ = q.shape
    kv_len = k.shape[1]
    leaves = [tensor.requires_grad_() for tensor in inputs.leaves]
    out = torch.empty_like(grad_out)
    totals = [torch.zeros_like(leaf) for leaf in leaves]

    rows_at_once = max(1, _SCORES_AT_ONCE // (heads * kv_len))
    for rows in torch.split(torch.arange(q_len, device=q.device), rows_at_once):
        weights = _weights(inputs, rows)
        if kept is not None:
            weights = weights * kept[:, rows] / (1 - inputs.dropout)
        part = weights @ v
        out[:, rows] = part.detach()
        # Through a sum, since cuBLAS warns if it is the first thing that autograd's thread runs.
        gradients = torch.autograd.grad((part * grad_out[:, rows]).sum(), leaves)
        for total, gradient in zip(totals, gradients, strict=True):
            total.add_(gradient)
    return [out, *totals]
