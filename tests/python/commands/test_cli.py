"""The `tilewave` command: help, bad flags and exit statuses."""

import subprocess
import sys

import pytest
import torch

import tilewave
from scripted_gpu import pretend_hopper, raising
from tilewave.bench.attention import command
from tilewave.cli import main


def test_runs_as_a_module():
    done = subprocess.run(
        [sys.executable, "-m", "tilewave", "--help"], capture_output=True, text=True, check=True
    )
    assert "demo" in done.stdout
    assert "bench" in done.stdout


def test_version(capsys):
    with pytest.raises(SystemExit) as raised:
        main(["--version"])
    assert (raised.value.code, capsys.readouterr().out) == (0, f"tilewave {tilewave.__version__}\n")


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("", "required"),
        ("train", "'train'"),
        ("bench", "attention"),
        ("run --lr 1 train.py", "--lr"),
        ("demo --text", "--text"),
        ("demo --tex x", "--tex"),
        ("bench attention --workload gpt", "llama3-8b"),
        ("bench attention --dtype fp8", "bf16"),
        ("bench train --job gpt", "gpt2-1k"),
        ("bench train --plot train.gif", ".png"),
        ("bench attention --q-len 0", "'0'"),
        ("bench attention --q-len 4k", "'4k'"),
        ("bench attention --q-len 99999999999999999999", "--q-len"),
        ("bench attention --sweep --plot a.txt", "must end in .png or .svg"),
        *(
            (f"demo {flag}", "must be a whole number from")
            for flag in ("--steps=39", "--steps=10001", "--steps=1e3", "--seed=-1")
        ),
        *(
            (f"bench {name} --shape {shape}", f"MxNxK with each from 1 to 1048576, got '{shape}'")
            for name in ("gemm", "overlap")
            for shape in ("8x8", "8x8x0", "8x8x-8", "axbxc", f"8x8x{2**21}")
        ),
    ],
)
def test_bad_flags_get_one_line(line, culprit, capsys):
    with pytest.raises(SystemExit) as raised:
        main(line.split())
    assert raised.value.code == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert culprit in message


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("bench attention", "needs a Hopper GPU: No card."),
        ("bench attention --json report.json", "needs a Hopper GPU"),
        ("bench attention --causal", "needs --q-len"),
        ("bench attention --q-len 8 --heads 12 --kv-heads 5", "--heads (12)"),
        ("bench attention --json .", "Is a directory"),
        ("bench attention --json absent/report.json", "No such file"),
        ("bench attention --features --deterministic", "plain workloads"),
        ("bench attention --sustained --features", "plain workloads"),
        ("bench attention --sustained --deterministic", "in bursts"),
        ("bench gemm", "needs a Hopper GPU"),
        ("bench overlap", "needs a Hopper GPU"),
        ("bench overlap --collective all_reduce", "needs several ranks"),
        ("bench overlap --shape 256x12x8", "n and k must be multiples of 8, got 256x12x8"),
        ("bench overlap --plot no/such/folder.png", "cannot write"),
        ("bench train --json report.json", "needs a Hopper GPU, or --tiny: No card."),
        ("bench train --tiny --against absent.json", "'absent.json': No such file"),
        ("bench train --tiny --plot absent/train.png", "No such file"),
        ("run", "needs a script"),
        ("run -m", "needs a script"),
        ("run [/red]absent.py", "'[/red]absent.py': No such file"),
        ("demo --text [/red]absent.txt", "'[/red]absent.txt'"),
    ],
)
@pytest.mark.usefixtures("no_gpu")
def test_problems_get_one_line_and_leave_nothing(line, culprit, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 1
    out, err = capsys.readouterr()
    (message,) = err.splitlines()
    assert culprit in message
    assert not out
    assert not list(tmp_path.iterdir())


def test_a_full_gpu_gets_one_line(capsys, monkeypatch):
    pretend_hopper(monkeypatch)
    monkeypatch.setattr(command, "Gpu", raising(torch.OutOfMemoryError("Out of memory.\nAdvice")))
    assert main(["bench", "attention"]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("tilewave: the GPU ran out of memory")


@pytest.mark.parametrize("line", ["demo", "bench meter", "bench train --tiny"])
def test_a_bad_peak_is_refused_before_any_work(line, monkeypatch, capsys):
    monkeypatch.setenv("TILEWAVE_PEAK_TFLOPS", "abc")
    assert main(line.split()) == 1
    rule = "TILEWAVE_PEAK_TFLOPS must be a number of TFLOP/s, such as 989, got 'abc'"
    assert capsys.readouterr() == ("", f"tilewave: {rule}\n")
