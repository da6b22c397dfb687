"""`tilewave bench attention --sustained`."""

import gc
import re
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from scripted_gpu import SMALL, SMALL_LINE, ScriptedGpu, bench, doubled, raising, refused, select
from tilewave.bench import gpu as instruments
from tilewave.bench.attention import command, sustained
from tilewave.bench.attention.sustained import SustainedRun
from tilewave.bench.contenders import TILEWAVE
from tilewave.bench.gpu import Gpu, Sample, SustainedTurn

SUSTAINED = f"{SMALL_LINE} --sustained"


class HeatingGpu(ScriptedGpu):
    """A settled replay takes its scripted time, and `drift` more with each turn."""

    def __init__(self, drift=0.0):
        super().__init__()
        self.drift, self.log, self.sensors = drift, [], (1500, 700.0)

    def capture(self, call, count):
        start, results = self.now, call()
        seconds = count * (self.now - start)
        self.log.append("capture")
        return lambda: seconds, results

    def keep_busy(self, replay, seconds):
        self.log.append(seconds)
        steady = replay() * (1 + self.drift * len(self.log))
        settling = [Sample(steady / 2, host_was_ahead=True)] * 3
        settled = [Sample(steady, host_was_ahead=True)] * 2 + [Sample(9.0, host_was_ahead=False)]
        return SustainedTurn(settling + settled, *self.sensors)

    def rest(self, _seconds):
        pytest.fail("a sustained run has no rests")


def measure(gpu, contenders):
    run = SustainedRun(torch.bfloat16, contenders, gpu)
    run.prepare(SMALL)
    return run.measure(SMALL)["results"]


def test_a_step_counts_once_the_clock_has_settled_and_while_the_host_is_ahead():
    gpu = HeatingGpu()
    steady = measure(gpu, [gpu.contender("x")])["x"]
    assert [steady["sum"]["ms"], *steady["stretch_ms"]] == pytest.approx([1] * 3)
    assert not steady["sum"]["host_bound"]


def test_a_card_that_slows_steadily_favours_nobody():
    gpu = HeatingGpu(drift=0.05)
    a, b, c = measure(gpu, [gpu.contender(name) for name in "abc"]).values()
    assert a["stretch_ms"][0] < a["stretch_ms"][1]
    assert [b["sum"]["ms"], c["sum"]["ms"]] == pytest.approx([a["sum"]["ms"]] * 2)


def test_failing_contenders_are_named_and_the_rest_are_timed():
    gpu = HeatingGpu()
    keep_busy = gpu.keep_busy
    gpu.keep_busy = lambda replay, seconds: (
        raising(RuntimeError("later"))() if replay() > 1 else keep_busy(replay, seconds)
    )
    contenders = [
        TILEWAVE,
        gpu.failing("picky", RuntimeError("no kernel")),
        gpu.contender("sloppy", function=doubled),
        gpu.contender("flaky", 5),
        gpu.contender("good"),
    ]
    results = measure(gpu, contenders)
    assert results["tilewave"] == refused("tilewave's kernels did not serve the call")
    assert results["picky"] == refused("no kernel")
    assert results["sloppy"]["status"] == "wrong"
    assert results["flaky"] == refused("later")
    assert results["good"]["sum"]["ms"] == pytest.approx(1)


@pytest.fixture
def gpu(monkeypatch):
    gpu = HeatingGpu()
    fa2 = gpu.failing("FA2", AssertionError("FA2 is not in a sustained run"))
    return gpu.install(monkeypatch, [gpu.contender("cuDNN", 3e-3), fa2, gpu.contender("FA3", 2e-3)])


@pytest.fixture
def twelve(monkeypatch):
    workloads = [replace(SMALL, name=f"w{index}") for index in range(12)]
    monkeypatch.setattr(command, "select_workloads", lambda _arguments: workloads)


@pytest.mark.parametrize("sensors", [(1500, 700.0), (None, None)])
def test_the_report(sensors, gpu, capsys):
    gpu.sensors = sensors
    report, tables = bench(capsys, SUSTAINED)
    (row,) = report["sustained"]["workloads"]
    assert report["workloads"] == []
    assert list(row["results"]) == ["tilewave", "cuDNN", "FA3"]
    assert row["best_peer"] == {"sum": "FA3"}
    assert (row["results"]["FA3"]["sm_mhz"], row["watts"]) == sensors
    assert re.search(r"custom +1.000 +3.000 +2.000 +2.000x\s+geometric mean +2.000x", tables)
    assert bool(re.search(r"custom +1500 +1500 +1500 +700", tables)) == any(sensors)


@pytest.mark.usefixtures("twelve")
def test_all_is_captured_and_the_card_warmed_before_anything_counts(gpu, capsys):
    bench(capsys, SUSTAINED)
    assert gpu.log[:36] == ["capture"] * 36
    assert sum(gpu.log[36:39]) == pytest.approx(4)
    assert sum(gpu.log[36:]) < 36


@pytest.mark.usefixtures("twelve")
def test_a_fault_leaves_the_finished_workloads(gpu, capsys):
    keep_busy, fault = gpu.keep_busy, raising(torch.AcceleratorError("illegal address"))
    gpu.keep_busy = lambda *turn: (fault if len(gpu.log) > 36 + 9 else keep_busy)(*turn)
    report, tables = bench(capsys, SUSTAINED, status=1)
    rows = report["sustained"]["workloads"]
    assert [row["watts"] for row in rows] == [700] + [None] * 11
    assert [row["results"]["FA3"]["status"] for row in rows] == ["ok"] + ["fault"] * 11
    assert "during w1: illegal address" in tables


def test_the_flag_selects_the_plain_workloads():
    assert len(select("--sustained")) == len(select("--sustained", "--sweep")) == 12


class Queue:
    """Stands in for a stream and the host's clock, to run the instruments themselves."""

    def __init__(self, monkeypatch):
        self.host = self.done = 0.0
        monkeypatch.setattr(instruments, "time", SimpleNamespace(perf_counter=lambda: self.host))
        for name, value in {
            "Event": self.event,
            "synchronize": lambda: self.wait(self.done),
            "clock_rate": lambda: 1500 if self.host < self.done else 345,
            "power_draw": raising(ModuleNotFoundError("pynvml")),
            "CUDAGraph": lambda: SimpleNamespace(replay=lambda: None),
            "Stream": object,
            "stream": nullcontext,
            "graph": lambda _graph, stream: nullcontext(),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        self.gpu = Gpu.__new__(Gpu)

    def launch(self, host_seconds, device_seconds):
        self.host += host_seconds
        self.done = max(self.done, self.host) + device_seconds

    def wait(self, until):
        self.host = max(self.host, until)

    def event(self, enable_timing):
        event = SimpleNamespace(
            record=lambda: setattr(event, "at", max(self.done, self.host)),
            query=lambda: event.at <= self.host,
            synchronize=lambda: self.wait(event.at),
            elapsed_time=lambda end: 1e3 * (end.at - event.at),
        )
        return event


def test_a_turn_keeps_the_device_busy_and_ends_on_time(monkeypatch):
    queue = Queue(monkeypatch)
    samples, sm_mhz, watts = queue.gpu.keep_busy(partial(queue.launch, 1e-4, 4e-3), 0.4)
    assert all(sample == (pytest.approx(4e-3), True) for sample in samples[1:])
    assert 0.4 < queue.host < 0.42
    assert (sm_mhz, watts) == (1500, None)

    late = queue.gpu.keep_busy(partial(queue.launch, 4e-4, 2.5e-4), 0.4)
    assert sustained._figures([late], SMALL)["sum"]["host_bound"]


def test_a_replay_keeps_its_inputs_alive(monkeypatch):
    tensor = torch.zeros(())
    alive = weakref.ref(tensor)
    replay, calls = Queue(monkeypatch).gpu.capture(partial(lambda t: t.add_(1).item(), tensor), 3)
    del tensor
    gc.collect()
    replay()
    assert calls == alive() == 1 + 3


def test_a_broken_capture_is_no_fault_of_the_device(monkeypatch):
    gpu = Queue(monkeypatch).gpu
    monkeypatch.setattr(torch.cuda, "graph", raising(torch.AcceleratorError("not permitted")))
    with pytest.raises(RuntimeError, match="could not be captured: not permitted") as caught:
        gpu.capture(list, 1)
    assert not isinstance(caught.value, torch.AcceleratorError)


@pytest.mark.gpu
def test_on_a_gpu_the_figures_are_plausible(monkeypatch, capsys):
    monkeypatch.setattr(sustained, "_WARM_UP_SECONDS", 0.1)
    monkeypatch.setattr(sustained, "_TURN_SECONDS", 0.1)
    report, _ = bench(capsys, "attention --sustained --workload nanogpt-1k")
    (row,) = report["sustained"]["workloads"]
    for name, figures in row["results"].items():
        assert figures["status"] == "ok", (name, figures)
        assert 10 < figures["sum"]["tflops"] < 1000, (name, figures)
        assert not figures["sum"]["host_bound"], (name, figures)
