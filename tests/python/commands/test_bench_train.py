"""`tilewave bench train`: its jobs, in their tiny sizes, and whole runs."""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import DataCollatorWithFlattening

import tilewave
from scripted_gpu import CPU, bench, raising
from tilewave._commands.blocks import blocks_of
from tilewave.bench.contenders import CUDNN, PYTORCH_DEFAULT
from tilewave.bench.train import command, compiling, measure, names, training
from tilewave.bench.train.batches import make_batch
from tilewave.bench.train.jobs import JOBS
from tilewave.bench.train.models import build_model
from tilewave.bench.train.runs import Run
from tilewave.cli import main
from train_outcomes import MATH, outcome


def tiny(name):
    if JOBS[name].lora:
        pytest.importorskip("peft")
    return JOBS[name].shrunk()


def measured(job, *contenders):
    with mock.patch.object(measure, "contenders_in", return_value=contenders):
        return measure.measure_job(job, CPU, (), lambda _stage: None)


def through(function):
    """A scope in which `function` takes the place of PyTorch's."""
    return partial(mock.patch.object, torch.nn.functional, "scaled_dot_product_attention", function)


@pytest.fixture
def attention_calls():
    """Each call's (query, key, value, mask)."""
    calls = []

    def record(q, k, v, attn_mask=None, **options):
        calls.append((q, k, v, attn_mask))
        return sdpa(q, k, v, attn_mask, **options)

    with through(record)():
        yield calls


@pytest.mark.parametrize(
    ("name", "parameters", "blocks"),
    [
        ("lora", 8_030_261_248 + 32 * 8 * (8192 + 5120), 32),
        ("llama", 8_030_261_248 - 18 * 218_112_000, 14),
        ("qwen3", 1_720_574_976, 28),
        ("gemma3", 999_885_952, 26),
        ("gpt2-1k", 124_439_808, 12),
    ],
)
def test_full_models_have_their_published_sizes(name, parameters, blocks):
    tiny(name)
    model = build_model(JOBS[name], torch.device("meta"))
    assert sum(weight.numel() for weight in model.parameters()) == parameters
    assert len(blocks_of(model)) == blocks


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if not job.compiled])
def test_the_count_of_calls_and_their_arguments(name, attention_calls):
    job = tiny(name)
    shared = training.Training(job, CPU)
    before = [weight.clone() for weight in shared.model.parameters()]
    shared.step(make_batch(job, shared.model.config, job.length, CPU))

    blocks = len(blocks_of(shared.model))
    assert len(attention_calls) == blocks * (2 if job.lora else 1)
    assert shared.attention_calls == {"forward": len(attention_calls), "backward": blocks}
    assert all(map(torch.equal, before, shared.model.parameters()))
    assert {weight.dtype for weight in before} == {job.dtype}
    assert any(mask is not None for *_, mask in attention_calls) == job.needs_mask
    for q, k, v, _ in attention_calls:
        assert v.dtype == (torch.bfloat16 if job.autocast else job.dtype)
        assert (q.untyped_storage() is k.untyped_storage()) == (job.model == "GPT-2")


def test_every_job_runs_and_the_cpu_gets_no_speed_up(no_gpu, tmp_path, capsys, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setenv("TILEWAVE_PEAK_TFLOPS", "100")
    path, picture = tmp_path / "report.json", tmp_path / "plot.svg"
    flags = f"--tiny --contender cuDNN efficient tilewave fused --json {path} --plot {picture}"
    assert main(["bench", "train", *flags.split()]) == 0

    report = json.loads(path.read_text())
    assert (report["format_version"], report["benchmark"]) == (1, "train")
    assert [row["name"] for row in report["jobs"]] == list(JOBS)
    for row in report["jobs"]:
        ours, results = row["results"]["tilewave"], row["results"]
        assert (row["served_every_call"], row["speed_up"]) == (False, {})
        assert results["cuDNN"]["status"] == "refused"
        assert ("efficient" in results) == (
            row["name"] in ("lora", "lora-packed", "gemma3", "llama-fp32", "vision")
        )
        assert (row["fused"]["kernels_ran"], row["fused"]["over_stock"]) == (False, None)
        assert results["fused"]["gradient_distance"] < 0.02
        assert row["fused"]["handed_back"] >= results["fused"]["layer_calls"]["handed_back"] > 0
        assert 0 < ours["mfu"] < 1
        assert 0 < ours["profile"]["attention_ms"] < ours["profile"]["busy_ms"]
        assert len(ours["steps"]) == 2
        assert ours["gradient_distance"] < 0.01
        assert "No viable backend" in results["cuDNN"]["reason"]
    assert "kernels do not run" in capsys.readouterr().out
    assert "gpt2-2k-compiled" in picture.read_text()


def test_each_length_is_new_to_cudnn_and_to_the_default(monkeypatch, attention_calls):
    lengths = {}

    def watched(contender):
        @contextmanager
        def scope():
            attention_calls.clear()
            yield
            lengths.setdefault(contender.name, []).append(attention_calls[0][0].shape[2])

        return replace(contender, scope=scope)

    job = tiny("lora")
    monkeypatch.setattr(names, "RESTRICTED", ())
    results = measured(job, watched(PYTORCH_DEFAULT), watched(CUDNN), MATH)

    # The check, an odd length, one step for the allocator, the timed steps and the profile.
    assert lengths == {"PyTorch": [8, 9, 64, 43, 55, 43], "cuDNN": [8, 9, 35, 47, 35]}
    tokens = {name: [step["tokens"] for step in each["steps"]] for name, each in results.items()}
    assert tokens["PyTorch"] == tokens["math"] == [count + 8 for count in tokens["cuDNN"]]
    for step in results["math"]["steps"]:
        assert step["length"] < step["tokens"] < 2 * step["length"]
        assert step["repeat_ms"]


@pytest.mark.parametrize("shorter_by", [0, 16])
def test_a_packed_batch_is_the_collator_s_and_has_the_padded_one_s_loss(shorter_by):
    job = replace(tiny("lora"), dtype=torch.float32)
    model = build_model(job, CPU)
    padded, packed = (
        make_batch(each, model.config, 55, CPU).shortened(shorter_by)
        for each in (job, tiny("lora-packed"))
    )
    rows = zip(padded.text["input_ids"].tolist(), padded.row_lengths, strict=True)
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    collated = collate([{"input_ids": row[:length]} for row, length in rows])
    torch.testing.assert_close(packed.arguments(), collated)
    torch.testing.assert_close(model(**packed.arguments()).loss, model(**padded.arguments()).loss)


@pytest.mark.parametrize("name", ["lora", "lora-packed"])
def test_start_up_meets_every_alignment_that_is_timed(name):
    job, config = JOBS[name], build_model(tiny(name), CPU).config

    def alignments(lengths):
        batches = (make_batch(job, config, length, CPU) for length in lengths)
        return {math.gcd(batch.arguments()["input_ids"].shape[1], 8) for batch in batches}

    assert alignments(job.start_up_lengths) == alignments(job.lengths)
    assert max(job.start_up_lengths) < min(job.lengths)


def test_no_two_full_lengths_meet():
    job = JOBS["lora"]
    shorter = [length - by for length in job.lengths for by in measure._SHORTER_BY.values()]
    lengths = [job.checked_length, job.length, *job.start_up_lengths, *job.lengths, *shorter]
    assert job.start_up_lengths == [1025, 1026]
    assert len(set(lengths)) == len(lengths)
    assert max(lengths) == 8192


def test_warming_up_cublas_runs_one_block_and_leaves_the_model_whole(attention_calls):
    shared = training.Training(job := tiny("lora"), CPU)
    batch = make_batch(job, shared.model.config, 20, CPU)
    shared.warm_up_cublas([batch])
    assert len(attention_calls) == 2  # With its recomputation.
    assert all(weight.grad is None for weight in shared.model.parameters())
    shared.step(batch)
    assert len(attention_calls) == 2 + 2 * job.layers


@pytest.mark.parametrize("name", ["llama-compiled", "gpt2-1k-compiled"])
def test_each_contender_compiles_one_graph_of_its_own(name):
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    results = measured(replace(tiny(name), layers=JOBS[name].layers), PYTORCH_DEFAULT, MATH)
    assert counters["stats"]["unique_graphs"] == before + 2
    assert [each["profile"]["backends"] for each in results.values()] == [["FA2"], []]


@pytest.mark.parametrize("name", ["lora", "lora-packed"])
def test_checkpointed_blocks_compile(name):
    results = measure.measure_job(tiny(name), CPU, [names.COMPILED], lambda _stage: None)
    assert results[names.COMPILED]["gradient_distance"] < 0.02


def test_a_failed_compilation_gives_its_cause(monkeypatch):
    monkeypatch.setattr(compiling, "_own_backend", lambda _: raising(RuntimeError("no compiler")))
    assert "no compiler" in measured(tiny("gpt2-1k-compiled"), PYTORCH_DEFAULT)["PyTorch"]["reason"]


@pytest.mark.parametrize(
    ("name", "factor", "status", "reason"),
    [
        ("peer", lambda: float("nan"), "wrong", "not finite"),
        ("peer", lambda: -1, "wrong", "from PyTorch's"),
        ("peer", raising(torch.OutOfMemoryError), "no memory", "memory"),
        ("cuDNN", lambda: 1, "wrong", "ran on FA2"),
    ],
)
def test_a_bad_contender_spoils_no_other(name, factor, status, reason):
    scope = through(lambda *args, **options: sdpa(*args, **options) * factor())
    results = measured(tiny("llama"), PYTORCH_DEFAULT, replace(MATH, name=name, scope=scope), MATH)
    assert results[name]["status"] == status
    assert reason in results[name]["reason"]
    assert 0 < results["math"]["gradient_distance"] < 0.05


@pytest.mark.parametrize(
    ("name", "heads"),  # Only the encoder of the images has two.
    [("llama", None), ("gpt2-1k", None), ("lora", None), ("vision", 4), ("vision", 2)],
)
def test_a_backward_pass_that_skips_a_gradient_is_wrong(name, heads):
    def skipping(index, *args, **options):
        if heads in (None, args[0].size(1)):
            args = [*args[:index], args[index].detach() + 0 * args[index], *args[index + 1 :]]
        return sdpa(*args, **options)

    trained = (0, 2) if name == "lora" else (0, 1, 2)
    bad = [replace(MATH, name=str(i), scope=through(partial(skipping, i))) for i in trained]
    results = measured(tiny(name), PYTORCH_DEFAULT, *bad, MATH)
    assert [results[each.name]["status"] for each in bad] == ["wrong"] * len(bad)
    assert results["math"]["gradient_distance"] < 0.05


def test_a_job_that_cannot_be_built_is_reported_and_the_rest_go_on(no_gpu, monkeypatch, capsys):
    def build(job, device):
        if job.name == "llama":
            raise torch.OutOfMemoryError
        return build_model(job, device)

    monkeypatch.setattr(training, "build_model", build)
    monkeypatch.setitem(sys.modules, "peft", None)
    report, err = bench(capsys, "train --tiny --job lora llama gpt2-1k --contender fused", status=1)
    assert [row["status"] for row in report["jobs"]] == ["refused", "no memory", "ok"]
    assert "pip install peft" in err
    assert err.endswith("no figure for tilewave's kernels on lora, llama\n")


def test_finished_jobs_outlive_a_fault(no_gpu, monkeypatch, tmp_path):
    path, seen = tmp_path / "report.json", []

    def measure_job(job, *_):
        if job.name == "vision":
            seen.extend(row["name"] for row in json.loads(path.read_text())["jobs"])
            raise torch.AcceleratorError("an illegal address\nadvice")
        return {"tilewave": outcome([1.0])}

    monkeypatch.setattr(command, "measure_job", measure_job)
    line = f"bench train --tiny --job llama vision gpt2-1k --json {path} --plot {path}.png"
    assert main(line.split()) == 1
    reasons = [row.get("reason") for row in json.loads(path.read_text())["jobs"]]
    assert (seen, reasons) == (["llama"], [None, *["during vision: an illegal address"] * 2])


@pytest.mark.parametrize("to_file", [False, True])
@pytest.mark.parametrize("ended", [[], ["llama"]])
def test_finished_jobs_outlive_an_interrupt(ended, to_file, no_gpu, monkeypatch, tmp_path, capsys):
    def measure_job(job, *_):
        if job.name not in ended:
            raise KeyboardInterrupt
        return {"tilewave": outcome([1.0])}

    monkeypatch.setattr(command, "measure_job", measure_job)
    (path := tmp_path / "report.json").write_text("earlier")
    line = f"bench train --tiny --job llama vision --json {path if to_file else ''}"
    assert main(line.split()) == 130
    written = path.read_text() if to_file else capsys.readouterr().out
    if ended:
        assert [row["name"] for row in json.loads(written)["jobs"]] == ended
    else:
        assert written == ("earlier" if to_file else "")


@pytest.mark.parametrize(("closed", "status"), [("stderr", 0), ("stdout", 1)])
def test_a_closed_pipe_ends_the_run_only_if_it_is_stdout(closed, status):
    reading, writing = os.pipe()
    os.close(reading)
    line = "-m tilewave bench train --tiny --job gpt2-1k --contender tilewave" + " --json" * (
        closed == "stderr"
    )
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | {closed: writing}
    done = subprocess.run([sys.executable, *line.split()], check=False, **streams)
    os.close(writing)
    assert done.returncode == status
    if closed == "stderr":
        assert [row["status"] for row in json.loads(done.stdout)["jobs"]] == ["ok"]
    else:
        assert b"Traceback" not in done.stderr


def test_a_run_on_the_cpu_prints_no_error():
    line = "-m tilewave bench train --tiny --job gpt2-1k --contender tilewave"
    hidden = {name: text for name, text in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    hidden["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        [sys.executable, *line.split()], capture_output=True, env=hidden, check=True
    )
    assert b"no speed-ups" in done.stdout
    assert b"ERROR" not in done.stderr


def test_served_calls_are_those_of_a_run_s_own_turns(monkeypatch):
    served = Counter(forward=7, backward=7)
    monkeypatch.setattr(tilewave, "stats", lambda: {"served": dict(served)})

    @contextmanager
    def scope():
        yield
        served.update(forward=2, backward=1)

    shared = training.Training(job := tiny("gpt2-1k"), CPU)
    batch = make_batch(job, shared.model.config, 8, CPU)
    ours, peer = (Run(each, shared, [batch]) for each in (replace(MATH, scope=scope), MATH))
    for run in (ours, peer, ours):
        run.untimed_step(batch)
    assert ours.counted("served", *served) == {"forward": 4, "backward": 2}
    assert ours.model_calls == {"forward": 4, "backward": 4}
    assert peer.counted("served", *served) == {"forward": 0, "backward": 0}


@pytest.mark.gpu
def test_tiny_jobs_on_the_gpu(capsys):
    pytest.importorskip("peft")
    line = "train --tiny --job lora llama-fp32 vision gpt2-1k --contender tilewave fused"
    for row in bench(capsys, line)[0]["jobs"]:
        assert row["speed_up"]["PyTorch"] > 0
        assert row["fused"]["over_stock"] > 0
        for name in ("PyTorch", "tilewave", "fused"):
            profile = row["results"][name]["profile"]
            assert 0 < profile["attention_ms"] < profile["busy_ms"], (row["name"], name)
