"""`tilewave bench attention --sweep`, and its plot."""

import json
import random
import re
import sys
from dataclasses import replace

import pytest
import torch

from scripted_gpu import SMALL, ScriptedGpu, bench, faulting, timed_row
from tilewave.bench.attention import command, sweep
from tilewave.bench.attention.report import throughput_section, total_tflops
from tilewave.bench.attention.sweep_plot import plot_sweep
from tilewave.bench.attention.throughput import measure_throughput
from tilewave.bench.bursts import Bursts
from tilewave.bench.workloads import DIRECTIONS
from tilewave.cli import main


def hopper_like_seconds(point, direction):
    """Slow where the call is short, or a length wastes most of a tile."""
    padded = -(-point.q_len // 128) * 128
    return replace(point, q_len=padded, kv_len=padded).flops(direction) / 550e12 + 2e-4


def whole_report():
    rng = random.Random(0)

    def times(point):
        return [1e3 * hopper_like_seconds(point, d) * rng.uniform(0.8, 1.2) for d in DIRECTIONS]

    rows = [
        timed_row(point, tilewave=times(point), cuDNN=times(point), FA3=index != 5 and times(point))
        for index, point in enumerate(sweep.points())
    ]
    section = throughput_section(rows, ["cuDNN", "FA3"])
    return {"environment": {"gpu": "A $card_^$"}, "dtype": "bf16", "sweep": section}


def test_points():
    points = {point.name: point for point in sweep.points()}
    assert len(points) == 108
    assert (min(sweep.LENGTHS), max(sweep.LENGTHS)) == (128, 32768)
    assert {point.heads * point.head_dim for point in points.values()} == {2048}
    assert [points[f"d64-full-{n}"].batch for n in (129, 4097, 32768)] == [127, 3, 1]
    assert {point.head_dim for point in sweep.points(80)} == {80}


def test_the_turns_of_three_contenders_take_under_a_minute():
    seconds = 0
    for point in sweep.points():
        plan = sweep.bursts_for(point)
        assert plan.rounds * plan.calls >= 5
        for direction in DIRECTIONS:
            calls = plan.calls * (hopper_like_seconds(point, direction) + 1e-4)
            seconds += 3 * plan.rounds * (plan.rest_seconds + plan.head_start_seconds + calls)
    assert seconds < 50


def test_a_plan_sets_every_part_of_a_turn():
    gpu, log = ScriptedGpu(), []
    device_times = gpu.device_times
    gpu.rest = log.append
    gpu.device_times = lambda call, *turn: log.append(turn) or device_times(call, *turn)
    plan = Bursts(rounds=3, calls=2, rest_seconds=0.5, head_start_seconds=0.25)
    measure_throughput([SMALL], torch.bfloat16, [gpu.contender("x")], gpu, plan)
    assert log == [0.5, (2, 0.25)] * 3 * len(DIRECTIONS)


def test_total_rate_is_all_the_flops_over_all_the_time():
    result = timed_row(SMALL, tilewave=(1000, 9000))["results"]["tilewave"]
    assert total_tflops(result) == pytest.approx(3.5 * SMALL.flops("forward") / 10e12)


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml")])
def test_the_plot_needs_only_the_json_and_is_small(name, start, tmp_path):
    plot_sweep(json.loads(json.dumps(whole_report())), tmp_path / name)
    picture = (tmp_path / name).read_bytes()
    assert picture.startswith(start)
    assert len(picture) < 150_000


@pytest.fixture
def gpu(monkeypatch):
    """A tiny sweep, in which tilewave's forward has a cliff at 9 tokens."""
    gpu = ScriptedGpu()
    fa2 = gpu.failing("FA2", AssertionError("FA2 is not in the sweep"))
    peers = [gpu.contender("cuDNN", 2e-3), fa2, gpu.contender("FA3", 3e-3)]
    ours = gpu.contender("tilewave", lambda length: 4e-3 if length == 9 else 1e-3)
    for name, value in {"LENGTHS": (8, 9), "HEAD_DIMS": (8, 16), "TOKENS": 16, "WIDTH": 16}.items():
        monkeypatch.setattr(sweep, name, value)
    return gpu.install(monkeypatch, peers, TILEWAVE=ours)


def test_the_sweep_names_its_lowest_point(gpu, tmp_path, capsys):
    report, tables = bench(capsys, f"attention --sweep --plot {tmp_path}/sweep.svg")
    assert report["workloads"] == []
    assert report["peers"] == report["sweep"]["peers"] == ["cuDNN", "FA3"]
    assert len(report["sweep"]["workloads"]) == 8
    assert re.search(r"forward +1.000x +0.500x +d\d+-\w+-9\b", tables)
    assert len(re.findall(r"Head dim \d+, (causal|full)", tables)) == 4
    assert "Scripted [card], bf16" in (tmp_path / "sweep.svg").read_text()


def test_a_fault_leaves_the_finished_points_and_their_plot(gpu, monkeypatch, tmp_path, capsys):
    function = faulting(lambda q, _options: q.shape[2] == 9)
    monkeypatch.setattr(command, "TILEWAVE", gpu.contender("tilewave", function=function))
    line = f"attention --sweep --head-dim 4 --plot {tmp_path}/a.png"
    report, tables = bench(capsys, line, status=1)
    rows = report["sweep"]["workloads"]
    assert [row["results"]["cuDNN"]["status"] for row in rows] == ["ok", "fault", "fault", "fault"]
    assert "cover 1 of 4" in tables
    assert "no figure for tilewave's kernels on d4-causal-9 (sweep)" in tables
    assert (tmp_path / "a.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plot a.png", "needs --sweep"),
        ("--sweep --plot absent/a.png", "cannot write"),
        ("--sweep --plot a.png", "needs matplotlib"),
        ("--sweep --causal", "needs --q-len"),
        ("--sweep --deterministic", "plain workloads"),
    ],
)
def test_refusals_come_before_any_measuring(flags, message, gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "attention", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert (gpu.now, list(tmp_path.iterdir())) == (0, [])
