"""The meter in an unchanged script, in the Trainer and in its benchmark."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

import _tilewave_autoload
from metering import PRODUCT, stack_of_linears
from tilewave._meter.script import StepFinder
from tilewave.bench.meter import command, steps
from tilewave.cli import main
from tilewave.hf import FlopMeterCallback

SCRIPT = """
import torch

class Sub(torch.optim.SGD):
    def step(self):
        super().step()

first, second = torch.nn.Linear(10, 10), torch.nn.Linear(10, 10)
optimizers = [Sub(first.parameters()), torch.optim.SGD(second.parameters())]
loader = torch.utils.data.DataLoader(torch.ones(80, 10), batch_size=10, num_workers=1)
for index, rows in enumerate(loader):
    second(first(rows)).sum().backward()
    if index % 2:
        for optimizer in optimizers:
            optimizer.step()
print("done")
"""


def test_run_finds_the_steps_of_an_unchanged_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-m", "tilewave", "run", "--meter", tmp_path / "train.py"],
        env=os.environ | {"TILEWAVE_PEAK_TFLOPS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )
    assert done.stdout == "done\n"
    assert done.stderr.count("FLOPs ") == done.stderr.count("tilewave: served") == 1
    assert "FLOPs per step, the mean of 3 steps" in done.stderr
    useful = next(line for line in done.stderr.splitlines() if line.startswith("useful")).split()
    assert (useful[1:3], useful[-2:]) == (["20", "kFLOP"], ["80", "kFLOP"])
    assert "MFU" in useful


def test_run_profiles_an_unchanged_script_and_takes_its_model_flops(python, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.replace("80", "100"))  # It ends while it is profiled.
    done = python("-m", "tilewave", "run", "--profile", "train.py", TILEWAVE_MODEL_FLOPS="2.5e4")
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    assert "Where a step goes, by a profile of 2 steps" in done.stderr
    assert "given model_flops, 25 kFLOP a step" in done.stderr
    optimizer = next(line for line in done.stderr.splitlines() if line.startswith("optimizer"))
    assert float(optimizer.split()[1]) > 0


@pytest.mark.parametrize("setting", ["many", "0", "-1", "nan", "inf"])
def test_bad_model_flops_are_named(monkeypatch, capsys, setting):
    monkeypatch.delenv("TILEWAVE", raising=False)
    monkeypatch.setenv("TILEWAVE_METER", "1")
    monkeypatch.setenv("TILEWAVE_MODEL_FLOPS", setting)
    _tilewave_autoload.load()
    assert f"must be a step's FLOPs, such as 4.2e14, got '{setting}'" in capsys.readouterr().err


def test_a_bad_setting_does_not_break_the_import_of_torch(monkeypatch, capsys):
    monkeypatch.delenv("TILEWAVE", raising=False)
    monkeypatch.setenv("TILEWAVE_METER", "yes")
    _tilewave_autoload.load()
    expected = "tilewave: not metering: TILEWAVE_METER must be 0, 1 or profile, got 'yes'\n"
    assert capsys.readouterr().err == expected


@pytest.mark.parametrize(
    ("calls", "ends"),
    [("aaa", "aaa"), ("ababab", "a.a.a."), ("aaabaaab", "aaa.aaa."), ("aabbbb", "aa.bbb")],
)
def test_one_optimizer_ends_the_steps(calls, ends):
    optimizers = {name: torch.optim.SGD(stack_of_linears(1).parameters()) for name in "ab"}
    finder = StepFinder()
    assert "".join(name if finder.ends_step(optimizers[name]) else "." for name in calls) == ends


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack_of_linears(2)

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


def test_the_trainer_logs_rates_and_keeps_evaluation_out_of_the_steps(tmp_path, capsys):
    data = [{"x": torch.ones(8), "labels": torch.ones(8)}] * 12
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=True,
        max_steps=5,
        per_device_train_batch_size=6,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    callback = FlopMeterCallback(peak_tflops=1)
    trainer = transformers.Trainer(
        Regression(), arguments, train_dataset=data, eval_dataset=data, callbacks=[callback]
    )
    trainer.train()
    trainer.evaluate()
    summary = callback.meter.to_dict()
    assert (summary["steps"], summary["per_step"]["useful"]) == (4, 2 * 5 * PRODUCT)
    assert summary["per_step"]["by_module"]["layers.1.0"]["useful"] == 2 * 3 * PRODUCT
    assert callback.meter.total() > 5 * 2 * 5 * PRODUCT
    logged = [entry["mfu"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(logged) == 5
    assert min(logged) > 0
    assert "FLOPs per step, the mean of 4 steps" in capsys.readouterr().out


def test_the_trainer_logs_a_bound_under_another_name(tmp_path):
    class WithTransform(Regression):
        def forward(self, x, labels):
            return super().forward(torch.fft.fft(x).real, labels)

    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=2, logging_steps=1, save_strategy="no", report_to="none"
    )
    data, callbacks = (
        [{"x": torch.ones(8), "labels": torch.ones(8)}],
        [FlopMeterCallback(peak_tflops=1)],
    )
    trainer = transformers.Trainer(
        WithTransform(), arguments, train_dataset=data, callbacks=callbacks
    )
    trainer.train()
    logged = trainer.state.log_history[0]
    assert {"mfu_at_least", "hfu_at_least", "useful_tflops_at_least"} < set(logged)
    assert "mfu" not in logged


def test_the_benchmark_reports_every_contender(monkeypatch, capsys):
    monkeypatch.setattr(command, "_MEMORY_STEPS", 100)
    monkeypatch.setattr(
        command, "GPU_JOBS", (steps.Job(batch=1, length=8, width=48, is_padded=True),)
    )
    monkeypatch.setattr(steps, "_STEPS_PER_TURN", 1)
    assert main(["bench", "meter", "--rounds", "2", "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    (results,) = (job["results"] for job in report["jobs"])
    assert {"FlopMeter()", "FlopMeter(model)", "FlopCounterMode"} < set(results)
    assert results["no meter"]["cost"] == 0
    assert all(name in printed.err for name in results)
    assert report["memory"]["steps"] == 100
    assert "Growth of memory over 100 steps" in printed.err
    assert ("No GPU" in printed.err) == (report["waits_for_gpu"] is None)


def test_five_samples_give_no_interval():
    assert steps.median_interval(range(5)) is None
    assert steps.median_interval(range(6)) == (0, 5)


def test_the_interval_of_a_median_holds_it_95_times_in_100():
    samples = torch.randn(2000, 60).tolist()
    intervals = map(steps.median_interval, samples)
    assert 0.94 < sum(low < 0 < high for low, high in intervals) / len(samples) < 0.995
