"""The installed package: its public names, and the library that it loads."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

import tilewave
from tilewave._device import why_no_kernels
from tilewave._library import check_torch

LIBRARY = Path(tilewave.__file__).with_name("libtilewave_torch.so")


def readelf(option):
    command = ["readelf", "--wide", option, LIBRARY]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_public_names():
    attention = {"disable", "enable", "scaled_dot_product_attention", "stats"}
    meter = {"FlopMeter", "register_flop_formula"}
    assert set(tilewave.__all__) == {"__version__", "attention", "gemm", *attention, *meter}
    assert re.fullmatch(r"\d+\.\d+\.\d+", tilewave.__version__)


def test_library_uses_no_python_api():
    symbols = readelf("--dyn-syms")
    assert " UND " in symbols
    assert re.findall(r" UND (_?Py\w*)", symbols) == []


def test_library_needs_no_driver_and_no_path_of_the_build_machine():
    dynamic = readelf("--dynamic")
    assert "libtorch_cpu.so" in dynamic
    assert re.findall(r"libcuda\.so|libtorch_python|RPATH|RUNPATH", dynamic) == []


@pytest.mark.parametrize(
    ("version", "cuda"), [("2.12.0+cu130", "13.0"), ("2.11.0+cu128", "12.8"), ("2.11.0+cpu", None)]
)
def test_another_torch_is_refused_in_one_sentence(version, cuda):
    check_torch("2.11.0+cu130 13\n", "2.11.1+cu132", "13.2")
    with pytest.raises(
        ImportError, match=rf"built for torch 2\.11\.0.*is torch {re.escape(version)}"
    ):
        check_torch("2.11.0+cu130 13\n", version, cuda)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [(None, "no CUDA device"), ((8, 0), "A100 has compute capability 8.0"), ((9, 0), None)],
)
def test_why_no_kernels(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A100")
    reason = why_no_kernels()
    assert reason is None if expected is None else expected in reason
