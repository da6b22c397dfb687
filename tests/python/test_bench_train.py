"""`tilewave bench train`: its jobs, in their tiny sizes, and what it makes of their steps."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewave
from tilewave import _device
from tilewave.bench.contenders import CUDNN, PYTORCH_DEFAULT
from tilewave.bench.failures import Failure
from tilewave.bench.train import breakdown, command, measure, plot, training
from tilewave.bench.train.batches import make_batch
from tilewave.bench.train.breakdown import Breakdown, Kernel, Operator
from tilewave.bench.train.jobs import JOBS
from tilewave.bench.train.models import blocks_of, build_model
from tilewave.bench.train.report import job_row
from tilewave.bench.train.runs import Run, Step
from tilewave.cli import main

CPU = torch.device("cpu")
MATH = replace(PYTORCH_DEFAULT, name="math", scope=partial(sdpa_kernel, SDPBackend.MATH))


def tiny(name):
    if JOBS[name].lora:
        pytest.importorskip("peft")
    return JOBS[name].shrunk()


def measured(job):
    return measure.measure_job(job, CPU, lambda _stage: None)


@pytest.fixture
def attention_calls(monkeypatch):
    """Each call's (query, key, value, mask)."""
    calls, original = [], torch.nn.functional.scaled_dot_product_attention

    def record(q, k, v, attn_mask=None, **options):
        calls.append((q, k, v, attn_mask))
        return original(q, k, v, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    return calls


def use_contenders(monkeypatch, *contenders):
    monkeypatch.setattr(measure, "contenders_in", lambda _job, _device: contenders)


@pytest.mark.parametrize(
    ("name", "parameters", "blocks"),
    [
        ("lora", 8_030_261_248 + 32 * 8 * (8192 + 5120), 32),
        ("llama", 8_030_261_248 - 18 * 218_112_000, 14),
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
    for q, k, _, mask in attention_calls:
        assert (q.dtype, mask is not None) == (job.dtype, job.padded)
        assert (q.untyped_storage() is k.untyped_storage()) == (job.model == "GPT-2")


def test_every_job_runs_and_the_cpu_gets_no_speed_up(no_gpu, tmp_path, capsys, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setenv("TILEWAVE_PEAK_TFLOPS", "100")
    path, picture = tmp_path / "report.json", tmp_path / "plot.svg"
    assert main(["bench", "train", "--tiny", "--json", str(path), "--plot", str(picture)]) == 0

    report = json.loads(path.read_text())
    assert (report["format_version"], report["benchmark"]) == (1, "train")
    assert [row["name"] for row in report["jobs"]] == list(JOBS)
    for row in report["jobs"]:
        ours, results = row["results"]["tilewave"], row["results"]
        assert (row["served_every_call"], row["speed_up"]) == (False, {})
        assert results["cuDNN"]["status"] == "refused"
        assert ("efficient" in results) == (row["name"] in ("lora", "llama-fp32", "vision"))
        assert 0 < ours["mfu"] < 1
        assert 0 < ours["profile"]["attention_ms"] < ours["profile"]["busy_ms"]
        assert len(ours["steps"]) == 2
        assert ours["gradient_distance"] < 0.01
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
    monkeypatch.setattr(measure, "CUDNN", watched(CUDNN))
    monkeypatch.setattr(measure, "_PINNED", ())
    use_contenders(monkeypatch, watched(PYTORCH_DEFAULT), measure.CUDNN, MATH)
    outcomes = measured(job)

    # The check, one step for the allocator, the timed steps and the profile.
    assert lengths == {"PyTorch": [8, 64, 29, 55, 29], "cuDNN": [8, 21, 47, 21]}
    tokens = {name: [step.tokens for step in each.steps] for name, each in outcomes.items()}
    assert tokens["PyTorch"] == tokens["math"] == [count + 8 for count in tokens["cuDNN"]]
    assert all(step.length < step.tokens < 2 * step.length for step in outcomes["math"].steps)
    assert all(step.repeat_ms for step in outcomes["math"].steps)


def test_no_two_full_lengths_meet():
    job = JOBS["lora"]
    shorter = [length - 8 for length in job.lengths]
    lengths = [job.checked_length, job.length, *job.lengths, *shorter]
    assert len(set(lengths)) == len(lengths)
    assert max(lengths) == 8192


def test_a_rehearsal_runs_one_block_and_leaves_the_model_whole(attention_calls):
    shared = training.Training(job := tiny("lora"), CPU)
    batch = make_batch(job, shared.model.config, 20, CPU)
    shared.rehearse([batch])
    assert len(attention_calls) == 2  # With its recomputation.
    assert all(weight.grad is None for weight in shared.model.parameters())
    shared.step(batch)
    assert len(attention_calls) == 2 + 2 * job.layers


@pytest.mark.parametrize("name", ["llama-compiled", "gpt2-1k-compiled"])
def test_each_contender_compiles_one_graph_of_its_own(name, monkeypatch):
    from torch._dynamo.utils import counters

    use_contenders(monkeypatch, PYTORCH_DEFAULT, MATH)
    before = counters["stats"]["unique_graphs"]
    outcomes = measured(replace(tiny(name), layers=JOBS[name].layers))
    assert counters["stats"]["unique_graphs"] == before + 2
    assert [each.breakdown.backends for each in outcomes.values()] == [["FA2"], []]


def test_a_failed_compilation_gives_its_cause(monkeypatch):
    def backend(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(training, "_own_backend", lambda _name: backend)
    use_contenders(monkeypatch, PYTORCH_DEFAULT)
    assert "no compiler" in measured(tiny("gpt2-1k-compiled"))["PyTorch"].reason


@contextmanager
def attention_times(factor):
    original = torch.nn.functional.scaled_dot_product_attention
    with pytest.MonkeyPatch.context() as patch:
        scaled = lambda *args, **options: original(*args, **options) * factor()  # noqa: E731
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", scaled)
        yield


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("name", "factor", "status", "reason"),
    [
        ("peer", lambda: float("nan"), "wrong", "not finite"),
        ("peer", lambda: -1, "wrong", "from PyTorch's"),
        ("peer", run_out_of_memory, "no memory", "memory"),
        ("cuDNN", lambda: 1, "wrong", "ran on FA2"),
    ],
)
def test_a_bad_contender_spoils_no_other(name, factor, status, reason, monkeypatch):
    bad = replace(PYTORCH_DEFAULT, name=name, scope=partial(attention_times, factor))
    use_contenders(monkeypatch, PYTORCH_DEFAULT, bad, MATH)
    outcomes = measured(tiny("llama"))
    assert outcomes[name].status == status
    assert reason in outcomes[name].reason
    assert 0 < outcomes["math"].gradient_distance < 0.05


def test_a_job_that_cannot_be_built_is_reported_and_the_rest_go_on(no_gpu, monkeypatch, capsys):
    def build(job, device):
        return run_out_of_memory() if job.name == "llama" else build_model(job, device)

    monkeypatch.setattr(training, "build_model", build)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(["bench", "train", "--tiny", "--json", "--job", "lora", "llama", "gpt2-1k"]) == 1
    out, err = capsys.readouterr()
    assert [row["status"] for row in json.loads(out)["jobs"]] == ["refused", "no memory", "ok"]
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
    line = "-m tilewave bench train --tiny --job gpt2-1k" + " --json" * (closed == "stderr")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | {closed: writing}
    done = subprocess.run([sys.executable, *line.split()], check=False, **streams)
    os.close(writing)
    assert done.returncode == status
    if closed == "stderr":
        assert [row["status"] for row in json.loads(done.stdout)["jobs"]] == ["ok"]
    else:
        assert b"Traceback" not in done.stderr


def outcome(times, repeats=None, served=4, peak_bytes=1000):
    steps = [
        Step(10, 100, ms, repeat, peak_bytes)
        for ms, repeat in zip(times, repeats or [None] * len(times), strict=True)
    ]
    calls = {"forward": 4, "backward": 4}
    profile = Breakdown(1.0, 0.1, 5.0, ["cuDNN"])
    return measure.Measured(steps, 0.4, 0.0, profile, calls, calls | {"backward": served})


def test_ratios_count_stalls_and_need_every_call_served():
    outcomes = {
        "PyTorch": outcome([300, 1200], repeats=[150, 1050], peak_bytes=1250),
        "FA2": Failure("refused", "a mask"),
        "efficient": outcome([200, 1050], repeats=[200, 1020]),
        "tilewave": outcome([120, 880], repeats=[100, 900]),
    }
    row = job_row(JOBS["lora"], outcomes, 0)
    assert row["best_peer"] == "efficient"
    assert row["speed_up"] == pytest.approx({"PyTorch": 1.5, "efficient": 1.25})
    assert row["repeat_speed_up"] == pytest.approx({"PyTorch": 1.2, "efficient": 1.22})
    assert row["memory_ratio"] == {"PyTorch": 0.8, "efficient": 1}
    assert [each.get("stalls") for each in row["results"].values()] == [2, None, 0, 0]

    row = job_row(JOBS["llama"], outcomes | {"tilewave": outcome([50, 90, 51], served=3)}, 0)
    assert (row["served_every_call"], row["speed_up"], row["memory_ratio"]) == (False, {}, {})
    ours = row["results"]["tilewave"]
    assert (ours["stalls"], ours["most_late_ms"], ours["slowest_step_ms"]) == (1, 39, 90)


def test_a_speed_up_has_the_standard_error_of_its_paired_steps():
    outcomes = {
        "PyTorch": outcome([53, 47, 103, 97]),
        "cuDNN": outcome([60, 60, 120, 120]),
        "tilewave": outcome([50, 50, 100, 100]),
    }
    row = job_row(JOBS["llama"], outcomes, 0)
    assert row["speed_up_error"] == pytest.approx({"PyTorch": 3**0.5 / 75, "cuDNN": 0})
    assert job_row(JOBS["lora"], outcomes, 0)["speed_up_error"] == {}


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
    assert ours.served_calls == {"forward": 4, "backward": 2}
    assert ours.model_calls == {"forward": 4, "backward": 4}
    assert peer.served_calls.total() == 0


def test_kernels_count_as_what_launched_them():
    operators = [
        Operator("aten::scaled_dot_product_attention", 1, 1, 0, 50),
        Operator("aten::where", 2, 1, 1, 5),
        Operator("aten::_scaled_dot_product_cudnn_attention", 3, 1, 10, 50),
        Operator("aten::_cudnn_attention_forward", 4, 1, 11, 49),
        Operator("aten::copy_", 5, 1, 12, 13),
        Operator("aten::mm", 6, 2, 20, 30),
        Operator("aten::clone", 7, 1, 50, 60),
        Operator("aten::copy_", 8, 1, 51, 59),
        Operator("aten::copy_", 9, 1, 61, 62),
    ]
    spans = [
        ("where", 2, 0, 1),
        ("copy", 5, 1, 3),
        ("fmha", 4, 3, 103),
        ("gemm", 6, 103, 1103),
        ("copy", 8, 1103, 1107),
        ("cast", 9, 1107, 1207),
        ("tilewave::attention::attention_backward_kernel", 0, 2000, 2200),
        ("tilewave::attention::attention_backward_finish_kernel", 0, 2010, 2210),
        ("triton_poi_fused_clone_transpose_3", 0, 3000, 3008),
        ("triton_poi_fused_silu_4", 0, 3008, 3108),
    ]
    kernels = [Kernel(name, id_, start * 10**6, end * 10**6) for name, id_, start, end in spans]
    assert breakdown.break_down(operators, kernels[::-1]) == Breakdown(310, 15, 1525, ["cuDNN"])


def test_the_math_backend_s_backward_is_attention():
    q = torch.randn(1, 2, 8, 8, requires_grad=True)
    with MATH.scope(), torch.profiler.profile(acc_events=True) as profiler:
        torch.nn.functional.scaled_dot_product_attention(q.sin(), q, q).mT.cos().sum().backward()
    operators, _ = breakdown._read(profiler.profiler.kineto_results.events())

    def attention_ms(name):
        ids = [operator.id for operator in operators if operator.name == name]
        kernels = [Kernel("", id_, id_ * 10**6, (id_ + 1) * 10**6) for id_ in ids]
        return breakdown.break_down(operators, kernels).attention_ms

    assert (attention_ms("aten::bmm"), attention_ms("aten::sin")) == (6, 0)


@pytest.mark.parametrize(
    ("rate", "label"),
    [(4, "0.00400"), (115, "0.115"), (9_999, "10.0"), (12_345, "12.3"), (1_234_567, "1,235")],
)
def test_the_plot_s_labels_keep_three_digits(rate, label):
    axes = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    outcomes = {"PyTorch": Failure("refused", ""), "tilewave": outcome([1e5 / rate])}
    plot._draw_panel(axes, job_row(JOBS["llama"], outcomes, 0))
    assert [text.get_text() for text in axes.texts] == ["refused", label]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command in a scratch folder, with tilewave's step and memory as given."""
    monkeypatch.chdir(tmp_path)
    environment = command._environment(CPU)
    monkeypatch.setattr(command, "_environment", lambda _device: environment)
    monkeypatch.setattr(_device, "why_no_kernels", lambda: None)

    def run(flags, ms=100, peer=None, **ours):
        outcomes = {"PyTorch": peer or outcome([120]), "tilewave": outcome([ms], **ours)}
        monkeypatch.setattr(command, "measure_job", lambda *_: outcomes)
        return main(["bench", "train", *flags.split()])

    assert run("--tiny --job llama vision --json earlier.json") == 0
    return run


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"ms": 102}, 0),
        ({"ms": 50, "peak_bytes": 1005}, 0),
        ({"ms": 200, "peer": outcome([240])}, 0),
        ({"ms": 104}, 1),
        ({"peak_bytes": 1020}, 1),
        ({"served": 0}, 1),
    ],
)
def test_against(change, status, bench, capsys):
    assert bench("--tiny --job llama gpt2-1k --against earlier.json", **change) == status
    out, err = capsys.readouterr()
    assert ("regressed" in out) == bool(status)
    assert "no ratios for gpt2-1k" in out
    if "served" in change:
        assert err == "tilewave: no figure for tilewave's kernels on llama, gpt2-1k\n"
    else:
        assert err == ("tilewave: llama regressed against 'earlier.json'\n" if status else "")


def test_against_fails_if_it_compared_nothing_in_a_job(bench, monkeypatch, capsys):
    def measure(job, *_):
        peer = Failure("no memory", "") if job.name == "vision" else outcome([120])
        return {"PyTorch": peer, "tilewave": outcome([100])}

    monkeypatch.setattr(command, "measure_job", measure)
    assert main(["bench", "train", "--tiny", "--against", "earlier.json"]) == 1
    assert capsys.readouterr().err == (
        "tilewave: nothing was compared in vision: none of the peers in 'earlier.json' has a "
        "figure in this run\n"
    )


def test_against_passes_if_only_some_peers_dropped_out(bench, tmp_path, capsys):
    path = tmp_path / "earlier.json"
    report = json.loads(path.read_text())
    report["jobs"][0]["speed_up"]["FA2"] = 1.5
    path.write_text(json.dumps(report))
    assert bench("--tiny --against earlier.json") == 0
    assert "no peer" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["earlier.json", "soft.json", "hard.json"])
def test_only_a_run_that_passes_replaces_its_baseline(name, bench, tmp_path, capsys):
    path, flags = tmp_path / "earlier.json", f"--tiny --against earlier.json --json {name}"
    (tmp_path / "soft.json").symlink_to(path)
    os.link(path, tmp_path / "hard.json")
    before = path.read_bytes()
    for change in ({"ms": 110}, {"served": 0}, {"peer": Failure("no memory", "")}):
        assert bench(flags, **change) == 1
        assert capsys.readouterr().err.endswith("; the baseline is unchanged\n")
        assert path.read_bytes() == before
    assert bench(flags, ms=60) == 0
    assert json.loads(path.read_text())["jobs"][0]["speed_up"] == pytest.approx({"PyTorch": 2})


def test_a_run_whose_plot_fails_leaves_its_baseline(bench, tmp_path):
    before = (tmp_path / "earlier.json").read_bytes()
    (tmp_path / "full.svg").symlink_to("/dev/full")
    assert bench("--tiny --against earlier.json --json earlier.json --plot full.svg", ms=60) == 1
    assert (tmp_path / "earlier.json").read_bytes() == before


def test_an_interrupted_run_leaves_its_baseline(bench, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = (tmp_path / "earlier.json").read_bytes()
    monkeypatch.setattr(command.tables, "print_job", interrupt)
    assert bench("--tiny --against earlier.json --json earlier.json") != 0
    assert (tmp_path / "earlier.json").read_bytes() == before


def test_the_plot_cannot_replace_the_baseline(bench, tmp_path, capsys):
    (tmp_path / "a.png").symlink_to("earlier.json")
    capsys.readouterr()
    assert bench("--tiny --against earlier.json --plot a.png") == 1
    message = "tilewave: --against 'earlier.json' and --plot 'a.png' are the same file\n"
    assert capsys.readouterr() == ("", message)


def test_against_needs_ratios_on_both_sides(bench, monkeypatch, capsys):
    bench("--tiny --job llama --json unserved.json", served=0)
    assert bench("--tiny --against unserved.json") == 1
    assert capsys.readouterr().err.endswith("the kernels did not run in any of its jobs\n")

    monkeypatch.setattr(_device, "why_no_kernels", lambda: "No card.")
    assert bench("--tiny --against earlier.json") == 1
    out, err = capsys.readouterr()
    assert (out, err.endswith("which need a Hopper GPU: No card.\n")) == ("", True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_against_a_file_saved_on_windows(encoding, bench, tmp_path):
    path = tmp_path / "earlier.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert bench("--tiny --against earlier.json") == 0
    assert bench("--tiny --against earlier.json --json earlier.json", ms=110) == 1


@pytest.mark.parametrize(
    ("flags", "edit", "culprit"),
    [
        ("--tiny", lambda text: text[:200], "is not JSON"),
        ("--tiny", lambda text: "", "is not JSON"),
        ("--tiny", lambda text: "[1]", "is not a report"),
        ("--tiny", lambda text: text.replace('"train"', '"gemm"'), "benchmark 'gemm'"),
        ("--tiny", lambda text: text.replace('version": 1', 'version": 2'), "format_version"),
        ("--tiny", lambda text: text.replace('"jobs"', '"rows"'), "damaged"),
        ("--tiny", lambda text: text.replace('"PyTorch": 1.0', '"PyTorch": NaN'), "damaged"),
        ("--tiny", lambda text: text.replace('"PyTorch": 1.0', '"PyTorch": "1"'), "damaged"),
        ("--tiny --job gpt2-1k", str, "for llama, vision, and so for none"),
        ("", str, "llama is 'a tiny Llama"),
    ],
)
def test_a_bad_file_gets_one_line_before_the_run(flags, edit, culprit, bench, tmp_path, capsys):
    path = tmp_path / "earlier.json"
    path.write_text(edit(path.read_text()))
    capsys.readouterr()
    assert bench(f"{flags} --against earlier.json") == 1
    out, err = capsys.readouterr()
    (message,) = err.splitlines()
    assert (culprit in message, "'earlier.json'" in message, out) == (True, True, "")


@pytest.mark.gpu
def test_tiny_jobs_on_the_gpu(tmp_path):
    pytest.importorskip("peft")
    path = tmp_path / "report.json"
    jobs = ["lora", "llama-fp32", "vision", "gpt2-1k"]
    assert main(["bench", "train", "--tiny", "--job", *jobs, "--json", str(path)]) == 0
    for row in json.loads(path.read_text())["jobs"]:
        assert row["speed_up"]["PyTorch"] > 0
        for name in ("PyTorch", "tilewave"):
            profile = row["results"][name]["profile"]
            assert 0 < profile["attention_ms"] < profile["busy_ms"], (row["name"], name)
