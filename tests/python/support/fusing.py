"""Runs fused models on either device. On the CPU the operators run their definitions."""

import copy
from contextlib import contextmanager

import pytest
import torch

import tilewave
from tilewave._fuse import attention, plans, survey, tensors


@contextmanager
def cpu_counts_as_gpu():
    def forget():
        for planner in plans.planners.values():
            planner.plans.clear()
        survey._route_with.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "has_kernels", lambda device: device.type == "cpu")
        patch.setattr(attention, "is_hopper", lambda device: True)
        forget()
        yield
    forget()


class Calls:
    """Since it was made: the calls that reached our operators, and the reasons of the others."""

    def __init__(self):
        self._reasons, self._counts = tensors.handed_back.copy(), tilewave.stats()["layers"]

    @property
    def reasons(self):
        return tensors.handed_back - self._reasons

    @property
    def fused(self):
        served, others = (n - self._counts[name] for name, n in tilewave.stats()["layers"].items())
        return served or others - self.reasons.total()


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def results_of(module, *inputs):
    """Its outputs, then the gradients of its inputs and parameters."""
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    outputs = module(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    grads = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y) for y in outputs]
    found = torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
    return *outputs, *(grad for grad in found if grad is not None)


def assert_fused_is_as_accurate(module, *inputs, calls=1, autocast=False):
    """Against float32, and with the dtypes and the layouts that the module's own code gives."""
    __tracebackhide__ = True
    exact = results_of(
        copy.deepcopy(module).float(), *(x.float() if x.is_floating_point() else x for x in inputs)
    )
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        stock = results_of(module, *inputs)
        with tilewave.fuse(module) as fusion:
            counted = Calls()
            fused = results_of(module, *inputs)
    assert (counted.fused, dict(counted.reasons)) == (calls, {}), fusion
    assert fused[0].stride() == stock[0].stride()
    for ours, theirs, right in zip(fused, stock, exact, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        # Stock may happen to round nothing, so one rounding of the result is allowed on top.
        slack = max(torch.finfo(ours.dtype).eps / 4, 2e-6)
        errors = relative_error(ours, right), relative_error(theirs, right)
        assert errors[0] <= 1.5 * errors[1] + slack, (errors, ours.shape)


def assert_left_alone(module, *inputs):
    """Returns all that the fusion says."""
    __tracebackhide__ = True
    stock = results_of(copy.deepcopy(module), *inputs)
    with tilewave.fuse(module) as fusion:
        counted = Calls()
        fused = results_of(module, *inputs)
    assert counted.fused == 0, fusion
    assert all(map(torch.equal, fused, stock))
    return str(fusion)
