"""Fused models of `transformers`, and the tools that train them."""

import copy
import os
import subprocess
import sys
from collections import defaultdict
from types import MethodType

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewave
from families import VOCABULARY, batch, causal_families, in_bfloat16, step, tiny_model
from fusing import Calls, relative_error

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.kernels

WHOLLY_FUSED = ["llama", "mistral", "qwen3", "gemma3_text", "olmo2", "phi3", "cohere", "glm"]
OTHERS = ["gpt2", "gpt_oss", "gpt_neox", "gemma2", "nanochat"]


@pytest.fixture(autouse=True)
def _without_cudnn():
    """cuDNN is no reference here. PyTorch reuses its backward plan whatever the strides of the
    output's gradient, so one family with other strides, such as diffllama, spoils the next ones."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def assert_as_accurate(reference, autocast=False):
    """Against `reference`, in float32: at most 1.5 times the unfused error, and a little.

    The error of a parameter with a few elements is a few random draws, and so is the ratio of two.
    While one is over its limit, more batches join the sums. Returns the fusion.
    """
    __tracebackhide__ = True
    model = reference if autocast else in_bfloat16(copy.deepcopy(reference))
    squares = defaultdict(float)
    for seed in range(32):
        inputs = batch(reference.device, padded=True, seed=seed)
        exact, stock = step(reference, inputs), step(model, inputs, autocast)
        with tilewave.fuse(model) as fusion:
            fused = step(model, inputs, autocast)
        assert fused.keys() == stock.keys()
        for name, right in exact.items():
            parts = torch.stack([fused[name] - right, stock[name] - right, right])
            squares[name] += parts.double().reshape(3, -1).square().sum(1).cpu()
        norms = {name: sums.sqrt().tolist() for name, sums in squares.items()}
        too_far = {
            name: (ours, theirs, size)
            for name, (ours, theirs, size) in norms.items()
            if not ours <= 1.5 * theirs + (1e-3 if name == "loss" else 4e-3) * size
        }
        if not too_far:
            break
    assert not too_far
    return fusion


@pytest.mark.parametrize("family", WHOLLY_FUSED)
def test_every_kind_of_layer_is_fused(device, family):
    calls = Calls()
    report = str(assert_as_accurate(tiny_model(family).to(device)))
    assert not calls.reasons
    for kind in "norm", "rotary", "activation", "loss", "attention":
        assert f"\n  {kind}: " in report.partition("Left")[0]
    if device == "cuda":
        assert tilewave.stats()["served"]["backward"] >= 2
        assert tilewave.stats()["layers"]["handed_back"] == 0


@pytest.mark.parametrize("family", OTHERS)
def test_float32_results_are_the_models_own(cpu, family):
    model, inputs = tiny_model(family), batch(cpu, 2, 24, padded=True)
    stock = step(model, inputs)
    with tilewave.fuse(model):
        calls = Calls()
        torch.testing.assert_close(step(model, inputs), stock, rtol=1e-4, atol=1e-5)
    assert calls.fused >= 6
    assert not calls.reasons


@pytest.mark.gpu
@pytest.mark.parametrize("family", causal_families())
def test_a_family_is_as_accurate_as_unfused(family):
    try:
        model = tiny_model(family)
        model(**batch("cpu", 2, 12))  # A bad index on the GPU would end all later tests too.
        step(in_bfloat16(copy.deepcopy(model)).cuda(), batch("cuda", padded=True))
    except Exception as error:
        pytest.skip(f"it does not train at a tiny size: {type(error).__name__}")
    assert_as_accurate(model.cuda())


@pytest.mark.gpu
@pytest.mark.parametrize("family", WHOLLY_FUSED + OTHERS)
def test_float32_weights_under_autocast(family):
    calls = Calls()
    assert_as_accurate(tiny_model(family).cuda(), autocast=True)
    assert not calls.reasons


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"ignore_index": 7},
        {"shift_labels": torch.arange(48).view(2, 24)},
        {"labels": torch.full((2, 24), -100)},
    ],
    ids=["count", "count on the CPU", "ignore_index", "shift_labels", "all ignored"],
)
def test_the_loss_takes_the_models_options(device, options):
    model, inputs = tiny_model("llama").to(device), batch(device, 2, 24) | options
    stock = step(model, inputs)
    with tilewave.fuse(model):
        calls = Calls()
        torch.testing.assert_close(step(model, inputs), stock, rtol=1e-3, atol=1e-4, equal_nan=True)
    assert (calls.fused, calls.reasons.total()) == (12, 0)


def test_the_loss_is_fused_for_this_model_alone_and_only_while_it_is_stock(cpu, monkeypatch):
    from transformers.loss import loss_utils

    model, other, inputs = tiny_model("llama"), tiny_model("llama"), batch(cpu, 2, 24)
    tilewave.fuse(model)
    assert (
        other.loss_function is loss_utils.LOSS_MAPPING["ForCausalLM"] is loss_utils.ForCausalLMLoss
    )
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", lambda x, *_, **__: x.exp().mean())
    torch.testing.assert_close(model(**inputs).loss, other(**inputs).loss)
    model.loss_function = lambda logits, **_: logits.sum()
    outputs = model(**inputs)
    assert outputs.loss == outputs.logits.sum()


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_outputs_and_the_config_stay(device, family):
    model = tiny_model(family).to(device)
    model.set_attn_implementation("eager")
    inputs = batch(device, padded=True) | {"output_attentions": True, "output_hidden_states": True}
    stock = model(**inputs)
    with tilewave.fuse(model):
        fused = model(**inputs)
        assert model.config._attn_implementation == "eager"
    assert type(fused.logits) is torch.Tensor
    assert fused.logits.is_contiguous()
    assert len(fused.attentions) == 2
    torch.testing.assert_close(dict(fused), dict(stock), rtol=1e-4, atol=1e-4)


def test_a_function_from_the_hub_is_not_displaced(cpu):
    model, inputs = tiny_model("llama"), batch(cpu, 2, 24)
    for layer in model.model.layers:
        if not (wrappers := vars(layer.self_attn).get("_kernel_funcs")):
            pytest.skip("transformers does not use the `kernels` package")
        for wrapper in wrappers.values():
            wrapper.forward = MethodType(lambda self, q, k, *_: (k.repeat(1, 2, 1, 1), k), wrapper)
    stock = model(**inputs).logits
    with tilewave.fuse(model):
        torch.testing.assert_close(model(**inputs).logits, stock)


def attention_calls():
    counts = tilewave.stats(reset=True)
    return counts["served"]["forward"] + counts["handed_back"]["forward"]


def test_sinks_are_served_unless_a_hook_would_miss_the_weights(device):
    model, inputs, weights = tiny_model("gpt_oss").to(device), batch(device, padded=True), []
    tilewave.fuse(model)
    model(**inputs)
    assert attention_calls() == 2
    model.model.layers[0].self_attn.register_forward_hook(lambda m, x, y: weights.append(y[1]))
    model(**inputs)
    assert attention_calls() == 1
    assert weights[0].shape == (4, 4, 48, 48)
    x = torch.randn(1, 5, 64, device=device)
    tables = model.model.rotary_emb(x, torch.arange(5, device=device)[None])
    assert model.model.layers[1].self_attn(x, tables, None)[1].shape == (1, 4, 5, 5)


@pytest.mark.parametrize("family", ["doge", "inkling_text"])
def test_an_additive_mask_keeps_the_meaning_that_pytorchs_kernel_gives_it(device, family):
    """On a GPU that is 0 for a row of left padding, and by definition the mean of the values."""
    model = tiny_model(family).to(device)
    with tilewave.fuse(model):
        model(**batch(device, 2, 24, padded=True))
    assert attention_calls() == 0


def test_kv_heads_are_not_repeated_under_a_mask(cpu, monkeypatch):
    model, heads, attend = tiny_model("llama"), [], tilewave.scaled_dot_product_attention

    def spy(query, key, *args, **kwargs):
        heads.append(key.size(1))
        return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(tilewave, "scaled_dot_product_attention", spy)
    with tilewave.fuse(model):
        model(**batch(cpu, padded=True))
    assert heads == [2, 2]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_generate_gives_the_same_logits(device, family):
    model, inputs = tiny_model(family).to(device), batch(device, 2, 12)
    inputs["input_ids"][1, :5] = 0
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"input_ids": inputs["input_ids"], "attention_mask": inputs["input_ids"] != 0}
    stock = model.generate(**options).logits
    with tilewave.fuse(model):
        calls = Calls()
        torch.testing.assert_close(model.generate(**options).logits, stock, rtol=1e-3, atol=1e-3)
    assert calls.fused > 0
    assert calls.reasons.keys() <= {("GptOssExperts", "dtype torch.float32")}


@pytest.mark.parametrize("fused_first", [False, True])
def test_lora_with_checkpointing(device, fused_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        targets = ["q_proj", "v_proj", "gate_proj", "down_proj", "lm_head"]
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        )
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.to(device).train()

    inputs = batch(device, padded=True)
    stock, model = step(adapted(tiny_model("llama")), inputs), tiny_model("llama")
    if fused_first:
        tilewave.fuse(model)
    model = adapted(model)
    if not fused_first:
        tilewave.fuse(model)
    calls = Calls()
    torch.testing.assert_close(step(model, inputs), stock, rtol=1e-3, atol=1e-4)
    assert calls.fused >= 12 + 10
    assert not calls.reasons


def test_the_trainer_accumulates_the_same_gradients(device, tmp_path):
    def losses(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=1,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
        )
        inputs = batch("cpu", 8, 24, padded=True)
        rows = [{name: inputs[name][row] for name in ("input_ids", "labels")} for row in range(8)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        return [
            value
            for log in trainer.state.log_history[:2]
            for value in (log["loss"], log["grad_norm"])
        ]

    stock, model = losses(tiny_model("llama")), tiny_model("llama")
    with tilewave.fuse(model):
        calls = Calls()
        assert losses(model) == pytest.approx(stock, rel=1e-3)
    assert (calls.fused, calls.reasons.total()) == (4 * 12, 0)


def test_a_gradient_through_both_the_loss_and_the_logits_of_an_odd_head(device, small_heads):
    model = in_bfloat16(tiny_model("llama", vocab_size=33 * VOCABULARY)).to(device)
    inputs = batch(device)

    def gradient():
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.view(-1)[::7].float().square().mean()
        return torch.autograd.grad(loss, model.lm_head.weight)[0]

    stock = gradient()
    with tilewave.fuse(model):
        calls = Calls()
        assert relative_error(gradient(), stock) < 0.02
    assert calls.fused == 13


SCRIPT = """
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
layer = nn.TransformerEncoderLayer(64, 2, 128, dropout=0, batch_first=True)
model = nn.TransformerEncoder(layer, 2).to(device, torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
model(torch.randn(2, 9, 64).to(device, torch.bfloat16)).sum().backward()
optimizer.step()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "ending"),
    [("1", "copies 0; fused layers 4 served; optimizer 1 served\n"), ("attention", "copies 0\n")],
)
def test_a_script_needs_no_edit(setting, ending):
    environment = os.environ | {"TILEWAVE": setting}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True
    )
    assert "served 2 forward, 2 backward" in result.stderr
    assert result.stderr.endswith(ending)


EVERY_MODEL = """
import torch
from families import batch, step, tiny_model
from fusing import Calls, cpu_counts_as_gpu
from tilewave._fuse import patching

model, calls = tiny_model("llama"), Calls()
stock = step(model, batch("cpu"))
assert (calls.fused, calls.reasons.total()) == (0, 0), "only a Hopper GPU may be fused unasked"
patching._is_on_hopper = lambda: True
with cpu_counts_as_gpu():
    torch.testing.assert_close(step(model, batch("cpu")), stock)
assert (calls.fused, calls.reasons.total()) == (12, 0)
"""


def test_the_variable_fuses_a_model_as_it_is_built():
    environment = os.environ | {"TILEWAVE": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", EVERY_MODEL], env=environment, check=True)
