"""The contenders of `tilewave bench train`, which share a model and must leave it stock."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import tilewave
from scripted_gpu import CPU, raising
from tilewave.bench.train import names
from tilewave.bench.train.batches import make_batch
from tilewave.bench.train.gradients import furthest
from tilewave.bench.train.jobs import JOBS
from tilewave.bench.train.lineup import contenders_in
from tilewave.bench.train.measure import measure_job
from tilewave.bench.train.runs import Run
from tilewave.bench.train.training import Training

LLAMA = JOBS["llama"].shrunk()
PATCHERS = "liger_kernel.transformers.monkey_patch"


def measured(job, *chosen):
    return measure_job(job, CPU, chosen, lambda _stage: None)


def attributes(model):
    return [dict(vars(owner)) for owner in (modeling_llama, *model.modules())]


@pytest.fixture
def patchers(monkeypatch):
    """Liger's table by model type. This entry patches in the places where Liger's does."""

    def patch(model):
        modeling_llama.apply_rotary_pos_emb = lambda q, k, *_: (-q, k)
        modeling_llama.LlamaRMSNorm = None
        model.model.norm.offset = 0.0
        model.model.norm.forward = torch.neg

    table = {"llama": patch}
    monkeypatch.setitem(sys.modules, PATCHERS, SimpleNamespace(MODEL_TYPE_TO_APPLY_LIGER_FN=table))
    monkeypatch.setattr(transformers.utils, "is_flash_attn_3_available", lambda: False)
    return table


@pytest.mark.parametrize(
    ("job", "chosen", "expected"),
    [
        ("llama", ["fused"], ["fused"]),
        ("llama", names.DEFAULTS, ["fused", "tilewave", "compiled", "Liger+SDPA"]),
        ("llama-compiled", names.DEFAULTS, ["fused", "tilewave"]),
    ],
)
def test_only_stock_runs_unasked(job, chosen, expected, patchers):
    lineup = contenders_in(Training(JOBS[job].shrunk(), CPU), chosen)
    assert [each.name for each in lineup] == ["PyTorch", *expected]


@pytest.mark.parametrize("name", ["compiled", "Liger"])
def test_a_turn_that_fails_leaves_the_model_stock(name, patchers):
    shared = Training(LLAMA, CPU)
    _, contender = contenders_in(shared, [name])
    before = attributes(shared.model)
    with pytest.raises(KeyError), contender.scope():  # noqa: PT012
        assert attributes(shared.model) != before
        raise KeyError
    assert attributes(shared.model) == before


def test_a_wrong_stack_spoils_no_other_contender(patchers):
    results = measured(LLAMA, "Liger", "fused")
    assert [each["status"] for each in results.values()] == ["ok", "ok", "wrong"]


@pytest.mark.parametrize(
    ("job", "name", "attention"),
    [("llama", "Liger+FA3", "flash_attention_3"), ("llama-fp32", "Liger+SDPA", "sdpa")],
)
def test_liger_is_named_for_its_attention(job, name, attention, patchers, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_flash_attn_3_available", lambda: True)
    shared = Training(JOBS[job].shrunk(), CPU)
    _, liger = contenders_in(shared, ["Liger"])
    with mock.patch.object(type(shared.model), "set_attn_implementation") as setter, liger.scope():
        pass
    assert (liger.name, setter.mock_calls) == (name, [mock.call(attention), mock.call("sdpa")])


def test_liger_says_why_it_has_no_figure(patchers, monkeypatch):
    patchers.clear()
    assert "no patch for Llama-3-8B" in measured(LLAMA, "Liger")["Liger"]["reason"]
    monkeypatch.setitem(sys.modules, PATCHERS, None)
    assert "did not import" in measured(LLAMA, "Liger")["Liger"]["reason"]


def test_other_contenders_turns_cause_no_recompilation(patchers):
    from torch._dynamo.utils import counters

    patchers["llama"] = lambda model: vars(model.model.layers[0].mlp).update(
        forward=raising(OSError)
    )
    before = counters["stats"]["unique_graphs"]
    results = measured(LLAMA, *names.DEFAULTS)
    assert counters["stats"]["unique_graphs"] == before + 2  # A block, and the loss.
    assert results["compiled"]["gradient_distance"] < 0.02
    assert results["compiled"]["first_step_ms"] > results["PyTorch"]["first_step_ms"]


def test_a_peer_whose_layers_are_fused_is_wrong():
    def leaking(shared, chosen):
        stock, fused = contenders_in(shared, chosen)
        return [stock, replace(fused, name="peer")]

    with mock.patch("tilewave.bench.train.measure.contenders_in", leaking):
        assert measured(LLAMA, "fused")["peer"]["status"] == "wrong"


@pytest.mark.parametrize("name", ["model.norm", "model.layers.1.input_layernorm", "lm_head"])
def test_the_check_covers_the_fused_step_s_norms_and_head(name, monkeypatch):
    @contextmanager
    def fuse(model, logits):
        with model.get_submodule(name).weight.register_hook(torch.neg):
            yield

    monkeypatch.setattr(tilewave, "fuse", fuse)
    shared = Training(LLAMA, CPU)
    batch = make_batch(LLAMA, shared.model.config, 16, CPU)
    stock, fused = (Run(each, shared, []) for each in contenders_in(shared, ["fused"]))
    distance, parameter = furthest(fused.first_step(batch), stock.first_step(batch))
    assert (distance > 0.5, parameter) == (True, f"{name.replace('1', '*')}.weight")


@pytest.mark.gpu
def test_memory_that_one_contender_keeps_is_not_another_s():
    kept, size = [], 2**28

    @contextmanager
    def keeping():
        kept[:] = kept or [torch.empty(size, dtype=torch.uint8, device="cuda")]
        yield

    def lineup(shared, chosen):
        (stock,) = contenders_in(shared, chosen)
        return [stock, replace(stock, name="keeper", scope=keeping)]

    with mock.patch("tilewave.bench.train.measure.contenders_in", lineup):
        results = measure_job(LLAMA, torch.device("cuda"), (), lambda _stage: None)
    extra = results["keeper"]["peak_bytes"] - results["PyTorch"]["peak_bytes"]
    assert extra == pytest.approx(size, rel=0.01)
