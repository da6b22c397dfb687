"""A build of the meter alone: what it tells the user, and what becomes of calls on CUDA tensors."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilewave
from tilewave import _library, _switch
from tilewave._build import Build
from tilewave.cli import main

WHY = "tilewave was built without its kernels, since no nvcc was found."
ADVICE = "Get one, then build and install tilewave again, with --no-cache-dir."
REASON = "built without kernels"

real_build = pytest.mark.skipif(_library.has_kernels, reason="this build has the kernels")
any_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU of any kind")


@pytest.fixture
def record(monkeypatch, tmp_path):
    """Whatever the library holds, its record says that it has no kernels."""
    (tmp_path / "built_for.txt").write_text(f"{torch.__version__}\nno nvcc was found\nGet one\n")
    for module in (_library, _switch):
        monkeypatch.setattr(module, "build", Build.read(tmp_path))


def test_enable_warns_once(record, monkeypatch):
    monkeypatch.setattr(_switch, "_overrides", _switch._Overrides())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with tilewave.enable():
                pass
    assert [str(w.message) for w in caught] == [f"{WHY} Attention is left to PyTorch. {ADVICE}"]


@pytest.mark.parametrize("cuda", ["13.0", None])
def test_the_doctor_says_why_and_what_to_do(cuda, record, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert f"Kernels    {WHY}\n           To do: {ADVICE}" in out
    assert "Meter      counts a product exactly" in out
    assert "Attention  not checked, for lack of the kernels" in out
    assert "failed" not in out


@pytest.mark.parametrize("benchmark", ["attention", "gemm", "overlap", "train"])
def test_the_benchmarks_say_why_they_cannot_run(benchmark, record, capsys):
    assert main(["bench", benchmark]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.endswith(f"{WHY} {ADVICE}")


@real_build
def test_strict_mode_names_the_reason():
    with FakeTensorMode():
        q = torch.empty(1, 2, 8, 64, device="cuda", dtype=torch.bfloat16)
        with pytest.raises(RuntimeError, match=f"Reason: {REASON}"):
            tilewave.attention(q, q, q)


@real_build
@any_gpu
def test_attention_on_a_gpu_is_handed_back_and_metered(attention, lenient):
    q = torch.randn(1, 2, 8, 64, device="cuda", dtype=torch.bfloat16)
    with tilewave.FlopMeter() as meter:
        out = attention(q, q, q)
    assert tilewave.stats()["reasons"] == {REASON: 1}
    assert meter.total() == 4 * 2 * 8 * 8 * 64
    with tilewave.disable():
        assert torch.equal(out, torch.nn.functional.scaled_dot_product_attention(q, q, q))


@real_build
@any_gpu
def test_a_product_on_a_gpu_is_handed_back_and_metered_at_each_replay(lenient):
    a = torch.randn(16, 16, device="cuda", dtype=torch.bfloat16)
    expected, graph = a @ a, torch.cuda.CUDAGraph()
    with tilewave.FlopMeter() as meter:
        with torch.cuda.graph(graph):
            out = tilewave.gemm(a, a)
        assert meter.total() == 0
        graph.replay()
        graph.replay()
    assert meter.total() == 2 * (2 * 16**3)
    assert tilewave.stats()["gemm"] == {"served": 0, "handed_back": 1}
    torch.testing.assert_close(out, expected)
