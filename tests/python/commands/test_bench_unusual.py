"""`tilewave bench attention --unusual`."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from scripted_gpu import CPU, ScriptedGpu, bench
from tilewave.bench.masks import dense_mask
from tilewave.bench.workloads import make_inputs, unusual_workloads

SMALL = {
    name: replace(full, batch=2, heads=2, kv_heads=min(full.kv_heads, 2), q_len=24, kv_len=24)
    for name, full in unusual_workloads().items()
}


def in_float32(q, k, v, attn_mask=None, **options):
    """PyTorch's fused kernels get wrong gradients for rows of padding."""
    mask = None if attn_mask is None else attn_mask.float()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return sdpa(q.float(), k.float(), v.float(), mask, **options).to(q.dtype)


def test_padding_hides_with_the_lowest_number():
    right, left = (
        dense_mask(f"{side}_padding", 2, 8, torch.float16, CPU) for side in ("right", "left")
    )
    causal, keys = torch.ones(8, 8, dtype=torch.bool).tril(), torch.arange(8)
    assert torch.equal(right[0, 0] == 0, causal & (keys < 4))
    assert torch.equal(left[0, 0] == 0, causal & (keys >= 4))
    assert left.unique().tolist() == [-65504, 0]


def test_large_logits_are_large():
    q, k, *_ = make_inputs(SMALL["large-logits"], torch.bfloat16, CPU)
    assert ((q.float() @ k.float().mT / 8 / 30000 - 1).abs() < 0.01).all()


def test_a_wrong_gradient_of_a_bias_is_noticed():
    def halved(*qkv, attn_mask, **options):
        return in_float32(*qkv, (attn_mask + attn_mask.detach()) / 2, **options)

    gpu = ScriptedGpu()
    results = gpu.results(SMALL["swin-3-heads"], gpu.contender("x", function=halved))
    assert results["x"]["reason"].startswith("dbias has")


def test_each_call_is_compared_with_the_best_backend(monkeypatch, capsys):
    gpu = ScriptedGpu()
    monkeypatch.setattr("tilewave.bench.attention.flags.unusual_workloads", lambda: SMALL)
    gpu.install(
        monkeypatch,
        [],
        TILEWAVE=gpu.contender("tilewave", 1e-3, in_float32),
        PYTORCH_DEFAULT=gpu.contender("PyTorch", 5e-3, in_float32),
        CUDNN=gpu.failing("cuDNN", RuntimeError("No available kernel")),
        MEMORY_EFFICIENT=gpu.contender("efficient", 2e-3, in_float32),
    )
    report, tables = bench(capsys, "attention --unusual")
    assert [row["name"] for row in report["unusual"]["workloads"]] == list(SMALL)
    for row in report["unusual"]["workloads"]:
        assert row["best_peer"]["forward"] == "efficient"
        assert row["over_best_peer"]["forward"] == pytest.approx(2)
        assert row["speed_up_over_default"]["tilewave"]["forward"] == pytest.approx(5)
    assert "vae (unusual), cuDNN: refused: No available kernel" in tables
