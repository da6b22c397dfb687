"""The table of kernels, `tilewave bench gemm` and `tilewave bench overlap`."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from rich.console import Console

from ranks import GLOO_2, on
from scripted_gpu import ScriptedGpu, bench
from tilewave import cli
from tilewave.bench.kernels import Kernel
from tilewave.bench.products import async_tp
from tilewave.bench.products.overlap_case import every_plan
from tilewave.bench.products.overlap_report import plot_curves, print_report
from tilewave.cli import build_parser, main
from tilewave.distributed._call import Call
from tilewave.distributed._group import group_named
from tilewave.distributed._link import Link
from tilewave.distributed._model import Shape


def test_a_new_kernel_is_a_row(monkeypatch, capsys):
    gpu, served, factor = ScriptedGpu().install(monkeypatch), [], 1

    def calls(shape, _layout, dtype, device):
        x = torch.randn(shape, dtype=dtype, device=device)
        return {
            "PyTorch": lambda: gpu.rest(3e-9) or x.relu(),
            "tilewave": lambda: gpu.rest(2e-9) or served.append(x) or factor * x.relu(),
            "fused": lambda: gpu.rest(2.2e-9) or x.relu(),
        }

    relu = Kernel(
        name="relu",
        summary="time ReLU",
        dims=["rows", "width"],
        shapes=[(8, 16)],
        layouts=["forward"],
        calls=calls,
        served=served.__len__,
        unit="GB/s",
        work=lambda shape: 2 * shape[0] * shape[1] / 1e9,
        multiples={"forward": 2},
        usual_rate=3000,
        costs={"fusing": ("fused", "tilewave")},
    )
    monkeypatch.setattr(cli, "KERNELS", [relu, replace(relu, name="unserved", served=lambda: 0)])
    report, tables = bench(capsys, "relu --sustained")
    assert report["geometric_mean"] == pytest.approx({"speed_up": 1.5, "fusing_cost": 0.1})
    assert re.search(r"8x16 +forward +171 +256 +1.500x +\+10.0%", tables)

    assert main(["bench", "unserved"]) == 1
    assert "at 8x16, forward: tilewave's kernel did not serve" in capsys.readouterr().err
    factor = 2
    assert main(["bench", "relu", "--shape", "4x4"]) == 1
    assert "at 4x4, forward: the result of 'tilewave' differs" in capsys.readouterr().err


def test_rows_must_divide_among_the_ranks(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert main(["bench", "overlap", "--shape", "256x8x8"]) == 1
    assert "m must be a multiple of the 3 ranks" in capsys.readouterr().err


@pytest.mark.kernels
def test_the_exhaustive_search_has_every_grouping_once():
    plans = every_plan(Shape("all_reduce", 2, 4096, 8, 8), [2, 4])
    assert len(set(plans)) == len(plans) == 2 * 2**7
    assert {end for plan in plans for end in plan.band_ends} == set(range(512, 4097, 512))


def test_the_table_has_the_peers_that_ran_and_says_why_one_did_not(capsys):
    times = dict.fromkeys(["cublas_us", "gemm_us", "collective_us", "baseline_us"], 100)
    case = times | {"m": 8, "n": 8, "k": 8, "overlapped_us": 80, "speed_up": 1.25, "ceiling": 2}
    case |= {"plan": {"comm_sms": 8, "band_ends": [4, 8]}, "why": "timed"}
    cases = [
        case | {"collective": "all_to_all"},  # As format version 1 first had it.
        case | {"collective": "all_gather", "chunked_us": 91, "async_tp_us": 92},
        case | {"collective": "all_reduce", "async_tp_us": None, "why_no_async_tp": "no peers"},
    ]
    report = {"environment": {"gpu": "Card"}, "link": "nccl", "ranks": 2, "dtype": "bf16"}
    print_report(report | {"cases": cases}, Console(width=160))
    text = capsys.readouterr().out
    assert len(re.findall(r"chunked +async TP", text)) == text.count("async TP was not") == 1
    assert re.search(r"100 +91 +92 +80", text)
    assert "not timed: no peers." in text


def ask_for_async_tp(cards, is_right):
    group = group_named(dist.group.WORLD.group_name)
    link = Link(group, SimpleNamespace(index=cards[group.rank]))
    call = Call("all_gather", torch.ones(2, 4), torch.ones(4, 4), None, 1, None, None, None, False)

    def theirs(a, bs, dim, name, return_A):
        assert (dim, name) == (0, dist.group.WORLD.group_name)
        return None, [a.repeat(2, 1) @ bs[0] * (is_right or group.rank)]

    with (
        mock.patch.object(async_tp, "async_all_gather_matmul", theirs),
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda device: SimpleNamespace(uuid=device.index),
            can_device_access_peer=lambda *_: True,
        ),
    ):
        found = async_tp.contender(link, call)
        return found if isinstance(found, str) else found().shape


@pytest.mark.kernels
@on(GLOO_2)
def test_async_tp_is_a_contender_on_all_ranks_or_on_none(pool):
    assert pool.run(ask_for_async_tp, (0, 1), True) == [(4, 4)] * 2
    assert pool.run(ask_for_async_tp, (0, 1), False) == ["its result is wrong"] * 2
    assert all("one for each rank" in why for why in pool.run(ask_for_async_tp, (0, 0), True))


def test_the_curves_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    flags = ["bench", "overlap", "--plot", str(tmp_path / "link.pdf")]
    curve = {"points": [[2**20, 50_000], [2**21, 90_000]], "drag_percent": 5}
    report = {"environment": {"gpu": "Card"}, "link": "host", "curves": {"all_to_all": {2: curve}}}
    plot_curves(report, build_parser().parse_args(flags).plot)
    assert (tmp_path / "link.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.gpu
def test_gemm_reports_each_layout(capsys):
    cases = bench(capsys, "gemm --shape 2048x2048x2048")[0]["cases"]
    assert [case["layout"] for case in cases] == ["x @ w.T", "g @ w", "g.T @ x"]
    assert all(case["speed_up"] == case["ms"]["cuBLAS"] / case["ms"]["tilewave"] for case in cases)


@pytest.mark.gpu
def test_adamw_is_timed_beside_a_copy(capsys):
    cases = bench(capsys, "adamw --shape 3x512x1024")[0]["cases"]
    assert [list(case["ms"]) for case in cases] == [["PyTorch", "tilewave", "copy"]] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("command", ["norm", "layernorm", "rotary", "swiglu", "loss"])
def test_a_layer_is_timed_beside_a_copy(command, capsys):
    shape = "64x4x128" if command == "rotary" else "64x1000"
    cases = bench(capsys, f"{command} --shape {shape}")[0]["cases"]
    assert [list(case["ms"]) for case in cases] == [["PyTorch", "tilewave", "copy"]] * 2


@pytest.mark.gpu
def test_experts_are_timed_beside_pytorchs_grouped_product(capsys):
    cases = bench(capsys, "experts --shape 300x128x64x8x2")[0]["cases"]
    assert [list(case["ms"]) for case in cases] == [["PyTorch", "tilewave"]] * 2


@pytest.mark.gpu
def test_overlap_on_the_host_link(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEWAVE_CACHE_DIR", str(tmp_path))
    line = f"overlap --shape 512x16384x2048 8x8x8 --exhaustive --plot {tmp_path}/link.png"
    report, _ = bench(capsys, line)
    large, tiny = report["cases"]
    assert (report["link"], tiny["plan"], large["exhaustive"]["plans"]) == ("host", None, 8)
    assert "timed at" in large["why"]
    assert (large["chunked_us"] > 0, tiny["chunked_us"], large["async_tp_us"]) == (True, None, None)
    assert (tmp_path / "link.png").read_bytes().startswith(b"\x89PNG")
