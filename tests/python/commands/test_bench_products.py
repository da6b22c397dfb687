"""`tilewave bench gemm` and `tilewave bench overlap`."""

import json

import pytest
import torch

from tilewave.bench.products.exhaustive import every_plan
from tilewave.bench.products.overlap_report import plot_curves
from tilewave.cli import build_parser, main
from tilewave.distributed._model import Shape


@pytest.mark.parametrize("benchmark_name", ["gemm", "overlap"])
@pytest.mark.parametrize("shape", ["8x8", "8x8x0", "8x8x-8", "axbxc", f"8x8x{2**21}"])
def test_a_bad_shape_is_refused(benchmark_name, shape, capsys):
    with pytest.raises(SystemExit):
        main(["bench", benchmark_name, "--shape", shape])
    assert f"must be MxNxK with each from 1 to 1048576, got '{shape}'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("gemm", 1, "needs a Hopper GPU"),
        ("overlap", 1, "needs a Hopper GPU"),
        ("overlap --collective all_reduce", 1, "needs several ranks"),
        ("overlap --shape 256x12x8", 1, "n and k must be multiples of 8, got 256x12x8"),
        ("overlap --shape 256x8x8", 3, "m must be a multiple of the 3 ranks"),
        ("overlap --plot no/such/folder.png", 1, "cannot write"),
    ],
)
def test_what_cannot_run_is_one_line(flags, ranks, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert main(["bench", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.kernels
def test_the_exhaustive_search_has_every_grouping_once():
    plans = every_plan(Shape("all_reduce", 2, 4096, 8, 8), [2, 4])
    assert len(set(plans)) == len(plans) == 2 * 2**7
    assert {end for plan in plans for end in plan.band_ends} == set(range(512, 4097, 512))


def test_the_curves_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    flags = ["bench", "overlap", "--plot", str(tmp_path / "link.pdf")]
    curve = {"points": [[2**20, 50_000], [2**21, 90_000]], "drag_percent": 5}
    report = {"environment": {"gpu": "Card"}, "link": "host", "curves": {"all_to_all": {2: curve}}}
    plot_curves(report, build_parser().parse_args(flags).plot)
    assert (tmp_path / "link.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.gpu
def test_gemm_reports_each_layout(capsys):
    assert main(["bench", "gemm", "--shape", "2048x2048x2048", "--json"]) == 0
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert [case["layout"] for case in cases] == ["x @ w.T", "g @ w", "g.T @ x"]
    assert all(case["speed_up"] == case["ms"]["cuBLAS"] / case["ms"]["tilewave"] for case in cases)


@pytest.mark.gpu
def test_overlap_on_the_host_link(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEWAVE_CACHE_DIR", str(tmp_path))
    flags = ["--shape", "512x16384x2048", "8x8x8", "--exhaustive", "--json"]
    assert main(["bench", "overlap", *flags, "--plot", str(tmp_path / "link.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    large, tiny = report["cases"]
    assert (report["link"], tiny["plan"], large["exhaustive"]["plans"]) == ("host", None, 8)
    assert "timed at" in large["why"]
    assert (tmp_path / "link.png").read_bytes().startswith(b"\x89PNG")
