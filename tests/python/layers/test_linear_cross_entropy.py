"""`tilewave.linear_cross_entropy`, and `fuse(model, logits=False)`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tilewave
from checks import either_device
from families import batch, step, tiny_model
from fusing import Calls, relative_error
from memory import peak_bytes
from tilewave._ops import linear_cross_entropy as module_of_the_loss
from waits import while_the_gpu_sleeps


@pytest.fixture(autouse=True)
def _small_chunks(request, monkeypatch):
    if "memory" not in request.node.name:
        monkeypatch.setattr(module_of_the_loss, "_ROWS", 128)
        monkeypatch.setattr(module_of_the_loss, "_ROWS_WITH_A_SUM", 128)


def with_all_logits(x, weight, labels, bias=None, softcap=None, **options):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    return loss.view(labels.shape) if loss.dim() else loss


def operands(device, dtype, vocabulary=301, rows=(3, 100), width=64):
    sizes = (*rows, width), (vocabulary, width), (vocabulary,)
    x, weight, bias = (torch.randn(each, device=device).mul(0.5).to(dtype) for each in sizes)
    labels = torch.randint(vocabulary, rows, device=device)
    return [x, weight, labels.where(torch.rand(rows, device=device) < 0.8, -100), bias]


def results(function, inputs, dtype=None, trained=(0, 1, 3), scale=3.0, **options):
    inputs = [t.detach().to(dtype or t.dtype) if t.is_floating_point() else t for t in inputs]
    leaves = [inputs[at].requires_grad_() for at in trained]
    loss = function(*inputs, **options)
    grad = scale * torch.arange(loss.numel(), device=loss.device).cos().view(loss.shape)
    return loss, *torch.autograd.grad(loss, leaves, grad.to(loss.dtype))


def assert_as_accurate(inputs, **options):
    __tracebackhide__ = True
    ours, stock = (
        results(f, inputs, **options) for f in (tilewave.linear_cross_entropy, with_all_logits)
    )
    exact = results(with_all_logits, inputs, torch.float64, **options)
    for place, (mine, theirs, right) in enumerate(zip(ours, stock, exact, strict=True)):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        assert relative_error(mine, right) <= 1.5 * relative_error(theirs, right) + 2e-6, place


@either_device
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("vocabulary", "softcap"), [(301, None), (256, 3.0)])
def test_it_is_as_accurate_as_with_all_logits(device, dtype, reduction, vocabulary, softcap):
    assert_as_accurate(operands(device, dtype, vocabulary), reduction=reduction, softcap=softcap)
    is_served = device == "cuda" and dtype != torch.float64
    assert tilewave.stats()["layers"] == {"served": is_served, "handed_back": not is_served}


@either_device
@pytest.mark.parametrize("trained", [(0,), (1,), (3,)])
def test_autocast_and_frozen_inputs(device, trained):
    with torch.autocast(device, torch.bfloat16):
        assert_as_accurate(operands(device, torch.float32), trained=trained)


@either_device
def test_float16_keeps_small_probabilities_for_a_loss_scale_that_comes_later(device):
    assert_as_accurate(operands(device, torch.float16, 20000, (200,)), scale=2.0**12)


@either_device
@pytest.mark.parametrize("rows", [0, 200])
def test_without_labels_the_mean_is_nan_and_the_gradients_0(device, rows):
    inputs = operands(device, torch.bfloat16, rows=(rows,))
    inputs[2].fill_(7)
    loss, *grads = results(tilewave.linear_cross_entropy, inputs, ignore_index=7)
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


@either_device
def test_a_graph_that_is_kept_inference_and_compiled_code(device):
    x, weight, labels, _ = operands(device, torch.bfloat16)
    loss = partial(tilewave.linear_cross_entropy, x, weight.requires_grad_(), labels)
    kept = torch.compile(loss, backend="aot_eager")()
    assert torch.equal(*(torch.autograd.grad(kept, weight, retain_graph=True)[0] for _ in "12"))
    with torch.inference_mode():
        assert torch.equal(loss(), kept)


def test_a_second_derivative_is_refused():
    x, weight, labels, _ = operands("cpu", torch.float32)
    loss = tilewave.linear_cross_entropy(x.requires_grad_(), weight, labels)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.gpu
def test_memory_holds_one_chunk_and_the_host_waits_for_nothing():
    inputs = operands("cuda", torch.bfloat16, vocabulary=32001, rows=(32768,))
    run = partial(results, tilewave.linear_cross_entropy, inputs)
    assert peak_bytes(run) < 1.3 * 4096 * 32001 * 2
    with while_the_gpu_sleeps():
        run()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(5, 3)}, r"x has shape \[2, 4\] and weight \[5, 3\]"),
        ({"labels": torch.ones(2)}, r"labels is torch.float32 \[2\]"),
        ({"labels": [0, 1]}, "labels is a list"),
        ({"bias": torch.ones(4)}, r"bias has shape \[4\], but must have \[5\]"),
        ({"bias": torch.ones(5, device="meta")}, "bias is on meta"),
        ({"x": torch.ones(2, 4).half()}, "need one floating dtype"),
        ({"reduction": "batchmean"}, "reduction is 'batchmean'"),
        ({"softcap": 0}, "softcap is 0"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"x": torch.ones(2, 4), "weight": torch.ones(5, 4), "labels": torch.arange(2)}
    with pytest.raises(ValueError, match=message):
        tilewave.linear_cross_entropy(**good | change)


@pytest.mark.kernels
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "cohere", "granite", "phi", "opt"])
def test_a_fused_model_takes_the_same_step_without_logits(device, family):
    model, inputs = tiny_model(family).to(device), batch(device, 2, 24, padded=True)
    for name, value in {"final_logit_softcapping": 2.0, "logits_scaling": 3.0}.items():
        setattr(model.config, name, value)
    stock = step(model, inputs)
    with tilewave.fuse(model, logits=False) as fusion:
        calls = Calls()
        torch.testing.assert_close(step(model, inputs), stock, rtol=1e-4, atol=1e-5)
        assert not torch.is_tensor(model(**inputs).logits)
    assert "head and loss: 1 x" in str(fusion)
    assert not calls.reasons


@pytest.mark.kernels
@pytest.mark.parametrize(
    "use",
    [
        lambda z: z.argmax(-1),
        lambda z: z[:, :-1],
        lambda z: z.float().sum(),
        lambda z: z == 0,
        lambda z: 1 / z,
        lambda z: 2 * z,
        lambda z: 1 - z,
        lambda z: torch.ones(1) + z,
        lambda z: F.softmax(z, -1),
        lambda z: torch.cat([z, z]),
        copy.copy,
        list,
    ],
)
def test_any_use_of_such_logits_is_an_error(cpu, use):
    model = tiny_model("llama")
    with tilewave.fuse(model, logits=False):
        logits = model(**batch(cpu, 2, 24)).logits
    with pytest.raises(RuntimeError, match=r"never computed.*logits=False"):
        use(logits)


@pytest.mark.kernels
def test_other_calls_have_real_logits(cpu):
    model, inputs = tiny_model("llama"), batch(cpu, 2, 24)
    with tilewave.fuse(model):
        with tilewave.fuse(model, logits=False):
            assert torch.is_tensor(model(inputs["input_ids"]).logits)
            with torch.no_grad():
                assert torch.is_tensor(model(**inputs).logits)
            with model.lm_head.register_forward_hook(lambda *_: None):
                assert torch.is_tensor(model(**inputs).logits)
        assert torch.is_tensor(model(**inputs).logits)


@pytest.mark.kernels
def test_a_loss_that_needs_the_logits_gets_them(cpu):
    def loss(logits, labels, vocab_size, **_):
        rows = logits.float().view(-1, vocab_size)
        with torch.no_grad():
            assert logits.argmax(-1).shape == labels.shape
        logits[..., :5] = 0
        return F.cross_entropy(rows, labels.flatten()) + rows.logsumexp(-1).square().mean()

    model, inputs = tiny_model("llama"), batch(cpu, 2, 24)
    model.loss_function = loss
    stock = step(model, inputs)
    with tilewave.fuse(model, logits=False) as fusion:
        torch.testing.assert_close(step(model, inputs), stock, rtol=1e-4, atol=1e-5)
    assert "1 x logits: the model does more with them" in str(fusion)


@pytest.mark.kernels
def test_accelerate_may_widen_the_outputs(cpu):
    widen = pytest.importorskip("accelerate.utils").convert_to_fp32
    model = tiny_model("llama")
    with tilewave.fuse(model, logits=False), torch.autocast(cpu, torch.bfloat16):
        widen(model(**batch(cpu, 2, 24))).loss.backward()
    assert model.lm_head.weight.grad.any()
