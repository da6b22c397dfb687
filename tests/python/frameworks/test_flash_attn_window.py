"""`tilewave.flash_attn` takes a window as wide as the keys for no limit, as FlashAttention does."""

import itertools
import math

import pytest
import torch

import tilewave
from checks import either_device
from tilewave import flash_attn
from waits import no_waits

Q_LENS, KV_LENS = (16, 3, 9), (4, 4, 2)
WINDOWS = [(4, 4), (3, 3), (-1, 4), (-1, 3), (9, 5), (1, 4), (4, 1), (2**40, 2**40)]


def visible_keys(q_len, kv_len, window, most_keys, causal=False):
    left, right = (math.inf if side < 0 or side >= most_keys else side for side in window)
    ahead = torch.arange(kv_len) - torch.arange(q_len)[:, None] - (kv_len - q_len)
    return (ahead >= -left) & (ahead <= (0 if causal else right))


def revealing(q_len, kv_len, device):
    """Queries, keys and values with which the output is positive where a key is seen."""
    q, k = (torch.zeros(n, 2, 16, device=device) for n in (q_len, kv_len))
    return q, k, torch.eye(kv_len, 16, device=device)[:, None].repeat(1, 2, 1)


def starts_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@either_device
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_dense(window, causal, device):
    q, k, v = (t[None] for t in revealing(16, 4, device))
    options = {"window_size": window, "causal": causal}
    for out in (
        flash_attn.flash_attn_func(q, k, v, **options),
        flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], dim=2), **options),
    ):
        assert torch.equal(out[0, :, 0, :4].cpu() > 0, visible_keys(16, 4, window, 4, causal))


def test_attention_itself_takes_the_window_literally():
    q, k, v = (t.transpose(0, 1)[None] for t in revealing(16, 4, "cpu"))
    out = tilewave.attention(q, k, v, window=(4, 4), align="bottom_right")
    assert torch.equal(out[0, 0, :, :4] > 0, visible_keys(16, 4, (4, 4), math.inf))


def packed_visible_keys(window, most_keys):
    pairs = zip(Q_LENS, KV_LENS, strict=True)
    return torch.block_diag(*(visible_keys(*pair, window, most_keys) for pair in pairs))


@either_device
@pytest.mark.parametrize("lengths_on_cpu", [False, True])
@pytest.mark.parametrize("form", ["int", "larger int", "tensor", "larger tensor", "None"])
def test_packed(form, lengths_on_cpu, device):
    most_keys = 5 if "larger" in form else 4
    longest = [16, most_keys]
    if "int" not in form:
        longest = [None if form == "None" else torch.tensor(n, device=device) for n in longest]
    inputs = revealing(sum(Q_LENS), sum(KV_LENS), device)
    starts = [starts_of(each, "cpu" if lengths_on_cpu else device) for each in (Q_LENS, KV_LENS)]
    for window in WINDOWS:
        with no_waits(device):
            out = flash_attn.flash_attn_varlen_func(*inputs, *starts, *longest, window_size=window)
        seen = out[:, 0, : sum(KV_LENS)].cpu() > 0
        assert torch.equal(seen, packed_visible_keys(window, most_keys)), window


@either_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_given", [False, True], ids=["None", "tensor"])
def test_one_graph_decides_on_the_device(is_given, device):
    def call(q, k, v, q_starts, kv_starts):
        longest = kv_starts.diff().max() if is_given else None
        options = {"window_size": (2, 4), "return_attn_probs": True, "deterministic": True}
        return flash_attn.flash_attn_varlen_func(
            q, k, v, q_starts, kv_starts, None, longest, **options
        )[:2]

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    inputs = [torch.randn(n, 2, 16, device=device, requires_grad=True) for n in (28, 10, 10)]
    for kv_lens, right, stance in (
        ((4, 4, 2), None, "default"),
        ((3, 5, 2), 4, "fail_on_recompile"),
    ):
        q_starts, kv_starts = starts_of(Q_LENS, device), starts_of(kv_lens, device)
        with torch.compiler.set_stance(stance):
            out, lse = compiled(*inputs, q_starts, kv_starts)
        expected, expected_lse = tilewave.attention(
            *inputs,
            cu_seqlens_q=q_starts,
            cu_seqlens_k=kv_starts,
            window=(2, right),
            align="bottom_right",
            deterministic=True,
            return_lse=True,
        )
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(lse, expected_lse.nan_to_num(neginf=math.inf))
        grads = [torch.autograd.grad(each, inputs, each.detach().cos()) for each in (out, expected)]
        torch.testing.assert_close(*grads)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_lengths_recompile_only_where_the_window_changes_its_meaning(is_packed):
    def call(q, k, v, q_starts, kv_starts, q_len, kv_len):
        if not is_packed:
            return flash_attn.flash_attn_func(q[None], k[None], v[None], window_size=(7, 7))[0]
        return flash_attn.flash_attn_varlen_func(
            q, k, v, q_starts, kv_starts, q_len, kv_len, window_size=(7, 7)
        )

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ((9, 12), (3, 5), (5, 5), (30, 8), (30, 7)):
        starts = [starts_of([n], "cpu") for n in lengths]
        may_compile = lengths in ((9, 12), (30, 7))
        with torch.compiler.set_stance("default" if may_compile else "fail_on_recompile"):
            out = compiled(*revealing(*lengths, "cpu"), *starts, *lengths)
        assert torch.equal(out[:, 0, : lengths[1]] > 0, visible_keys(*lengths, (7, 7), lengths[1]))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("captures_scalars", [False, True])
@pytest.mark.parametrize("form", [torch.clone, torch.unbind], ids=["tensor", "tensor sides"])
def test_compiled_code_follows_a_window_that_is_a_tensor(form, captures_scalars):
    inputs = [t[None] for t in revealing(16, 4, "cpu")]
    compiled = torch.compile(flash_attn.flash_attn_func, backend="aot_eager")
    with torch._dynamo.config.patch(capture_scalar_outputs=captures_scalars):
        for window in ((1, 2), (-1, 3), (4, 4)):
            out = compiled(*inputs, window_size=form(torch.tensor(window)))
            assert torch.equal(out[0, :, 0, :4] > 0, visible_keys(16, 4, window, 4)), window
