"""`tilewave run` and `TILEWAVE=1`, in real processes. Calls on the CPU count as handed back."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import _tilewave_autoload
import tilewave
from tilewave import _switch
from tilewave._commands import run as _run
from tilewave._commands.summary import summary_line
from tilewave._commands.unserved import likely_reason
from tilewave._transformers.registration import implementations
from tilewave.cli import build_parser, main

RUN = ("-m", "tilewave", "run")
ATTEND = """
import torch

def attend(times):
    for _ in range(times):
        torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 4, 8))
"""


def summaries(done):
    """The rank and the number of forward calls in each summary of a successful run."""
    assert done.returncode == 0, done.stderr
    pattern = r"^tilewave(?: \(rank (\d+)\))?: served 0 .*; handed back (\d+) forward"
    return sorted((rank, int(calls)) for rank, calls in re.findall(pattern, done.stderr, re.M))


@pytest.mark.parametrize("program", [["jobs/train.py"], ["-m", "jobs.train"]], ids=" ".join)
def test_a_script_sees_and_fails_as_under_plain_python(program, python, tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "train.py").write_text(
        "import json, sys\n"
        "seen = [sys.argv, sys.path, __name__, __file__, sys.stdout.write_through]\n"
        "print(json.dumps([*seen, 'torch' in sys.modules]))\n"
        "raise KeyError('lost')\n"
    )
    line = [*program, "--help", "-m", "--", "two words", ""]
    plain, ours = python("-u", *line), python("-u", *RUN, *line)
    assert json.loads(ours.stdout)[0][1:] == line[len(program) :]
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, plain.stdout, plain.stderr)


@pytest.mark.kernels
def test_the_exit_status_is_the_scripts_and_no_calls_are_reported_too(python, tmp_path):
    (tmp_path / "train.py").write_text("import torch\nraise SystemExit(7)\n")
    done = python(*RUN, "train.py")
    assert (done.returncode, done.stdout) == (7, "")
    assert done.stderr == (
        "tilewave: served 0 forward, 0 backward; handed back 0 forward, 0 backward; copies 0\n"
    )


TRAIN = """
def train(model, *inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(*inputs)[0].sum().backward()
    optimizer.step()

linear = torch.nn.Linear(2, 2), torch.ones(2)
"""
UNSERVED = "this process trained, but no attention call reached tilewave. "


def test_only_a_process_that_trained_without_attention_says_so(python, tmp_path):
    (tmp_path / "train.py").write_text(
        ATTEND
        + TRAIN
        + """
import os, sys, threading, tilewave

def run(job):
    os.environ["RANK"] = job
    if job in ("attends", "resets"):
        attend(1)
        tilewave.stats(reset=job == "resets")
    if job == "disabled":
        tilewave.disable()
    if job == "package":
        sys.modules["flash_attn"] = os
    if job == "backward":  # This and the next update by hand, with no optimizer.
        torch.compile(lambda: linear[0](linear[1]).sum().backward(), backend="eager")()
    elif job == "infers":
        torch.compile(linear[0], backend="aot_eager")(linear[1])
    elif job == "grad":
        loss = linear[0](linear[1]).sum()
        thread = threading.Thread(target=torch.autograd.grad, args=(loss, linear[0].bias))
        thread.start()
        thread.join()
    elif job != "idle":
        train(*linear)

# This process is a launcher with an optimizer, and its loader's worker makes an autograd graph.
torch.optim.SGD(linear[0].parameters())
loader = torch.utils.data.DataLoader(
    range(2), num_workers=1, collate_fn=lambda _: linear[0](linear[1]).detach()
)
list(loader)
for job in "idle infers attends resets plain disabled package backward grad".split():
    child = torch.multiprocessing.get_context("fork").Process(target=run, args=(job,))
    child.start()
    child.join()
    assert child.exitcode == 0
"""
    )
    done = python("train.py", TILEWAVE="attention", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(UNSERVED) == 5
    reasons = dict(re.findall(rf"tilewave \(rank (\w+)\): {UNSERVED}(.*)", done.stderr))
    assert "its own products and softmax" in reasons["plain"]
    assert reasons["backward"] == reasons["grad"] == reasons["plain"]
    assert reasons["plain"].endswith("It did not use a GPU either.")
    assert "tilewave.disable()" in reasons["disabled"]
    assert "kernels of flash_attn" in reasons["package"]


def test_eager_attention_is_named_and_a_compiled_optimizer_stays_whole(python):
    pytest.importorskip("transformers")
    script = """
from decoders import decoder
model = decoder("mistral", implementation="eager")
optimizer = torch.optim.AdamW(model.lm_head.parameters())
model(torch.ones(1, 4, dtype=torch.long)).logits.sum().backward()
print(torch._dynamo.explain(optimizer.step)().graph_count)
"""
    done = python("-c", "import torch" + script, TILEWAVE="1")
    assert done.stdout == "1\n", done.stderr
    assert f'tilewave: {UNSERVED}MistralForCausalLM has attn_implementation="eager"' in done.stderr


@pytest.mark.parametrize(
    ("family", "advice"),
    [("gpt_neo", ': try "flash_attention_2".'), ("bloom", ", and attention code of its own.")],
)
def test_the_advice_is_a_name_that_the_model_takes(family, advice):
    implementations.clear()
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))
    with tilewave.enable():
        assert f'attn_implementation="eager"{advice}' in likely_reason()


def test_children_report_their_own_calls_and_idle_workers_nothing(python, tmp_path):
    (tmp_path / "train.py").write_text(
        ATTEND
        + """
if __name__ == "__main__":
    attend(1)
    list(torch.utils.data.DataLoader(range(4), num_workers=1))
    for method, times in (("fork", 2), ("spawn", 3), ("spawn", 0)):
        child = torch.multiprocessing.get_context(method).Process(target=attend, args=(times,))
        child.start()
        child.join()
"""
    )
    assert summaries(python(*RUN, "train.py")) == [("", 1), ("", 2), ("", 3)]


@pytest.mark.parametrize(
    ("program", "variables"),
    [([*RUN, "train.py"], {}), (["train.py"], {"TILEWAVE": "1"})],
    ids=["run", "variable"],
)
def test_under_torchrun_each_rank_reports_once(program, variables, python, tmp_path):
    (tmp_path / "train.py").write_text(
        ATTEND
        + """
torch.distributed.init_process_group("gloo")
attend(1 + torch.distributed.get_rank())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = python(*torchrun, *address, *program, GLOO_SOCKET_IFNAME="lo", **variables)
    assert summaries(done) == [("0", 1), ("1", 2)]


@pytest.mark.parametrize("first", ["torch", "tilewave", "torch.distributed.tensor"])
def test_the_variable_works_whatever_is_imported_first(first, python):
    script = f"import {first}\n{ATTEND}\nattend(2)\nassert not torch.cuda.is_initialized()"
    assert summaries(python("-c", script, TILEWAVE="1")) == [("", 2)]


@pytest.mark.kernels
def test_the_variable_does_not_import_dynamo(python):
    script = "import sys, torch, tilewave; tilewave.stats(); print('torch._dynamo' in sys.modules)"
    done = python("-c", script, TILEWAVE="1")
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_forward_before_the_first_enable_is_recomputed_without_tilewave(python):
    script = """
import concurrent.futures, torch, torch.utils.checkpoint, tilewave

def forward(x):
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.utils.checkpoint.checkpoint(attend, x, x, x, use_reentrant=True)

with concurrent.futures.ThreadPoolExecutor(1) as pool:
    out = pool.submit(forward, torch.ones(1, 1, 4, 8, requires_grad=True)).result()
with tilewave.enable():
    out.sum().backward()
print(tilewave.stats()["handed_back"]["forward"])
"""
    done = python("-c", script)
    assert done.stdout == "0\n", done.stderr


def test_without_the_variable_only_the_entry_point_is_imported(python):
    done = python("-c", "import sys, torch; print(*(m for m in sys.modules if 'tilewave' in m))")
    assert (done.stdout, done.stderr) == ("_tilewave_autoload\n", "")


@pytest.mark.parametrize(
    ("setting", "problem"),
    [("0", None), ("on", "TILEWAVE must be 0, 1 or attention, got 'on'"), ("1", "OSError: broken")],
)
def test_the_entry_point_never_raises(setting, problem, monkeypatch, capsys):
    def enable():
        raise OSError("broken\nin many ways")

    monkeypatch.setattr(_switch, "enable", enable)
    monkeypatch.setenv("TILEWAVE", setting)
    _tilewave_autoload.load()
    assert capsys.readouterr().err == (f"tilewave: not enabled: {problem}\n" if problem else "")


def test_the_summary_holds_every_counter():
    counts = {
        "served": {"forward": 9, "backward": 8},
        "handed_back": {"forward": 3, "backward": 1},
        "reasons": {"float64": 3, "nested": 1},
        "copies": 5,
        "layers": {"served": 20, "handed_back": 0},
        "gemm": {"served": 0, "handed_back": 0},
        "overlap": {"signalled": 6, "baseline": 7, "plain": 0},
        "optimizer": {"served": 4, "handed_back": 2},
    }
    assert summary_line(counts, "2") == (
        "tilewave (rank 2): served 9 forward, 8 backward; "
        "handed back 3 forward, 1 backward (float64: 3, nested: 1); copies 5; "
        "fused layers 20 served; overlap 6 signalled, 7 baseline; optimizer 4 served, 2 handed back"
    )


@pytest.mark.parametrize("tail", ["-h", "-m x", "-model=3 --", "-- -- a", "--h run"])
def test_everything_after_the_script_is_the_scripts(tail):
    arguments = build_parser().parse_args(["run", "train.py", *tail.split()])
    assert (arguments.is_module, arguments.command) == (False, ["train.py", *tail.split()])


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ("bin/tilewave", ""),
        ("-m tilewave", ""),
        ("-u -X dev -m tilewave", "-u -X dev"),
        ("-um tilewave", "-u"),
        ("-u -mtilewave", "-u"),
    ],
)
def test_pythons_own_options_are_kept(start, options):
    whole_line = ["python", *start.split(), "run", "-m", "x"]
    assert _run.interpreter_options(whole_line, ["tilewave", "run", "-m", "x"]) == options.split()


@pytest.mark.parametrize("program", ["python", "torchrun", "bin/python"])
def test_run_refuses_a_program_and_says_what_to_type(program, monkeypatch, capsys, tmp_path):
    for folder in ("bin", "python"):
        (tmp_path / folder).mkdir()
    for name in ("python", "torchrun"):
        (tmp_path / "bin" / name).symlink_to(sys.executable)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the program was started"))
    assert main(["run", program, "train.py"]) == 1
    assert f"`TILEWAVE=1 {program} ...`" in capsys.readouterr().err


def test_run_takes_an_executable_script(monkeypatch, tmp_path):
    script = tmp_path / "train"
    script.write_text("#!/usr/bin/env python\n")
    script.chmod(0o755)
    started = []
    monkeypatch.setattr(os, "execve", lambda _, line, __: started.append(line[-1]))
    main(["run", str(script)])
    assert started == [str(script)]


def test_a_venv_without_torchrun_gets_one_that_starts_its_own_python(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tools := Path(__file__).parents[3] / "tools")
    tool = runpy.run_path(str(tools / "set_up_venv.py"))
    programs = tmp_path / "my venv" / "bin"
    programs.mkdir(parents=True)
    (programs / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (programs / "python").chmod(0o755)
    tool["add_torchrun"](programs.parent)
    printed = subprocess.check_output([programs / "torchrun", "two words"], text=True)
    assert printed.splitlines() == ["-m", "torch.distributed.run", "two words"]

    (programs / "torchrun").write_text("torch's own")
    tool["add_torchrun"](programs.parent)
    assert (programs / "torchrun").read_text() == "torch's own"


def test_run_refuses_where_pytorch_would_not_load_tilewave(monkeypatch, capsys):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the script was started"))
    monkeypatch.setattr(_run, "entry_points", lambda **_: ())
    assert main(["run", __file__]) == 1
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert main(["run", __file__]) == 1
    missing, turned_off = capsys.readouterr().err.splitlines()
    assert "install tilewave again" in missing
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD='0'" in turned_off
