"""`tilewave.attention` by its definition, and the accuracy that its results are held to.

A packed call is taken as a batch of one, in which no query sees the keys of another sequence.
Results are dicts: "out", "lse", and "grad_q" and so on for each input that has a gradient.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

import tilewave
from reference import (
    allowed_ratio,
    describe,
    float32_standard,
    is_learned,
    rounding_floor,
    with_heads_of,
)


@dataclass(frozen=True)
class Call:
    """The arguments of a call, and the gradients of its results. None leaves a result unused."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor | None
    grad_lse: torch.Tensor | None
    options: dict

    @property
    def is_packed(self):
        return self.options.get("cu_seqlens_q") is not None

    @property
    def scale(self):
        scale = self.options.get("scale")
        return self.q.size(-1) ** -0.5 if scale is None else scale

    def batched(self, tensor):
        """A tensor of this call, with its dimensions as a dense call has them."""
        if tensor is None or not self.is_packed:
            return tensor
        return tensor[None] if tensor.dim() == 2 else tensor.transpose(0, 1)[None]

    def run(self, function=None, before_each_pass=lambda: None):
        """The results of both passes. Inputs keep their strides."""
        leaves = {name: getattr(self, name).detach().requires_grad_() for name in "qkv"}
        before_each_pass()
        returned = (function or tilewave.attention)(*leaves.values(), **self.options)
        out, lse = returned if self.options.get("return_lse") else (returned, None)
        leaves |= {name: x for name, x in self.options.items() if getattr(x, "requires_grad", 0)}
        before_each_pass()
        return with_gradients(out, lse, self.grad_out, self.grad_lse, leaves)


def with_gradients(out, lse, grad_out, grad_lse, leaves):
    used = [(t, grad.to(t)) for t, grad in ((out, grad_out), (lse, grad_lse)) if grad is not None]
    outputs, grad_outputs = zip(*used, strict=True)
    grads = torch.autograd.grad(outputs, [*leaves.values()], grad_outputs, materialize_grads=True)
    results = {"out": out.detach()} | ({} if lse is None else {"lse": lse.detach()})
    return results | {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def band(q_len, kv_len, causal=False, window=None, align="top_left", device="cpu", **_):
    """Which keys each query of one sequence sees."""
    left, right = window or (None, None)
    diagonal = torch.arange(q_len, device=device)[:, None]
    if align == "bottom_right":
        diagonal = diagonal + kv_len - q_len
    ahead = torch.arange(kv_len, device=device) - diagonal
    visible = torch.ones_like(ahead, dtype=torch.bool)
    if left is not None:
        visible &= -ahead <= left
    if causal or right is not None:
        visible &= ahead <= (0 if causal else right)
    return visible


def visibility(call):
    """Which keys each query sees, masks apart, and which queries are in a sequence."""
    q_len, kv_len = call.batched(call.q).size(2), call.batched(call.k).size(2)
    device, options = call.q.device, call.options
    is_inside = torch.full((q_len, 1), not call.is_packed, device=device)
    if not call.is_packed:
        return band(q_len, kv_len, device=device, **options), is_inside

    queries = options["cu_seqlens_q"].tolist()
    keys = options.get("cu_seqlens_k", options["cu_seqlens_q"]).tolist()
    visible = torch.zeros(q_len, kv_len, dtype=torch.bool, device=device)
    for top, bottom, first, end in zip(queries, queries[1:], keys, keys[1:], strict=False):
        visible[top:bottom, first:end] = band(bottom - top, end - first, device=device, **options)
    is_inside[queries[0] : queries[-1]] = True
    return visible, is_inside


class Definition:
    """One call in plain operators. `kept` says which weights remain after dropout."""

    def __init__(self, call, kept=None):
        self.call, self.kept = call, kept
        self.dropout_p = call.options.get("dropout_p", 0.0)
        self.visible, self.is_inside = visibility(call)
        self.mask, self.sinks = call.options.get("mask"), call.options.get("sinks")
        if self.mask is not None and self.mask.dtype == torch.bool:
            self.visible, self.mask = self.visible & self.mask, None

        self.sees = self.visible.any(dim=-1, keepdim=True)
        self.is_seen = self.visible.flatten(end_dim=-2).any(dim=0)[:, None]
        q, k, v = (call.batched(t).detach() for t in (call.q, call.k, call.v))
        if call.is_packed:  # Tokens in no sequence may hold NaN, and must not enter a product.
            q, k, v = q.where(self.sees, 0), k.where(self.is_seen, 0), v.where(self.is_seen, 0)
        self.q, self.k, self.v = q, k, v
        self.grad_out = q.new_zeros(*q.shape[:3], v.size(3))
        if call.grad_out is not None:
            self.grad_out = call.batched(call.grad_out).where(self.is_inside, 0)

    def inputs(self, dtype):
        """A mask and the sinks have an element for each place where they are used."""
        inputs = {"q": self.q.to(dtype), "k": self.k.to(dtype), "v": self.v.to(dtype)}
        sinks = self.q.new_tensor([-math.inf]) if self.sinks is None else self.sinks
        inputs["sinks"] = sinks.to(dtype)[:, None, None].expand(*self.q.shape[:3], 1)
        if self.mask is not None:
            mask = self.mask.to(torch.promote_types(dtype, self.mask.dtype))
            inputs["mask"] = mask.expand(*self.q.shape[:3], self.k.size(2))
        return {name: tensor.detach().contiguous() for name, tensor in inputs.items()}

    def logits(self, q, k, sinks, mask=None, **_):
        """The sink is the last in each row."""
        logits = q @ with_heads_of(q, k).mT * self.call.scale
        if softcap := self.call.options.get("softcap"):
            logits = softcap * torch.tanh(logits / softcap)
        if mask is not None:
            logits = logits + mask
        parts = logits.where(self.visible, -math.inf), sinks.where(self.is_inside, -math.inf)
        return torch.cat(parts, dim=-1)

    def results(self, dtype, avoid_overflow=False):
        """With `avoid_overflow`, logits are float32 until their row's largest is subtracted."""
        inputs = self.inputs(dtype)
        learned = [name for name in ("sinks", "mask") if is_learned(getattr(self, name))]
        leaves = {name: inputs[name].requires_grad_() for name in [*"qkv", *learned]}

        logits = self.logits(**{n: t.float() if avoid_overflow else t for n, t in inputs.items()})
        is_empty = logits.isneginf().all(dim=-1, keepdim=True)
        logits = logits.masked_fill(is_empty, 0)
        largest = logits.detach().amax(dim=-1, keepdim=True)
        shifted = (logits - largest).to(dtype)
        lse = (largest + shifted.logsumexp(dim=-1, keepdim=True)).masked_fill(is_empty, -math.inf)
        weights = (shifted if avoid_overflow else logits).softmax(dim=-1).to(dtype)
        weights = weights.masked_fill(is_empty, 0)[..., :-1]
        if self.dropout_p:
            weights = weights * self.kept / (1 - self.dropout_p)
        out = weights @ with_heads_of(self.q, inputs["v"])
        grad_lse = self.call.batched(self.call.grad_lse)
        return with_gradients(out, lse[..., 0], self.grad_out, grad_lse, leaves)


def differences(result, exact):
    """Equal infinities differ by 0."""
    return (result.double() - exact).where(result != exact, 0)


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def error_of_sum(errors, exact, like):
    """A sum can come out right by luck. Its sources of error, added in quadrature, say how large
    its error is on average: the terms, each level of a pairwise float32 sum, and the last rounding.
    """

    def total(terms):
        return terms.sum_to_size(like.shape)

    levels = math.log2(max(1, exact.numel() / like.numel()))
    summing = total(exact.square()) * levels * torch.finfo(torch.float32).eps ** 2 / 12
    # Terms of one sign make partial sums as large as the whole, and those round by a step in all.
    summing += total(exact).square() * torch.finfo(torch.float32).eps ** 2
    rounding = total(exact).square() * torch.finfo(like.dtype).eps ** 2 / 12
    typical = (total(errors.square()) + summing + rounding).sqrt()
    return max(largest(typical), largest(total(errors)))


def fused_float32_differences(definition):
    """The errors of PyTorch's float32 kernel in a call that has the same weights.

    It has none of the options, so a bias makes up the logits and one more key is the sink.
    """
    inputs = definition.inputs(torch.float64)
    q, scale, kv_len = inputs["q"], definition.call.scale, inputs["k"].size(2)
    more_keys = 16 - kv_len % 16  # It needs aligned rows, and zeros change no product.
    k, v = (pad(with_heads_of(q, inputs[name]), (0, 0, 0, more_keys)) for name in "kv")
    logits = pad(definition.logits(**inputs), (0, more_keys - 1), value=-math.inf)
    is_empty = logits.isneginf().all(dim=-1, keepdim=True)
    bias = (logits - q @ k.mT * scale).masked_fill(is_empty, 0).float()
    q, k, v, grad_out = (
        pad(t, (0, -t.size(3) % 8)).float().contiguous()
        for t in (q, k, v, definition.grad_out.masked_fill(is_empty, 0))
    )

    def plain(q, k, v, bias):
        logits = q @ k.mT * scale + bias
        return logits.softmax(dim=-1) @ v, logits.logsumexp(dim=-1)

    def fused(q, k, v, bias):
        op = torch.ops.aten._scaled_dot_product_efficient_attention
        out, lse, *_ = op(q, k, v, bias, True, scale=scale)
        return out, lse[..., : q.size(2)]

    def run(function, dtype):
        leaves = {"q": q, "k": k, "v": v, "mask": bias}
        leaves = {name: t.to(dtype).detach().requires_grad_() for name, t in leaves.items()}
        return with_gradients(*function(*leaves.values()), grad_out, None, leaves)

    with tilewave.disable():
        exact, theirs = run(plain, torch.float64), run(fused, torch.float32)
    errors = {name: differences(theirs[name], exact[name]) for name in exact}
    errors["grad_sinks"] = errors["grad_mask"][..., kv_len : kv_len + 1]
    errors["grad_mask"] = errors["grad_mask"][..., :kv_len]
    for name in ("grad_k", "grad_v"):
        errors[name] = errors[name].unflatten(1, (inputs["k"].size(1), -1)).sum(2)[:, :, :kv_len]
    # It cannot be told what to drop. Dropout scales the errors as it scales the weights.
    return {name: error / (1 - definition.dropout_p) for name, error in errors.items()}


def exact_results_and_pytorchs_errors(definition):
    """Each result in float64, and the largest error that PyTorch makes in it."""
    dtype = definition.q.dtype
    exact, plain = definition.results(torch.float64), definition.results(dtype)
    # Logits that overflow downwards would pass for hidden keys.
    if dtype == torch.float16 and not differences(plain["lse"], exact["lse"]).isfinite().all():
        plain = definition.results(dtype, avoid_overflow=True)
    sums = {}
    if is_learned(definition.mask):
        sums["grad_mask"] = definition.mask
    if is_learned(definition.sinks):
        sums["grad_sinks"] = definition.sinks[:, None, None]

    def size(name, errors):
        return error_of_sum(errors, exact[name], sums[name]) if name in sums else largest(errors)

    errors = {name: size(name, differences(plain[name], exact[name])) for name in exact}
    if dtype == torch.float32 and definition.q.is_cuda and definition.visible.any():
        assert not torch.backends.cuda.matmul.allow_tf32
        fused = fused_float32_differences(definition)
        errors = {n: float32_standard(own, size(n, fused[n])) for n, own in errors.items()}
    # The largest lse has the largest error, so few rows decide it. One step of float32 is no luck.
    step = torch.finfo(torch.float32).eps * largest(exact["lse"].nan_to_num(neginf=0))
    errors["lse"] = max(errors["lse"], step)
    return exact | {n: exact[n].sum_to_size(like.shape) for n, like in sums.items()}, errors


def expected_form(call, name):
    """The shape and the dtype of a result."""
    rows, dtype = call.q.shape[:-1], call.q.dtype
    if name == "out":
        return (*rows, call.v.size(-1)), dtype
    if name == "lse":
        return (*(rows[::-1] if call.is_packed else rows),), torch.promote_types(dtype, torch.float)
    name = name.removeprefix("grad_")
    tensor = call.options[name] if name in call.options else getattr(call, name)
    return (*tensor.shape,), tensor.dtype


def inaccuracies(results, call, kept=None):
    """A line for each result whose error against float64 is too large beside PyTorch's."""
    definition = Definition(call, kept)
    exact, pytorchs = exact_results_and_pytorchs_errors(definition)
    sees, is_seen = definition.sees, definition.is_seen
    is_used = {"out": sees, "grad_q": sees, "grad_k": is_seen, "grad_v": is_seen}

    lines = []
    for name, result in results.items():
        assert ((*result.shape,), result.dtype) == expected_form(call, name), name
        assert math.isfinite(pytorchs[name]), f"{name}: the reference is not finite"
        result = result.detach() if name in ("grad_mask", "grad_sinks") else call.batched(result)
        expected = exact[name].reshape(result.shape)
        limit = allowed_ratio(name) * pytorchs[name]
        if limit == 0 and definition.visible.any():
            limit = rounding_floor(definition.q, definition.k, definition.grad_out, call.scale)
        errors = differences(result, expected).abs()
        wrong = ~(errors <= limit)
        if name in is_used:
            wrong |= ~is_used[name] & (result != 0)
        if wrong.any():
            heading = (
                f"{name}: PyTorch's error {pytorchs[name]:.3g}, limit {limit:.3g}, 0 if unseen"
            )
            lines.append(f"{heading}; {describe(wrong, errors, result, expected)}")
    return lines


def assert_accurate(results, call, kept=None):
    __tracebackhide__ = True
    lines = inaccuracies(results, call, kept)
    assert not lines, "\n".join(lines)
