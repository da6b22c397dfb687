"""Times, rates and the forms of the report."""

import json
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from metering import PRODUCT, batch, notes, product, stack_of_linears
from tilewave import FlopMeter
from tilewave._meter import clock, peaks
from tilewave._meter.history import History
from tilewave._meter.native import Row
from tilewave._meter.rates import Rating, rated_devices
from tilewave.bench.meter.probes import waits_for_gpu

TERA = 10**12


@pytest.fixture
def host(monkeypatch):
    """A clock that moves only when the test moves it."""
    state = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: state.seconds))
    return state


def run_steps(host, seconds, **options):
    with FlopMeter(**options) as meter:
        for each in seconds:
            product(dtype=torch.float32)
            product(4, dtype=torch.bfloat16)
            host.seconds += each
            meter.step()
    return meter


def test_each_dtype_is_held_against_its_own_peak(host):
    unit = PRODUCT / TERA
    meter = run_steps(host, [1, 3], peak_tflops={torch.float32: 2 * unit, "bfloat16": 8 * unit})
    summary = meter.to_dict()
    assert summary["per_step"]["seconds"] == 2
    assert summary["useful_tflops"] == pytest.approx(2.5 * unit)
    assert summary["mfu"] == summary["hfu"] == pytest.approx((1 / 2 + 4 / 8) / 2)
    assert meter.last_step()["mfu"] == pytest.approx(1 / 3)
    assert not summary["impossible"]
    assert "MFU 50.0%" in meter.report()


@pytest.mark.parametrize("given", [None, {"bfloat16": 1}])
def test_an_unknown_peak_gives_no_mfu(host, given):
    meter = run_steps(host, [1], peak_tflops=given)
    summary = meter.to_dict()
    assert (summary["mfu"], summary["hfu"], summary["impossible"]) == (None, None, False)
    assert summary["executed_tflops"] == pytest.approx(5 * PRODUCT / TERA)
    assert "No MFU or HFU" in notes(meter)


def test_a_rate_above_the_peak_is_flagged(host):
    meter = run_steps(host, [1], peak_tflops=4 * PRODUCT / TERA)
    assert meter.to_dict()["impossible"] is meter.last_step()["impossible"] is True
    assert "MFU 125.0% IMPOSSIBLE" in meter.report()


def test_the_environment_can_give_the_peak(host, monkeypatch):
    monkeypatch.setenv("TILEWAVE_PEAK_TFLOPS", str(10 * PRODUCT / TERA))
    assert run_steps(host, [1]).to_dict()["mfu"] == pytest.approx(0.5)
    monkeypatch.setenv("TILEWAVE_PEAK_TFLOPS", "H100")
    with pytest.raises(ValueError, match=r"TILEWAVE_PEAK_TFLOPS .* got 'H100'"):
        FlopMeter()


def test_given_model_flops_replace_the_count_in_mfu_alone(host):
    meter = run_steps(host, [1, 1], peak_tflops=10 * PRODUCT / TERA, model_flops=2.0 * PRODUCT)
    summary = meter.to_dict()
    assert (summary["mfu"], summary["hfu"]) == pytest.approx((0.2, 0.5))
    assert summary["per_step"]["useful"] == 5 * PRODUCT
    assert "given model_flops" in notes(meter)


@pytest.mark.parametrize(
    ("card", "mfu"),
    [
        ("NVIDIA H100 80GB HBM3", 1 / 989 + 1 / 1979),
        ("NVIDIA H200", 1 / 989 + 1 / 1979),
        ("NVIDIA H100 PCIe", 1 / 756 + 1 / 1513),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA GH200 480GB", 1 / 989 + 1 / 1979),
        ("NVIDIA GH200 144G HBM3e", 1 / 989 + 1 / 1979),
        ("NVIDIA H800", 1 / 989 + 1 / 1979),
        ("NVIDIA H20", 1 / 148 + 1 / 296),
        ("NVIDIA B200", 1 / 2250 + 1 / 4500),
        ("NVIDIA L40S", 1 / 362 + 1 / 733),
        ("NVIDIA GeForce RTX 4090", 1 / 165.2 + 1 / 330.3),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-80GB", None),  # It has no FP8.
    ],
)
def test_gpus_are_rated_side_by_side_and_without_the_cpu(monkeypatch, card, mfu):
    monkeypatch.setattr(peaks, "device_name", lambda _device: card)
    work = [("cpu", "float32")]
    work += [(gpu, dtype) for gpu in ("cuda:0", "cuda:1") for dtype in ("bfloat16", "float8_e5m2")]
    rows = [Row("", dtype, where, "exact", "", False, 0, 1, *[TERA] * 3) for where, dtype in work]
    devices = rated_devices(rows, ["cuda:0", "cuda:1", "cuda:2"])
    rates = Rating(peaks.Peaks(None), None).rates(rows, devices, seconds=1, steps=1)
    assert rates["useful_tflops"] == 4
    assert rates["mfu"] == pytest.approx(mfu)


@pytest.mark.parametrize(
    "card", ["A100-SXM4-40GB", "NVIDIA A100 80GB PCIe", "NVIDIA A100-PCIE-40GB"]
)
def test_every_a100_has_its_peak(monkeypatch, card):
    monkeypatch.setattr(peaks, "device_name", lambda _device: card)
    assert peaks.Peaks(None).of("cuda:0", "bfloat16") == 312


@pytest.mark.parametrize("steps", [10, 200])
def test_a_stall_does_not_decide_the_headline(host, steps):
    seconds = [30, 60, *[1] * (steps - 3), 3]
    meter = run_steps(host, seconds, warm_up_steps=1, peak_tflops=10 * PRODUCT / TERA)
    summary = meter.to_dict()
    assert (summary["per_step"]["seconds"], summary["mfu"]) == pytest.approx((1, 0.5))
    assert summary["stalls"] == {"steps": 2, "seconds": 59 + 2}
    assert (summary["whole_run"]["steps"], summary["whole_run"]["seconds"]) == (steps, sum(seconds))
    assert summary["whole_run"]["mfu"] == pytest.approx(0.5 * steps / sum(seconds))
    assert "2 stalls, which lost 61.00 s" in meter.report()
    assert meter.to_dict() == summary


def test_longer_batches_and_small_delays_are_no_stalls(host):
    with FlopMeter() as meter:
        for size, seconds in [(1, 1), (2, 2), (8, 8), (1, 2), (2, 2.9), (3, 3)]:
            product(size)
            host.seconds += seconds
            meter.step()
    assert meter.to_dict()["stalls"] == {"steps": 0, "seconds": 0}
    assert run_steps(host, [0.001, 0.001, 0.009]).to_dict()["stalls"]["steps"] == 0


@pytest.mark.parametrize("period", [2, 4, 10])
def test_a_delay_at_every_nth_step_is_part_of_the_work(host, period):
    seconds = [*[1] * (period - 1), 3] * 10
    assert run_steps(host, seconds).to_dict()["stalls"]["steps"] == 0
    seconds[2 * period - 1] = 20
    assert run_steps(host, seconds).to_dict()["stalls"] == {"steps": 1, "seconds": 17}


def test_a_run_that_slows_down_for_good_does_not_stall_for_good(host):
    assert run_steps(host, [1] * 300 + [2] * 300).to_dict()["stalls"]["steps"] < 32


def test_the_report_says_what_it_covers_and_json_is_the_dict():
    model = stack_of_linears(20)
    with FlopMeter(model) as meter:
        for _ in range(15):
            model(batch()).sum().backward()
            meter.step()
    lines = meter.report().splitlines()
    assert lines[0] == "FLOPs per step, the mean of 15 steps, on cpu"
    useful = next(line for line in lines if line.startswith("useful"))
    assert useful.split()[1:3] == ["46.08", "kFLOP"]
    assert useful.split()[-2:] == ["691.2", "kFLOP"]
    assert {"by phase", "by op", "by dtype", "by module"} <= set(lines)
    assert [line.split()[0] for line in lines if "46.08 kFLOP" in line][-1] == "*.0"
    assert json.loads(meter.to_json()) == meter.to_dict()


def test_an_empty_block_has_a_report():
    with FlopMeter(nn.Identity()) as meter:
        meter.step()
    assert "0 FLOP" in meter.report()
    assert "0 FLOP" in FlopMeter().report()


def test_a_modules_name_stays_text():
    model = nn.ModuleDict({"[bold]a:smile:\x1b[2J\n": stack_of_linears(1)[0][0]})
    with FlopMeter(model) as meter:
        next(iter(model.values()))(batch())
    assert r"[bold]a:smile:\x1b[2J\n" in meter.report()


@pytest.mark.parametrize("peak", [None, 1e-9])
def test_the_plot_shows_mfu_or_else_the_rate(host, peak, tmp_path):
    run_steps(host, [1, 2, 3], peak_tflops=peak).plot(tmp_path / "mfu.svg")
    drawing = (tmp_path / "mfu.svg").read_text()
    assert ("MFU (useful work)" in drawing) == ("impossible" in drawing) == (peak is not None)
    assert ("TFLOP/s" in drawing) == (peak is None)
    with pytest.raises(RuntimeError, match="no step"):
        FlopMeter().plot(tmp_path / "none.png")


def test_a_long_history_keeps_every_step_in_a_bounded_list():
    history = History()
    for step in range(1, 5001):
        seconds = 1 + 2 * (step % 2)
        rates = {"useful_tflops": 1 / seconds, "executed_tflops": 1, "mfu": None, "hfu": None}
        history.add(step, seconds, rates)
    spans = [(point.first_step, point.last_step) for point in history.points]
    assert spans == [(first, first + 7) for first in range(1, 5001, 8)]
    assert [point.useful_tflops for point in history.points] == pytest.approx([0.5] * len(spans))


def test_steps_are_taken_in_order_once_the_device_has_passed_them(monkeypatch):
    passed = []
    monkeypatch.setattr(clock.Instant, "has_passed", lambda _self: bool(passed))
    with FlopMeter() as meter:
        for step in range(1, 41):
            product(step)
            meter.step()
        assert (meter.last_step(), meter.total()) == (None, 820 * PRODUCT)
        passed.append(True)
        assert meter.last_step()["useful"] == 40 * PRODUCT
    assert meter.total() == 820 * PRODUCT


@pytest.mark.gpu
def test_a_step_takes_the_gpus_time_and_does_not_wait_for_it():
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    square @ square
    torch.cuda.synchronize()
    start = time.perf_counter()
    with FlopMeter() as meter:
        for _ in range(40):
            square @ square
            meter.step()
    torch.cuda.synchronize()
    wall = time.perf_counter() - start
    summary = meter.to_dict()
    assert 0.5 * wall < 40 * summary["per_step"]["seconds"] <= wall
    # How high it is depends on what the other test workers are running.
    peak = summary["peak_tflops"]["cuda:0"]["bfloat16"] * 1e12
    assert summary["mfu"] == pytest.approx(2 * 8192**3 / summary["per_step"]["seconds"] / peak)
    assert 0 < summary["mfu"] < 1
    assert not waits_for_gpu()


@pytest.mark.gpu
def test_float32_is_filed_as_tf32_where_pytorch_allows_that():
    before = torch.get_float32_matmul_precision()
    with FlopMeter() as meter:
        try:
            for times, precision in enumerate(("highest", "high"), 1):
                torch.set_float32_matmul_precision(precision)
                product(times, device="cuda")
        finally:
            torch.set_float32_matmul_precision(before)
    by_dtype = meter.to_dict()["region"]["by_dtype"]
    assert (by_dtype["float32"]["useful"], by_dtype["tf32"]["useful"]) == (PRODUCT, 2 * PRODUCT)
