"""`tilewave bench attention`. On the CPU, a scripted device stands in for the instruments."""

import json
import os
import random
import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from scripted_gpu import CPU, SMALL, SMALL_FLAGS, ScriptedGpu, raising, select
from tilewave import _device
from tilewave.bench.attention import command, reference
from tilewave.bench.attention.host import HostPlan, measure_host
from tilewave.bench.attention.report import throughput_section
from tilewave.bench.attention.throughput import Result, measure_throughput
from tilewave.bench.contenders import TILEWAVE, bind_sdpa, find_peers
from tilewave.bench.failures import Failure, attempt
from tilewave.bench.gpu import Sample, Timing, summarize
from tilewave.bench.turns import take_turns
from tilewave.bench.workloads import make_inputs, standard_workloads
from tilewave.cli import main

SMALL_PLAN = HostPlan(shape=SMALL, new_lengths=(10, 20), call_length=2, memory_lengths=(4, 8))


def sdpa_results(inputs):
    out = bind_sdpa(sdpa, inputs)()
    return [out.detach(), *inputs.gradients(out)]


def test_workloads_are_all_named_or_given_by_flags():
    assert len(select()) == 12
    assert [w.name for w in select("--workload", "dit", "vit-b", "dit")] == ["dit", "vit-b"]
    assert select("--q-len", "33", "--heads", "4", "--causal") == [
        replace(SMALL, name="custom", batch=1, kv_heads=4, head_dim=128)
    ]


def test_flops():
    llama = standard_workloads()["llama3-8b"]
    assert llama.flops("forward") == 4 * 32 * 8192 * 8192 * 128 / 2
    assert llama.flops("backward") == 2.5 * llama.flops("forward")
    assert replace(llama, causal=False).flops("forward") == 2 * llama.flops("forward")
    # Keys past the last query are never seen, and queries past the last key see every key.
    assert replace(llama, kv_len=16384).flops("forward") == llama.flops("forward")
    assert replace(llama, q_len=16384).flops("forward") == 3 * llama.flops("forward")


@pytest.mark.parametrize("packed", [False, True])
def test_inputs_are_tokens_first_leaves(packed):
    q, k, v, grad_out, *_ = make_inputs(replace(SMALL, packed_qkv=packed), torch.bfloat16, CPU)
    assert q.shape == grad_out.shape == (2, 4, 33, 16)
    assert k.shape == v.shape == (2, 2, 33, 16)
    assert grad_out.transpose(1, 2).is_contiguous()
    for tensor in (q, k, v):
        assert tensor.is_leaf
        assert tensor.stride()[1:] == (16, 16 * (8 if packed else tensor.shape[1]), 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(33, 33), (7, 40), (40, 7), (5, 1)])
def test_reference_accepts_pytorch(q_len, kv_len, causal, dtype, monkeypatch):
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 200)
    inputs = make_inputs(replace(SMALL, q_len=q_len, kv_len=kv_len, causal=causal), dtype, CPU)
    assert reference.Reference(inputs).mismatch(sdpa_results(inputs)) is None


@pytest.mark.parametrize(("index", "name"), list(enumerate(["out", "dq", "dk", "dv"])))
def test_reference_rejects_each_wrong_result(index, name):
    inputs = make_inputs(SMALL, torch.bfloat16, CPU)
    expected, results = reference.Reference(inputs), sdpa_results(inputs)
    results[index][-1, -1] *= 1.1
    assert expected.mismatch(results).startswith(f"{name} has a relative error")
    results[index][1, 0, 0, 0] = torch.nan
    assert expected.mismatch(results) == f"{name} is not finite"


def test_turns_are_shuffled_and_each_follows_a_rest():
    log = []

    def turn(name):
        log.append(name)
        return [name]

    turns = {name: partial(turn, name) for name in "abc"} | {"d": raising(RuntimeError("no"))}
    gathered = take_turns(turns, rounds=6, rest=lambda: log.append("."), rng=random.Random(0))

    assert gathered == {name: [name] * 6 for name in "abc"} | {"d": Failure("refused", "no")}
    assert log.count(".") == 3 * 6 + 1
    assert all(log[at - 1] == "." for at, entry in enumerate(log) if entry != ".")
    order = [entry for entry in log if entry != "."]
    assert len({tuple(order[at : at + 3]) for at in range(0, 18, 3)}) > 1


def test_samples_with_a_late_host_count_only_as_a_last_resort():
    late = [Sample(9.0, host_was_ahead=False)] * 4
    clean = [Sample(seconds, host_was_ahead=True) for seconds in (1.0, 2.0, 7.0)]
    assert summarize(late + clean) == Timing(2.0)
    assert summarize(late) == Timing(9.0, host_bound=True)


def test_failing_contenders_are_named_and_the_rest_are_timed():
    gpu = ScriptedGpu()
    contenders = [
        gpu.contender("picky", function=raising(RuntimeError("no kernel\nand advice"))),
        gpu.contender("greedy", function=raising(torch.OutOfMemoryError())),
        gpu.contender("sloppy", function=lambda *qkv, **options: 2 * sdpa(*qkv, **options)),
        gpu.contender("good"),
    ]
    outcomes = measure_throughput([SMALL], torch.bfloat16, contenders, gpu)[0].outcomes
    assert outcomes["picky"] == Failure("refused", "no kernel")
    assert outcomes["greedy"].status == "no memory"
    assert outcomes["sloppy"].status == "wrong"
    assert outcomes["good"]["forward"].seconds == pytest.approx(1e-3)
    assert outcomes["good"]["backward"].seconds == 1


def test_every_call_is_made_inside_its_contenders_scope():
    gpu, inside, seen = ScriptedGpu(), [], []

    @contextmanager
    def scope():
        inside.append(True)
        yield
        inside.pop()

    contender = replace(gpu.contender("x", lambda _: seen.append(bool(inside)) or 1), scope=scope)
    measure_throughput([SMALL], torch.bfloat16, [contender], gpu)
    measure_host(SMALL_PLAN, torch.bfloat16, [contender], gpu)
    assert set(seen) == {True}


def test_a_fallback_is_never_timed_as_ours(monkeypatch):
    monkeypatch.delenv("TILEWAVE_STRICT", raising=False)
    outcome = measure_throughput([SMALL], torch.bfloat16, [TILEWAVE], ScriptedGpu())[0].outcomes
    assert outcome["tilewave"] == Failure("refused", "tilewave's kernels did not serve the call")
    assert "TILEWAVE_STRICT" not in os.environ


def test_flash_attention_3_is_called_tokens_first_and_only_where_its_mask_is_ours(monkeypatch):
    def flash_attn_func(*qkv, causal):
        heads_first = (tensor.transpose(1, 2) for tensor in qkv)
        return sdpa(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)

    module = SimpleNamespace(flash_attn_func=flash_attn_func)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    fa3 = find_peers()[0][-1]
    outcomes = measure_throughput([SMALL], torch.bfloat16, [fa3], ScriptedGpu())[0].outcomes
    assert set(outcomes["FA3"]) == {"forward", "backward"}
    oblong = make_inputs(replace(SMALL, kv_len=50), torch.bfloat16, CPU)
    assert "bottom-right" in attempt(partial(fa3.bind, oblong)).reason

    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    peers, missing = find_peers()
    assert ([peer.name for peer in peers], list(missing)) == (["cuDNN", "FA2"], ["FA3"])


def test_geometric_means_cover_the_workloads_that_both_ran():
    def timed(forward, backward):
        return {"forward": Timing(forward), "backward": Timing(backward)}

    theirs = [timed(2, 1), timed(8, 4), Failure("refused", "")]
    results = [Result(SMALL, {"tilewave": timed(1, 4), "peer": peer}) for peer in theirs]
    means = throughput_section(results, ["peer"])["geometric_mean_speed_up"]
    assert means == {"peer": pytest.approx({"workloads": 2, "forward": 4, "backward": 0.5})}


def test_the_best_peer_is_chosen_for_each_workload_and_direction():
    def result(name, *outcomes):
        timed = [
            dict(zip(("forward", "backward"), map(Timing, each), strict=True))
            if each
            else Failure("refused", "")
            for each in outcomes
        ]
        return Result(
            replace(SMALL, name=name), dict(zip(("tilewave", "a", "b"), timed, strict=True))
        )

    results = [
        result("split", (1, 4), (2, 9), (3, 2)),
        result("one peer", (1, 1), None, (8, 2)),
        result("no peer", (1, 1), None, None),
        result("not ours", None, (1, 1), (1, 1)),
    ]
    section = throughput_section(results, ["a", "b"])
    split, _, *uncovered = section["workloads"]
    assert split["best_peer"] == {"forward": "a", "backward": "b"}
    assert split["over_best_peer"] == pytest.approx({"forward": 2, "backward": 0.5, "sum": 0.8})
    assert [row["over_best_peer"] for row in uncovered] == [{}, {}]
    summary = section["over_best_peer"]
    assert summary["workloads"] == 2
    assert summary["geometric_mean"] == pytest.approx({"forward": 4, "backward": 1, "sum": 2})
    assert summary["lowest"]["sum"] == {"speed_up": pytest.approx(0.8), "workload": "split"}


def test_a_stall_at_new_lengths_shows_even_when_contenders_share_kernels():
    gpu, seen = ScriptedGpu(), set()

    def stalling(length):
        seconds = 0.002 if length in seen else 0.1
        seen.add(length)
        return seconds

    contenders = [gpu.contender("a", stalling), gpu.contender("b", stalling), gpu.contender("c")]
    figures = measure_host(SMALL_PLAN, torch.bfloat16, contenders, gpu)
    assert [f.new_over_repeated for f in figures.values()] == pytest.approx([50, 50, 1])
    assert figures["a"].new_length_ms == pytest.approx(100)
    assert figures["a"].peak_bytes[8] == 2 * figures["a"].peak_bytes[4]


@pytest.fixture
def scripted(monkeypatch):
    """Runs the whole command on the CPU, beside a peer that is slower and one that refuses."""
    gpu = ScriptedGpu()
    peers = [
        gpu.contender("slow", lambda _length: 3e-3),
        gpu.contender("picky", function=raising(RuntimeError("not [/this] shape"))),
    ]
    monkeypatch.setattr(_device, "why_no_kernels", lambda: None)
    monkeypatch.setattr(command, "Gpu", lambda: gpu)
    monkeypatch.setattr(command, "HOST_PLAN", SMALL_PLAN)
    monkeypatch.setattr(command, "TILEWAVE", gpu.contender("tilewave"))
    monkeypatch.setattr(command, "TILEWAVE_ENABLED", gpu.contender("tilewave.enable()"))
    monkeypatch.setattr(command, "find_peers", lambda: (peers, {"FA3": "absent"}))


@pytest.mark.usefixtures("scripted")
def test_the_json_outlives_a_failure_to_print(monkeypatch, tmp_path):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "print_report", fail)
    path = tmp_path / "report.json"
    assert main([*SMALL_FLAGS, "--json", str(path)]) != 0
    assert len(json.loads(path.read_text())["workloads"]) == 1


@pytest.mark.usefixtures("scripted")
def test_json_alone_goes_to_stdout(capsys):
    assert main([*SMALL_FLAGS, "--host", "--json"]) == 0
    out, tables = capsys.readouterr()
    report = json.loads(out)
    (row,) = report["workloads"]
    assert report["format_version"] == 1
    assert row["results"]["slow"]["forward"]["tflops"] == pytest.approx(4 * 2 * 33 * 33 * 16 / 3e9)
    assert row["speed_up"] == {"slow": pytest.approx({"forward": 3, "backward": 1})}
    assert report["host"]["results"]["picky"]["status"] == "refused"
    for text in ("Scripted [card]", "3.00x", "not [/this] shape", "FA3 is left out", "new length"):
        assert text in tables
    assert row["over_best_peer"] == pytest.approx({"forward": 3, "backward": 1, "sum": 1003 / 1001})
    assert re.search(r"geometric mean +3.000x +1.000x +1.002x", tables)


@pytest.mark.usefixtures("scripted")
def test_without_our_figure_the_report_is_written_and_the_command_fails(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(command, "TILEWAVE", TILEWAVE)
    path = tmp_path / "report.json"
    assert main([*SMALL_FLAGS, "--json", str(path)]) == 1
    out, err = capsys.readouterr()
    assert "geometric mean" in out
    assert "no figure for tilewave's kernels on custom" in err
    assert json.loads(path.read_text())["workloads"][0]["results"]["slow"]["status"] == "ok"


@pytest.mark.gpu
def test_on_a_gpu_the_figures_are_plausible(capsys):
    assert main(["bench", "attention", "--workload", "nanogpt-1k", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["workloads"][0]["results"]
    for name in ("tilewave", "cuDNN", "FA2"):
        for direction in ("forward", "backward"):
            assert 10 < results[name][direction]["tflops"] < 1000


def square(x):
    return x @ x


def square_and_reraise(x):
    try:
        return x @ x
    except RuntimeError:
        raise


def refuse(x):
    raise ValueError("no matmul of this shape")


@pytest.mark.parametrize("function", [square, square_and_reraise, refuse])
def test_a_refusal_under_the_compiler_keeps_its_cause(function):
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    failure = attempt(partial(compiled, torch.ones(2, 3)))
    assert failure.status == "refused"
    assert "matmul" in failure.reason
    assert "FakeTensor" not in failure.reason
    assert "Hint" not in failure.reason
