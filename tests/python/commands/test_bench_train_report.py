"""What `tilewave bench train` makes of steps and profiles."""

import pytest

from scripted_gpu import refused
from tilewave._commands.terminal import plain_console
from tilewave.bench.train import plot, tables
from tilewave.bench.train.jobs import JOBS
from tilewave.bench.train.report import job_row, kernels_ran, ratios_by_subject
from train_outcomes import outcome


def test_ratios_count_stalls_and_need_every_call_served():
    outcomes = {
        "PyTorch": outcome([300, 1200], repeats=[150, 1050], peak_bytes=1250),
        "FA2": refused("a mask"),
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


def stacks(**fused):
    return {
        "PyTorch": outcome([400], [300], peak_bytes=2000),
        "fused": outcome([100], [100], **{"layers": (9, 0), "first_ms": 800} | fused),
        "tilewave": outcome([200], [200]),
        "compiled": outcome([900], [110]),
        "Liger+FA3": outcome([130], [120]),
    }


@pytest.mark.parametrize(
    ("job", "best", "gain"), [("lora", "compiled", 1.1), ("llama", "Liger+FA3", 1.3)]
)
def test_the_fused_step_is_compared_with_stock_and_the_best_warm_stack(job, best, gain):
    row = job_row(JOBS[job], stacks(), 0)
    fused = row["fused"]
    assert (fused["best_stack"], fused["first_step_extra_ms"]) == (best, 300)
    assert (fused["over_stock"], fused["over_best_stack"]) == pytest.approx((4, gain))
    assert fused["memory_ratio"] == {"PyTorch": 0.5, "compiled": 1, "Liger+FA3": 1}
    assert (row["best_peer"], row["speed_up"]) == ("PyTorch", pytest.approx({"PyTorch": 2}))


@pytest.mark.parametrize("change", [{"layers": (0, 9)}, {"served": 3}])
def test_a_fused_step_without_the_kernels_has_no_speed_up(change):
    fused = job_row(JOBS["llama"], stacks(**change), 0)["fused"]
    assert (fused["kernels_ran"], fused["speed_up"], fused["over_best_stack"]) == (False, {}, None)


def test_the_step_without_logits_has_ratios_of_its_own():
    results = {"PyTorch": outcome([30, 30]), "no-logits": outcome([10, 10], layers=(9, 0))}
    row = job_row(JOBS["llama"], results, 0)
    assert kernels_ran(row, "no-logits")
    assert ratios_by_subject(row)["no-logits"]["speed_up"] == pytest.approx({"PyTorch": 3})


def test_a_handed_back_layer_stands_beside_the_speed_up(capsys):
    row = job_row(JOBS["llama"], stacks(layers=(9, 7)), 0)
    tables.print_job(row, plain_console())
    tables.print_summary({"jobs": [row]}, plain_console())
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "fused served 9 layer calls, and handed back 7." in lines
    assert "llama 4.000x 1.300x Liger+FA3 9 7" in lines


def test_a_speed_up_has_the_standard_error_of_its_paired_steps():
    outcomes = {
        "PyTorch": outcome([53, 47, 103, 97]),
        "cuDNN": outcome([60, 60, 120, 120]),
        "tilewave": outcome([50, 50, 100, 100]),
    }
    row = job_row(JOBS["llama"], outcomes, 0)
    assert row["speed_up_error"] == pytest.approx({"PyTorch": 3**0.5 / 75, "cuDNN": 0})
    assert job_row(JOBS["lora"], outcomes, 0)["speed_up_error"] == {}


@pytest.mark.parametrize(
    ("rate", "label"),
    [(4, "0.00400"), (115, "0.115"), (9_999, "10.0"), (12_345, "12.3"), (1_234_567, "1,235")],
)
def test_the_plot_s_labels_keep_three_digits(rate, label):
    axes = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    outcomes = {"PyTorch": refused(""), "tilewave": outcome([1e5 / rate])}
    plot._draw_panel(axes, job_row(JOBS["llama"], outcomes, 0))
    assert [text.get_text() for text in axes.texts] == ["refused", label]


def test_the_plot_s_title_has_the_ratio_of_its_bars():
    axes = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    plot._draw_panel(axes, row := job_row(JOBS["lora"], stacks(), 0))
    bars = dict(zip(row["results"], (bar.get_width() for bar in axes.patches), strict=True))
    assert axes.get_title() == f"lora: fused is {bars['fused'] / bars['compiled']:.2f}x compiled"
