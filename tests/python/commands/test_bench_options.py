"""`tilewave bench attention --options`. On the CPU, stand-ins take the kernels' places."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen

import tilewave
from scripted_gpu import SMALL, ScriptedGpu, bench, raising, select
from tilewave.bench.attention import options
from tilewave.bench.contenders import TILEWAVE_OPTIONS, TILEWAVE_VARLEN, Contender

OURS = replace(TILEWAVE_OPTIONS, scope=nullcontext)


def test_the_flag_alone_times_no_plain_workload():
    assert select("--options") == []
    assert [workload.name for workload in select("--options", "--workload", "dit")] == ["dit"]


def test_packed_workloads_are_as_documented():
    (mixed,), (skewed,), (unpadded,), *_ = options.comparisons()
    assert (len(mixed.lengths), min(mixed.lengths), max(mixed.lengths)) == (13, 64, 4096)
    assert mixed.q_len == sum(mixed.lengths) == skewed.q_len == sum(skewed.lengths) == 16384
    assert (len(unpadded.lengths), min(unpadded.lengths), max(unpadded.lengths)) == (8, 512, 2048)


@pytest.mark.parametrize(
    ("option", "omission"),
    [
        ({"lengths": (50, 3, 97)}, {"starts": None}),
        ({"window": 8}, {"window": 9}),
        ({"softcap": options._SOFTCAP}, {"softcap": None}),
        ({"sinks": True}, {}),
    ],
    ids=["packed", "window", "softcap", "sinks"],
)
def test_a_call_that_ignores_its_option_is_not_timed(option, omission):
    def bind_carelessly(inputs):
        sinks = inputs.options.sinks
        given = inputs.options._replace(sinks=None if sinks is None else sinks - 100, **omission)
        return OURS.bind(inputs._replace(options=given))

    workload = replace(SMALL, batch=1, q_len=150, kv_len=150, **option)
    results = ScriptedGpu().results(workload, OURS, Contender("careless", bind_carelessly))
    assert set(results["tilewave"]) == {"status", "forward", "backward"}
    assert results["careless"]["status"] == "wrong"


def shrunk(workload):
    lengths = workload.lengths and (30, 1, 9)
    sizes = {"q_len": 40, "kv_len": 40, "heads": 4, "kv_heads": 2, "head_dim": 16}
    return replace(workload, lengths=lengths, window=workload.window and 8, **sizes)


@pytest.fixture
def scripted(monkeypatch):
    """Runs the whole command on the CPU. A forward takes a second, and more with a cap or FA2."""
    gpu, attention = ScriptedGpu(), tilewave.attention

    def ours(*qkv, **given):
        gpu.now += 1.5 if given["softcap"] else 1
        return attention(*qkv, **given)

    def varlen_attn(q, k, v, starts, kv_starts, max_q, max_k, *, window_size):
        assert (max_q, max_k, window_size) == (30, 30, (-1, 0))
        gpu.now += 3
        return attention(q, k, v, causal=True, cu_seqlens_q=starts, cu_seqlens_k=kv_starts)

    fa3 = SimpleNamespace(flash_attn_varlen_func=raising(RuntimeError("built without varlen")))
    small = [tuple(map(shrunk, comparison)) for comparison in options.comparisons()]
    monkeypatch.setitem(sys.modules, "flash_attn_interface", fa3)
    monkeypatch.setattr(tilewave, "attention", ours)
    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    gpu.install(monkeypatch)
    monkeypatch.setattr(options, "comparisons", lambda: small)
    monkeypatch.setattr(options, "TILEWAVE_OPTIONS", OURS)
    monkeypatch.setattr(options, "TILEWAVE_VARLEN", replace(TILEWAVE_VARLEN, scope=nullcontext))


def run_command(capsys, status):
    report, tables = bench(capsys, "attention --options", status)
    return {row["name"]: row for row in report["options"]}, tables


@pytest.mark.usefixtures("scripted")
def test_report(capsys):
    rows, tables = run_command(capsys, 0)
    packed, capped = rows["packed-mixed"], rows["softcap-d256"]
    speed_up = packed["speed_up_over_fa2"]
    assert list(speed_up) == ["tilewave", "tilewave.enable()"]
    assert speed_up["tilewave"] == pytest.approx({"forward": 3, "backward": 1, "sum": 2})
    assert packed["results"]["FA2"]["peak_bytes"] == 40 * (4 + 2 + 2) * 16 * 2
    assert capped["baseline"] == "causal-8k-d256"
    shares = {"forward": 1.5, "backward": 1, "sum": 1.25}
    assert capped["time_over_baseline"] == pytest.approx(shares)
    for text in ("2.00x", "125.0%", "gpt-oss-sinks", "FA3: refused: built without varlen"):
        assert text in tables


@pytest.mark.usefixtures("scripted")
def test_a_fallback_is_never_timed_as_ours(monkeypatch, capsys):
    monkeypatch.setattr(options, "TILEWAVE_OPTIONS", TILEWAVE_OPTIONS)
    rows, tables = run_command(capsys, 1)
    assert {row["results"]["tilewave"]["status"] for row in rows.values()} == {"refused"}
    assert "no figure for tilewave's kernels on packed-mixed" in tables


@pytest.mark.usefixtures("scripted")
def test_what_was_measured_before_a_fault_is_reported(monkeypatch, capsys):
    def bind(inputs):
        if inputs.options.softcap:
            raise torch.AcceleratorError("illegal address")
        return OURS.bind(inputs)

    monkeypatch.setattr(options, "TILEWAVE_OPTIONS", replace(OURS, bind=bind))
    rows, _ = run_command(capsys, 1)
    statuses = [row["results"]["tilewave"]["status"] for row in rows.values()]
    assert statuses == ["ok"] * 5 + ["fault"] * 8


@pytest.mark.gpu
def test_on_a_gpu_packed_sequences_and_sinks_have_figures(monkeypatch, capsys):
    packed, *_, sinks = options.comparisons()
    monkeypatch.setattr(options, "comparisons", lambda: [packed, sinks])
    rows, _ = run_command(capsys, 0)
    assert {"tilewave", "tilewave.enable()"} <= set(rows["packed-mixed"]["speed_up_over_fa2"])
    assert rows["gpt-oss-sinks"]["time_over_baseline"]["sum"] > 0
