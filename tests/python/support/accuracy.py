"""The rule of accuracy: against float64, a result may err by a few times what PyTorch's does.

Results are dicts, as `Call.run` gives them, or sequences in the order of `NAMES`.
"""

import math
from functools import partial

import torch

from calls import is_learned
from fused_float32 import fused_differences
from reference import (
    differences,
    exact_results,
    mask_of,
    plain_attention,
    spelt_out,
    used_tokens,
    visibility,
)

NAMES = ("out", "grad_q", "grad_k", "grad_v", "grad_mask")
FLOAT32_STEP = torch.finfo(torch.float32).eps


def allowed_ratio(name):
    """Of a result's error to PyTorch's."""
    return 3 if name.startswith("grad") else 2


def by_name(results):
    """In a sequence, None skips a result."""
    if isinstance(results, dict):
        return results
    return {NAMES[index]: t for index, t in enumerate(results) if t is not None}


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def error_of_sum(errors, exact, like, summed=None):
    """A sum can come out right by luck. Its sources of error, added in quadrature, say how large
    its error is on average: the terms, each level of a pairwise float32 sum, and the last rounding.

    Given the terms as PyTorch has them, `summed`, their real sum stands in for the last two.
    """

    def total(terms):
        return terms.sum_to_size(like.shape)

    if summed is not None:
        return max(largest(total(errors.square()).sqrt()), largest(total(summed) - total(exact)))
    levels = math.log2(max(1, exact.numel() / like.numel()))
    summing = total(exact.square()) * levels * FLOAT32_STEP**2 / 12
    # Terms of one sign make partial sums as large as the whole, and those round by a step in all.
    summing += total(exact).square() * FLOAT32_STEP**2
    rounding = total(exact).square() * torch.finfo(like.dtype).eps ** 2 / 12
    typical = (total(errors.square()) + summing + rounding).sqrt()
    return max(largest(typical), largest(total(errors)))


def exact_results_and_pytorchs_errors(call):
    """Each result in float64, and the largest error that PyTorch makes in it."""
    dtype = call.q.dtype
    spelt = spelt_out(call, dtype)
    exact, plain = exact_results(call), spelt.run(plain_attention)
    # Logits that overflow downwards would pass for hidden keys.
    if dtype == torch.float16 and not differences(plain["lse"], exact["lse"]).isfinite().all():
        plain = spelt.run(partial(plain_attention, avoid_overflow=True))
    sums = {"grad_mask": mask_of(call)} if is_learned(mask_of(call)) else {}
    if is_learned(call.options.get("sinks")):
        sums["grad_sinks"] = call.options["sinks"][:, None, None]

    def size(name, errors, summed=None):
        if name not in sums:
            return largest(errors)
        return error_of_sum(errors, exact[name], sums[name], summed if call.is_sdpa else None)

    errors = {name: size(name, differences(t, exact[name]), t) for name, t in plain.items()}
    if dtype == torch.float32 and call.q.is_cuda and spelt.options["visible"].any():
        # PyTorch has two float32 paths, and either sets the standard. The fused one gets some hard
        # inputs wrong, so its error counts for at most 32 of the plain one.
        for name, terms in fused_differences(call).items():
            fused = largest(terms) if call.is_sdpa else size(name, terms)
            if name in errors:
                errors[name] = max(errors[name], min(32 * errors[name], fused))
    # The largest lse has the largest error, so few rows decide it. One step of float32 is no luck.
    errors["lse"] = max(errors["lse"], FLOAT32_STEP * largest(exact["lse"].nan_to_num(neginf=0)))
    exact |= {name: exact[name].sum_to_size(like.shape) for name, like in sums.items()}
    return exact, errors


def rounding_floor(call):
    """The limit for a result in which PyTorch's error is exactly 0, as with one visible key.

    A fused backward subtracts two float32 sums there. Their rounding adds up over the queries that
    share a key, and is multiplied by the scale and by q or k.
    """
    # From float32 inputs, tensor cores form products of 22 bits, in PyTorch's kernel too.
    eps = FLOAT32_STEP * (4 if call.q.dtype == torch.float32 else 1)
    call = spelt_out(call)
    queries_per_key = math.prod(call.grad_out.shape[:-1]) / math.prod(call.k.shape[:-2])
    magnitude = max(t.abs().mean().item() for t in (call.q, call.k))
    gain = magnitude * abs(call.options["scale"]) * math.sqrt(call.q.size(-1))
    return 64 * eps * math.sqrt(queries_per_key) * max(1, gain)


def describe(wrong, errors, result, expected):
    """The worst of the wrong elements, and where they all lie."""
    places = wrong.nonzero()
    worst = tuple(places[errors[wrong].argmax()].tolist())
    return (
        f"error {errors[worst]:.3g}: {result[worst].item():.6g} for {expected[worst]:.6g} at "
        f"{list(worst)} of {list(result.shape)}; {len(places)} of {wrong.numel()} wrong, "
        f"{errors.isnan().sum().item()} NaN, within indices "
        f"{places.amin(dim=0).tolist()} to {places.amax(dim=0).tolist()}"
    )


def inaccuracies(results, call):
    """A line for each result whose error against float64 is too large beside PyTorch's."""
    exact, pytorchs = exact_results_and_pytorchs_errors(call)
    visible, _ = visibility(call)
    sees, is_seen = used_tokens(visible)
    # `tilewave.attention` is also held to exact zeros for the tokens that take no part.
    is_used = {"out": sees, "grad_q": sees, "grad_k": is_seen, "grad_v": is_seen}
    learned = {"grad_mask": mask_of(call), "grad_sinks": call.options.get("sinks")}

    lines = []
    for name, result in by_name(results).items():
        result, expected, dtype = result.detach(), exact[name], call.q.dtype
        if name in learned:
            expected, dtype = expected.reshape(learned[name].shape), learned[name].dtype
        else:
            result = call.batched(result)
            dtype = torch.promote_types(dtype, torch.float32) if name == "lse" else dtype
        assert (result.shape, result.dtype) == (expected.shape, dtype), name
        assert math.isfinite(pytorchs[name]), f"{name}: the reference is not finite"
        limit = allowed_ratio(name) * pytorchs[name]
        if limit == 0 and (call.is_sdpa or visible.any()):
            limit = rounding_floor(call)
        errors = differences(result, expected).abs()
        wrong = ~(errors <= limit)
        if name in is_used and not call.is_sdpa:
            wrong |= ~is_used[name] & (result != 0)
        if wrong.any():
            heading = f"{name}: PyTorch's error {pytorchs[name]:.3g}, limit {limit:.3g}"
            lines.append(f"{heading}; {describe(wrong, errors, result, expected)}")
    return lines


def assert_accurate(results, call):
    __tracebackhide__ = True
    lines = inaccuracies(results, call)
    assert not lines, "\n".join(lines)


def relative_errors(results, call, first_column=0):
    """For logits that plain 16-bit operators round away, so that those are no standard."""
    exact, columns = exact_results(call), (..., slice(first_column, None))
    return [
        ((result - exact[name])[columns].norm() / exact[name][columns].norm()).item()
        for name, result in by_name(results).items()
    ]


def assert_accurate_with_offset(results, call, offset):
    """For 16-bit inputs whose column 0 moves whole rows of logits by up to `offset`."""
    __tracebackhide__ = True
    # In float32 a logit and the lse are each off by a few steps, the weights' relative error.
    limit = 2 * torch.finfo(call.q.dtype).eps + 16 * FLOAT32_STEP * abs(offset)
    # Column 0 of grad_q is a sum that cancels, times the huge column of k.
    errors = relative_errors(results, call, first_column=1)
    assert all(error <= limit for error in errors), (errors, limit)
