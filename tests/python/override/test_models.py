"""Unchanged models of other libraries under enable(), against the same models without it."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import models
import tilewave
from checks import assert_served

pytestmark = pytest.mark.gpu

# cuDNN would spend seconds on compiling for each shape.
PYTORCHS_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@pytest.fixture(autouse=True)
def _convolutions_without_tf32():
    with torch.backends.cudnn.flags(enabled=False):
        yield


def build(make):
    model, batch = make()
    return model.to("cuda").eval(), {name: t.to("cuda") for name, t in batch.items()}


def cast(batch, dtype):
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in batch.items()}


@contextmanager
def every_call_served():
    """Enables tilewave, and counts the model's calls of attention independently of it."""
    __tracebackhide__ = True
    original = torch.nn.functional.scaled_dot_product_attention
    calls = {"forward": 0, "backward": 0}

    def count_backward(_grad):
        calls["backward"] += 1

    def counted(*arguments, **options):
        out = original(*arguments, **options)
        calls["forward"] += 1
        if out.requires_grad:
            out.register_hook(count_backward)
        return out

    patch = mock.patch("torch.nn.functional.scaled_dot_product_attention", counted)
    with patch, tilewave.enable():
        yield calls
    assert calls["forward"] > 0
    assert_served(**calls, copies=None)


def loss_and_gradients(model, batch, in_bfloat16=False):
    with torch.autocast("cuda", torch.bfloat16, enabled=in_bfloat16):
        loss = model(**batch)["loss"]
    model.zero_grad()
    loss.backward()
    grads = {name: p.grad.double() for name, p in model.named_parameters() if p.grad is not None}
    # A ratio of errors says something only over many elements, so the small ones are taken as one.
    small = [grads.pop(name).flatten() for name in list(grads) if grads[name].numel() < 1024]
    return loss.item(), grads | ({"small parameters": torch.cat(small)} if small else {})


@pytest.mark.parametrize("make", models.MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_loss_and_gradients_are_as_accurate_as_pytorchs(make, dtype):
    if (make, dtype) == (models.gemma4, torch.float32):
        pytest.skip("The float32 kernels end at head dim 128.")
    model, batch = build(make)
    in_bfloat16 = dtype == torch.bfloat16
    with sdpa_kernel(PYTORCHS_BACKENDS):
        wide_model = copy.deepcopy(model).double()
        exact_loss, exact = loss_and_gradients(wide_model, cast(batch, torch.float64))
        stock_loss, stock = loss_and_gradients(model, batch, in_bfloat16)
    with every_call_served() as calls:
        loss, grads = loss_and_gradients(model, batch, in_bfloat16)
    assert calls["backward"] == calls["forward"]

    # PyTorch's error in one number may be 0 by luck, so a step of the dtype is always allowed.
    step = torch.finfo(dtype).eps * abs(exact_loss)
    assert loss == pytest.approx(exact_loss, abs=2 * (abs(stock_loss - exact_loss) + step))
    assert grads.keys() == exact.keys()
    lines = []
    for name, expected in exact.items():
        ours, theirs = ((t[name] - expected).norm().item() for t in (grads, stock))
        if not ours <= 3 * theirs:
            lines.append(
                f"{name}: error {ours:.3g}, PyTorch's {theirs:.3g}, of {expected.norm():.3g}"
            )
    assert not lines, "\n".join(lines)


@pytest.mark.parametrize("make", [models.bert, models.t5, models.multihead_attention])
def test_training_with_dropout_follows_the_seed(make):
    model, batch = build(make)
    model.train()
    steps = []
    with every_call_served() as calls:
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            steps.append(loss_and_gradients(model, batch))
    assert calls["backward"] == calls["forward"]
    assert steps[0][0] == steps[1][0] != steps[2][0]
    assert [name for name, grad in steps[0][1].items() if not grad.isfinite().all()] == []


def generate(model, batch):
    """The logits of every new token, the same tokens having been forced on each run."""
    inputs = {
        name: t for name, t in batch.items() if name not in ("labels", "decoder_attention_mask")
    }
    all_logits = []

    def record_and_force(_tokens, logits):
        all_logits.append(logits.double())
        return torch.zeros_like(logits).index_fill(1, forced[len(all_logits)], 1)

    forced = torch.arange(10, 30, device="cuda")[:, None]
    model.generate(**inputs, max_new_tokens=4, do_sample=False, logits_processor=[record_and_force])
    assert len(all_logits) == 4
    return torch.stack(all_logits)


@pytest.mark.parametrize("make", models.GENERATIVE)
def test_generate(make):
    model, batch = build(make)
    with sdpa_kernel(PYTORCHS_BACKENDS):
        exact = generate(model, batch)
        model, batch = model.to(torch.bfloat16), cast(batch, torch.bfloat16)
        stock = generate(model, batch)
    with every_call_served():
        logits = generate(model, batch)
    assert (logits - exact).norm().item() <= 2 * (stock - exact).norm().item()
