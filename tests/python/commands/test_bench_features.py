"""The benchmark's feature workloads, its deterministic backward and its head start."""

import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from scripted_gpu import CPU, SMALL, SMALL_LINE, ScriptedGpu, bench, faulting, select
from tilewave.bench import contenders
from tilewave.bench.attention import command
from tilewave.bench.attention.reference import Reference
from tilewave.bench.gpu import Gpu
from tilewave.bench.masks import BOOLEAN_RULES, dense_mask
from tilewave.bench.workloads import feature_workloads, make_inputs

FEATURES = {
    name: replace(full, batch=2, heads=4, kv_heads=2, q_len=min(full.q_len, 40), kv_len=40)
    for name, full in feature_workloads().items()
}


def outcome(workload, function, **changes):
    gpu = ScriptedGpu()
    return gpu.results(workload, replace(gpu.contender("x", function=function), **changes))["x"]


def test_features_are_selected_by_name_or_all_together():
    assert [w.name for w in select("--features")] == list(FEATURES)
    assert [w.name for w in select("--workload", "decode", "dit")] == ["decode", "dit"]
    assert len(select("--features", "--workload", "decode", "dit")) == 7


def test_masks():
    causal = torch.ones(100, 100, dtype=torch.bool).tril()
    padded = dense_mask("causal_and_padding", 4, 100, torch.bfloat16, CPU)
    lengths = torch.tensor([25, 50, 75, 100]).view(4, 1, 1, 1)
    assert torch.equal(padded, causal & (torch.arange(100) < lengths))

    blocks = torch.block_diag(*(torch.ones(n, n) for n in (5, 12, 3, 25, 7, 18, 23, 7))).bool()
    documents = dense_mask("causal_documents", 1, 100, torch.bfloat16, CPU)
    assert torch.equal(documents, (causal & blocks)[None, None])

    additive = dense_mask("additive_padding", 2, 100, torch.float16, CPU)
    assert (additive[1, :, :, 50:] == torch.finfo(torch.float16).min).all()
    assert additive.count_nonzero() == 100 * 50


def unmasked(*qkv, **options):
    return sdpa(*qkv, **options | {"attn_mask": None})


def without_dropout(*qkv, **options):
    return sdpa(*qkv, **options | {"dropout_p": 0.0})


def dropping_others_in_backward(*qkv, **options):
    first, second = sdpa(*qkv, **options), sdpa(*qkv, **options)
    return first.detach() + (second - second.detach())


def with_tf32_values(q, k, v, **options):
    return sdpa(q, k, v + (v.half().float() - v).detach(), **options)


@pytest.mark.parametrize(
    ("name", "function", "reason"),
    [
        ("padded-mask", unmasked, "out has"),
        ("document-mask", unmasked, "out has"),
        ("mllama-vision", unmasked, "out has"),
        ("bert-dropout", without_dropout, "it drops 0.0%"),
        ("bert-dropout", dropping_others_in_backward, "dq has"),
        ("llama3-8b-fp32", with_tf32_values, "out has"),
        ("decode", lambda *qkv, **options: 1.1 * sdpa(*qkv, **options), "out has"),
    ],
)
def test_pytorch_passes_the_check_and_a_shortcut_does_not(name, function, reason):
    workload = replace(FEATURES[name], head_dim=16)
    assert "forward" in outcome(workload, sdpa)
    assert outcome(workload, function)["reason"].startswith(reason)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("mask", BOOLEAN_RULES)
def test_flex_attention_gets_the_same_mask(mask, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    # It has no backward on the CPU.
    inputs = make_inputs(
        replace(SMALL, causal=False, mask=mask, forward_only=True), torch.float32, CPU
    )
    contender = contenders.flex_contender(mask)
    with contender.scope():
        Reference(inputs).check([contender.bind(inputs)()])


def test_a_deterministic_contender_must_repeat_its_gradients():
    def drifting(*qkv, **options):
        out, factors = sdpa(*qkv, **options), itertools.count(1, 0.01)
        out.register_hook(lambda gradient: gradient * next(factors))
        return out

    assert list(outcome(SMALL, sdpa, deterministic=True)) == ["status", "backward"]
    wrong = {"status": "wrong", "reason": "its gradients differ from one run to the next"}
    assert outcome(SMALL, drifting, deterministic=True) == wrong


def test_the_deterministic_setting_ends_with_the_turn():
    seen = []

    def function(*qkv, **options):
        seen.append(torch.are_deterministic_algorithms_enabled())
        return sdpa(*qkv, **options)

    outcome(SMALL, function, scope=contenders.TILEWAVE_DETERMINISTIC.scope)
    assert seen == [True]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("call_ms", "head_starts"), [(1, 1), (4, 2)])
def test_a_slow_host_gets_a_longer_head_start(call_ms, head_starts, monkeypatch):
    busy_ms = []

    def event(**_):
        return SimpleNamespace(
            record=lambda: None, query=lambda: busy_ms[-1] <= 0, elapsed_time=lambda _: 1.0
        )

    def call():
        busy_ms[-1] -= call_ms

    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: busy_ms.append(cycles / 2e6))
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    gpu = Gpu.__new__(Gpu)
    gpu._flush = torch.zeros(1)
    assert [sample.host_was_ahead for sample in gpu.device_times(call, 5)] == [True] * 5
    assert len(busy_ms) == head_starts


@pytest.fixture
def gpu(monkeypatch):
    """Runs the whole command on the CPU, on small workloads, beside a FlexAttention that fails."""
    gpu = ScriptedGpu()
    broken = gpu.failing("FlexAttention", AssertionError("no [/compiler]"))
    monkeypatch.setattr(command, "flex_contender", lambda _mask: broken)
    monkeypatch.setattr("tilewave.bench.attention.flags.feature_workloads", lambda: FEATURES)
    enabled, default = gpu.contender("tilewave.enable()", 2e-3), gpu.contender("PyTorch", 3e-3)
    return gpu.install(monkeypatch, [], TILEWAVE_ENABLED=enabled, PYTORCH_DEFAULT=default)


def test_features_are_reported_although_a_peer_fails(gpu, capsys):
    report, tables = bench(capsys, "attention --features")
    rows = {row["name"]: row for row in report["features"]}
    with_flex = [name for name, row in rows.items() if "FlexAttention" in row["results"]]
    assert (list(rows), with_flex) == (list(FEATURES), ["padded-mask", "document-mask"])
    assert rows["padded-mask"]["speed_up_over_default"]["tilewave"] == pytest.approx(
        {"forward": 3, "backward": 1, "sum": 1003 / 1001}
    )
    assert rows["decode"]["speed_up_over_default"]["tilewave.enable()"] == pytest.approx(
        {"forward": 1.5, "sum": 1.5}
    )
    for text in ("1003.000", "1.50x", "FlexAttention: refused: no [/compiler]"):
        assert text in tables


def test_a_fault_on_the_device_keeps_the_earlier_workloads(gpu, monkeypatch, capsys):
    function = faulting(lambda _q, options: options["dropout_p"])
    monkeypatch.setattr(command, "TILEWAVE", gpu.contender("tilewave", function=function))
    rows = bench(capsys, "attention --features", status=1)[0]["features"]
    assert [row["results"]["PyTorch"]["status"] for row in rows] == ["ok"] * 3 + ["fault"] * 3


def test_the_deterministic_backward_is_reported_beside_the_usual_one(gpu, monkeypatch, capsys):
    def slow_backward(*qkv, **options):
        out = sdpa(*qkv, **options)
        out.register_hook(lambda _: gpu.rest(1.25))
        return out

    bind = partial(contenders.bind_sdpa, slow_backward)
    slow = replace(gpu.contender("tilewave deterministic"), bind=bind, deterministic=True)
    monkeypatch.setattr(command, "TILEWAVE_DETERMINISTIC", slow)
    report, tables = bench(capsys, f"{SMALL_LINE} --deterministic")
    section = report["deterministic"]
    assert section["relative_speed"]["custom"] == pytest.approx(0.8)
    assert section["geometric_mean"] == pytest.approx(0.8)
    assert "80.0%" in tables
