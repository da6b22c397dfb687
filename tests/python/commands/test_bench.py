"""`tilewave bench attention`. On the CPU, a scripted device stands in for the instruments."""

import json
import os
import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from scripted_gpu import (
    CPU,
    SMALL,
    SMALL_LINE,
    ScriptedGpu,
    bench,
    doubled,
    raising,
    refused,
    select,
    timed_row,
)
from tilewave.bench.attention import command, host, reference
from tilewave.bench.attention.report import throughput_section
from tilewave.bench.bursts import Bursts, timing
from tilewave.bench.contenders import TILEWAVE, Contender, bind_sdpa, find_peers
from tilewave.bench.failures import Roster, WrongResultError, attempt
from tilewave.bench.gpu import Sample
from tilewave.bench.turns import take_turns
from tilewave.bench.workloads import make_inputs, standard_workloads
from tilewave.cli import main


@pytest.fixture
def gpu(monkeypatch):
    """Runs the whole command on the CPU, beside a peer that is slower and one that refuses."""
    small = {
        "_SHAPE": SMALL,
        "_NEW_LENGTHS": (10, 20),
        "_CALL_LENGTH": 2,
        "_MEMORY_LENGTHS": (4, 8),
    }
    for name, value in small.items():
        monkeypatch.setattr(host, name, value)
    gpu = ScriptedGpu()
    peers = [gpu.contender("slow", 3e-3), gpu.failing("picky", RuntimeError("not [/this] shape"))]
    return gpu.install(monkeypatch, peers, TILEWAVE_ENABLED=gpu.contender("tilewave.enable()"))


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
    reference.Reference(inputs).check(sdpa_results(inputs))


@pytest.mark.parametrize(("index", "name"), list(enumerate(["out", "dq", "dk", "dv"])))
def test_reference_rejects_each_wrong_result(index, name):
    inputs = make_inputs(SMALL, torch.bfloat16, CPU)
    expected, results = reference.Reference(inputs), sdpa_results(inputs)
    results[index][-1, -1] *= 1.1
    with pytest.raises(WrongResultError, match=f"^{name} has a relative error"):
        expected.check(results)
    results[index][1, 0, 0, 0] = torch.nan
    with pytest.raises(WrongResultError, match=f"^{name} is not finite$"):
        expected.check(results)


def test_turns_are_shuffled_and_each_follows_a_rest():
    log = []
    gpu = SimpleNamespace(rest=lambda _: log.append("."), device_times=lambda call, *_: call())
    calls = [Contender(name, lambda name=name: log.append(name) or name) for name in "abc"]
    roster = Roster([*calls, Contender("d", raising(RuntimeError("no")))])
    turns = roster.turns(lambda each: Bursts().turn(gpu, each.bind))
    samples = take_turns(turns, rounds=6, seed="")

    results = roster.results(lambda each: {"samples": samples[each]})
    expected = {name: {"status": "ok", "samples": [name] * 6} for name in "abc"}
    assert results == expected | {"d": refused("no")}
    assert log.count(".") == 3 * 6 + 1
    assert all(log[at - 1] == "." for at, entry in enumerate(log) if entry != ".")
    order = [entry for entry in log if entry != "."]
    assert len({tuple(order[at : at + 3]) for at in range(0, 18, 3)}) > 1


def test_samples_with_a_late_host_count_only_as_a_last_resort():
    late = [Sample(9.0, host_was_ahead=False)] * 4
    clean = [Sample(seconds, host_was_ahead=True) for seconds in (1.0, 2.0, 7.0)]
    assert timing([late, clean]) == {"ms": 2000, "host_bound": False}
    assert timing([late]) == {"ms": 9000, "host_bound": True}


def test_failing_contenders_are_named_and_the_rest_are_timed(gpu):
    results = gpu.results(
        SMALL,
        gpu.failing("picky", RuntimeError("no kernel\nand advice")),
        gpu.failing("greedy", torch.OutOfMemoryError()),
        gpu.contender("sloppy", function=doubled),
        gpu.contender("good"),
    )
    assert results["picky"] == refused("no kernel")
    assert results["greedy"]["status"] == "no memory"
    assert results["sloppy"]["status"] == "wrong"
    assert results["good"]["forward"]["ms"] == pytest.approx(1)
    assert results["good"]["backward"]["ms"] == 1000


def test_every_call_is_made_inside_its_contenders_scope(gpu):
    inside, seen = [], []

    @contextmanager
    def scope():
        inside.append(True)
        yield
        inside.pop()

    contender = replace(gpu.contender("x", lambda _: seen.append(bool(inside)) or 1), scope=scope)
    gpu.results(SMALL, contender)
    host.measure_host(torch.bfloat16, [contender], gpu)
    assert set(seen) == {True}


def test_a_fallback_is_never_timed_as_ours(monkeypatch):
    monkeypatch.delenv("TILEWAVE_STRICT", raising=False)
    results = ScriptedGpu().results(SMALL, TILEWAVE)
    assert results["tilewave"] == refused("tilewave's kernels did not serve the call")
    assert "TILEWAVE_STRICT" not in os.environ


def test_flash_attention_3_is_called_tokens_first_and_only_where_its_mask_is_ours(monkeypatch):
    def flash_attn_func(*qkv, causal):
        heads_first = (tensor.transpose(1, 2) for tensor in qkv)
        return sdpa(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)

    module = SimpleNamespace(flash_attn_func=flash_attn_func)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    fa3 = find_peers()[0][-1]
    assert set(ScriptedGpu().results(SMALL, fa3)["FA3"]) == {"status", "forward", "backward"}
    oblong = make_inputs(replace(SMALL, kv_len=50), torch.bfloat16, CPU)
    assert "bottom-right" in attempt(partial(fa3.bind, oblong)).reason

    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    peers, missing = find_peers()
    assert ([peer.name for peer in peers], list(missing)) == (["cuDNN", "FA2"], ["FA3"])


def test_geometric_means_cover_the_workloads_that_both_ran():
    rows = [timed_row(SMALL, tilewave=(1, 4), peer=times) for times in ((2, 1), (8, 4), None)]
    means = throughput_section(rows, ["peer"])["geometric_mean_speed_up"]
    assert means == {"peer": pytest.approx({"workloads": 2, "forward": 4, "backward": 0.5})}


def test_the_best_peer_is_chosen_for_each_workload_and_direction():
    rows = [
        timed_row(replace(SMALL, name="split"), tilewave=(1, 4), a=(2, 9), b=(3, 2)),
        timed_row(SMALL, tilewave=(1, 1), a=None, b=(8, 2)),
        timed_row(SMALL, tilewave=(1, 1), a=None, b=None),
        timed_row(SMALL, tilewave=None, a=(1, 1), b=(1, 1)),
    ]
    section = throughput_section(rows, ["a", "b"])
    split, _, *uncovered = section["workloads"]
    assert split["best_peer"] == {"forward": "a", "backward": "b"}
    assert split["over_best_peer"] == pytest.approx({"forward": 2, "backward": 0.5, "sum": 0.8})
    assert [row["over_best_peer"] for row in uncovered] == [{}, {}]
    summary = section["over_best_peer"]
    assert summary["workloads"] == 2
    assert summary["geometric_mean"] == pytest.approx({"forward": 4, "backward": 1, "sum": 2})
    assert summary["lowest"]["sum"] == {"speed_up": pytest.approx(0.8), "workload": "split"}


def test_a_stall_at_new_lengths_shows_even_when_contenders_share_kernels(gpu):
    seen = set()

    def stalling(length):
        seconds = 0.002 if length in seen else 0.1
        seen.add(length)
        return seconds

    contenders = [gpu.contender("a", stalling), gpu.contender("b", stalling), gpu.contender("c")]
    results = host.measure_host(torch.bfloat16, contenders, gpu)["results"]
    assert [each["new_over_repeated"] for each in results.values()] == pytest.approx([50, 50, 1])
    assert results["a"]["new_length_ms"] == pytest.approx(100)
    assert results["a"]["peak_bytes"][8] == 2 * results["a"]["peak_bytes"][4]


def test_the_json_outlives_a_failure_to_print(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(command, "print_report", raising(KeyboardInterrupt))
    path = tmp_path / "report.json"
    assert main(["bench", *SMALL_LINE.split(), "--json", str(path)]) != 0
    assert len(json.loads(path.read_text())["workloads"]) == 1


def test_json_alone_goes_to_stdout(gpu, capsys):
    report, tables = bench(capsys, f"{SMALL_LINE} --host")
    (row,) = report["workloads"]
    assert report["format_version"] == 1
    assert row["results"]["slow"]["forward"]["tflops"] == pytest.approx(4 * 2 * 33 * 33 * 16 / 3e9)
    assert row["speed_up"] == {"slow": pytest.approx({"forward": 3, "backward": 1})}
    assert report["host"]["results"]["picky"]["status"] == "refused"
    for text in ("Scripted [card]", "3.00x", "not [/this] shape", "peer is left out", "new length"):
        assert text in tables
    assert row["over_best_peer"] == pytest.approx({"forward": 3, "backward": 1, "sum": 1003 / 1001})
    assert re.search(r"geometric mean +3.000x +1.000x +1.002x", tables)


def test_without_our_figure_the_report_is_written_and_the_command_fails(
    gpu, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(command, "TILEWAVE", TILEWAVE)
    path = tmp_path / "report.json"
    assert main(["bench", *SMALL_LINE.split(), "--json", str(path)]) == 1
    out, err = capsys.readouterr()
    assert "geometric mean" in out
    assert "no figure for tilewave's kernels on custom" in err
    assert json.loads(path.read_text())["workloads"][0]["results"]["slow"]["status"] == "ok"


@pytest.mark.gpu
def test_on_a_gpu_the_figures_are_plausible(capsys):
    results = bench(capsys, "attention --workload nanogpt-1k")[0]["workloads"][0]["results"]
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
