"""Holds a framework's step under `enable()` to the accuracy of its stock step."""

import itertools
from contextlib import contextmanager

import pytest
import torch

import tilewave
from accuracy import allowed_ratio
from checks import assert_counted

on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])

# The lengths of each row's documents. They start and end inside blocks of 128, and fill one.
ROWS = ((70, 1, 313), (200, 9, 60, 115))


def positions(device):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ROWS]).to(device)


def document_mask(device):
    """[rows, tokens, tokens]: causal within each document."""
    blocks = [torch.block_diag(*(torch.ones(n, n) for n in row)) for row in ROWS]
    return torch.stack(blocks).tril().bool().to(device)


def documents(tokens):
    return itertools.chain(*(row.split(lengths) for row, lengths in zip(tokens, ROWS, strict=True)))


def round_parameters(model, dtype):
    """To values that bfloat16 holds. Buffers, such as complex rotary tables, stay as they are."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(dtype)
    return model


def gradients(model):
    """A ratio of errors says something only over many elements, so small ones are taken as one."""
    grads = {
        name.replace("_orig_mod.", ""): parameter.grad.double()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    small = [grads.pop(name).flatten() for name in list(grads) if grads[name].numel() < 1024]
    return grads | ({"small parameters": torch.cat(small)} if small else {})


def language_step(model, logits, tokens):
    loss = torch.nn.functional.cross_entropy(
        logits.flatten(0, -2).float(), tokens.roll(-1, dims=1).flatten()
    )
    model.zero_grad()
    loss.backward()
    return {"loss": loss.item()} | gradients(model)


def uncompiled():
    """For the references, since the frameworks tune FlexAttention's kernels for minutes."""
    return torch.compiler.set_stance("force_eager")


@contextmanager
def every_call_served(device, forward, backward):
    __tracebackhide__ = True
    tilewave.stats(reset=True)
    with tilewave.enable():
        yield
    assert_counted(device, forward, backward)


def assert_as_accurate(ours, stock, exact):
    """`ours` and `stock` are results in bfloat16, and `exact` is those of a wider dtype."""
    __tracebackhide__ = True
    assert ours.keys() == stock.keys() == exact.keys()
    lines = []
    for name, expected in exact.items():
        size, error, stock_error = (
            torch.as_tensor(x, dtype=torch.float64).norm().item()
            for x in (expected, ours[name] - expected, stock[name] - expected)
        )
        assert stock_error < 0.1 * size, f"{name}: the references disagree"
        if name == "loss":  # The error in one number may be 0 by luck, so it has a floor.
            stock_error += torch.finfo(torch.bfloat16).eps / 8 * size
        if not error <= allowed_ratio(name if name in ("loss", "out") else "grad") * stock_error:
            lines.append(f"{name}: error {error:.3g}, stock's {stock_error:.3g}, of {size:.3g}")
    assert not lines, "\n".join(lines)
