"""Ways to take the gradients of a fused layer, and their comparison with the unfused one's."""

from contextlib import nullcontext

import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.flop_counter import FlopCounterMode

import tilewave
from fusing import Calls, relative_error

ROUNDING = 2**-7  # A few of bfloat16's.


class GivesNone(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, grad: None)


def leaves_of(layer, x):
    return [each for each in (x, *layer.parameters()) if each.requires_grad]


def first_gradients(out, leaves):
    return torch.autograd.grad(out.float().square().sum(), leaves)


def check(layer, x, autocast, differentiate=first_gradients, call=lambda layer, x: layer(x)):
    """Against the same layer, unfused. Returns the number of fused calls."""
    __tracebackhide__ = True
    results = []
    for is_fused in False, True:
        with tilewave.fuse(layer) if is_fused else nullcontext():
            calls = Calls()
            with autocast():
                out = call(layer, x)
            count = calls.fused
            results.append([out, *differentiate(out, leaves_of(layer, x))])
    for stock, fused in zip(*results, strict=True):
        assert (fused.dtype, fused.stride()) == (stock.dtype, stock.stride())
        assert (not stock.any() and not fused.any()) or relative_error(fused, stock) < 2 * ROUNDING
    return count


def one_at_a_time(out, leaves):
    loss = out.float().square().sum()
    return [torch.autograd.grad(loss, each, retain_graph=True)[0] for each in leaves]


def second_derivatives(out, leaves):
    first = torch.autograd.grad(out.float().square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)


def under_a_dispatch_mode(out, leaves):
    with FlopCounterMode(display=False):
        return first_gradients(out, leaves)


def by_compiled_autograd(out, leaves):
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        return first_gradients(out, leaves)


def in_two_passes(out, leaves):
    """As a zero-bubble schedule does: the input's gradient first, and the weights' later."""
    x, *weights = leaves
    grads, groups = stage_backward_input([out], [2 * out.detach()], [x], iter(weights))
    stage_backward_weight(iter(weights), groups)
    results = [*grads, *(each.grad for each in weights)]
    for each in leaves:
        each.grad = None
    return results


def batched(out, leaves):
    grads = torch.stack([out.detach(), 3 * out.detach()])
    return [each[1] for each in torch.autograd.grad(out, leaves, grads, is_grads_batched=True)]
