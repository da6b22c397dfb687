"""What `tilewave.attention` refuses, and what it hands back."""

import math
import re

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor

import tilewave
from option_cases import MIXED, OptionCase
from option_reference import Definition, assert_accurate

cpu_and_cuda = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def zeros(*shape, dtype=torch.bfloat16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


def starts(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


DENSE = {"q": zeros(2, 4, 5, 8), "k": zeros(2, 2, 7, 8), "v": zeros(2, 2, 7, 8)}
PACKED = {"q": zeros(9, 4, 8), "k": zeros(9, 2, 8), "v": zeros(9, 2, 8)}
PACKED["cu_seqlens_q"] = starts(0, 4, 9)

# For each mistake: what the message must name, and how the call differs from a valid one.
MISTAKES = {
    "3-D without lengths": ("q", {"q": zeros(4, 5, 8)}),
    "4-D with lengths": ("q", {"cu_seqlens_q": starts(0, 5)}),
    "4-D v among packed": ("v", PACKED | {"v": zeros(1, 9, 2, 8)}),
    "integers": ("q", {name: tensor.long() for name, tensor in DENSE.items()}),
    "dtype of k": ("k", {"k": DENSE["k"].half()}),
    "dtype of v": ("v", {"v": DENSE["v"].float()}),
    "device of k": ("k", {"k": DENSE["k"].to("meta")}),
    "broadcast batch": ("k", {"k": zeros(1, 2, 7, 8), "v": zeros(1, 2, 7, 8)}),
    "head dim": ("k", {"k": zeros(2, 2, 7, 16)}),
    "length of v": ("v", {"v": zeros(2, 2, 6, 8)}),
    "heads of v": ("v", {"v": zeros(2, 1, 7, 8)}),
    "heads that do not divide": ("heads", {"k": zeros(2, 3, 7, 8), "v": zeros(2, 3, 7, 8)}),
    "negative left": ("window", {"window": (-1, 0)}),
    "negative right": ("window", {"window": (None, -1)}),
    "window of one number": ("window", {"window": 5}),
    "window of three": ("window", {"window": (1, 2, 3)}),
    "float window": ("window", {"window": (4.0, 0)}),
    "infinite window": ("window", {"window": (None, math.inf)}),
    "list of sinks": ("sinks", {"sinks": [0.0] * 4}),
    "list of lengths": ("cu_seqlens_q", PACKED | {"cu_seqlens_q": [0, 4, 9]}),
    "no v": ("v", {"v": None}),
    "alignment": ("align", {"align": "lower_right"}),
    **{f"softcap {x}": ("softcap", {"softcap": x}) for x in (-1.0, math.nan, math.inf)},
    **{f"dropout {x}": ("dropout_p", {"dropout_p": x}) for x in (-0.1, 1.5, math.nan)},
    "sinks for the kv heads": ("sinks", {"sinks": zeros(2)}),
    "2-D sinks": ("sinks", {"sinks": zeros(4, 1)}),
    "integer sinks": ("sinks", {"sinks": zeros(4, dtype=torch.int32)}),
    "device of sinks": ("sinks", {"sinks": zeros(4, device="meta")}),
    "shape of mask": ("mask", {"mask": zeros(7, 5)}),
    "dtype of mask": ("mask", {"mask": zeros(5, 7, dtype=torch.float16)}),
    "mask with lengths": ("mask.*cu_seqlens_q", PACKED | {"mask": zeros(9, 9)}),
    "learned mask with a cap": (
        "mask.*softcap",
        {"mask": zeros(5, 7, requires_grad=True), "softcap": 5.0},
    ),
    "only the keys' lengths": ("cu_seqlens_k", {"cu_seqlens_k": starts(0, 7)}),
    "float lengths": ("cu_seqlens_q", PACKED | {"cu_seqlens_q": starts(0, 9, dtype=torch.float)}),
    "2-D lengths": ("cu_seqlens_q", PACKED | {"cu_seqlens_q": starts(0, 9)[None]}),
    "no entries": ("cu_seqlens_q", PACKED | {"cu_seqlens_q": starts()}),
    "unequal counts": ("cu_seqlens_k", PACKED | {"cu_seqlens_k": starts(0, 9)}),
}


@cpu_and_cuda
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_is_named(device, mistake):
    word, changes = MISTAKES[mistake]
    arguments = {
        name: x.to(device) if torch.is_tensor(x) and not x.is_meta else x
        for name, x in (DENSE | changes).items()
    }
    with pytest.raises(ValueError, match=rf"^attention: .*\b{word}\b"):
        tilewave.attention(**arguments)
    assert tilewave.stats()["served"]["forward"] == 0


@cpu_and_cuda
def test_the_calls_that_the_mistakes_vary_are_valid(device):
    for arguments in (DENSE, PACKED):
        out = tilewave.attention(**{name: x.to(device) for name, x in arguments.items()})
        assert torch.equal(out.cpu(), arguments["q"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_lse_is_float32_or_wider(dtype):
    _, lse = tilewave.attention(**{name: x.to(dtype) for name, x in DENSE.items()}, return_lse=True)
    assert lse.dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("make_bias", [causal_upper_left, causal_lower_right])
def test_causal_bias_is_refused(make_bias):
    with pytest.raises(ValueError, match=r"mask is a CausalBias.*causal=True.*align="):
        tilewave.attention(**DENSE, mask=make_bias(5, 7))


def test_subclass_with_its_own_dispatch_is_refused():
    with pytest.raises(ValueError, match=r"^attention: k is a TwoTensor"):
        tilewave.attention(**DENSE | {"k": TwoTensor(DENSE["k"], DENSE["k"].clone())})


@cpu_and_cuda
def test_default_key_lengths_must_fit_the_keys(device):
    q, k = zeros(9, 4, 8, device=device), zeros(8, 4, 8, device=device)
    with pytest.raises(ValueError, match=r"^attention: .*cu_seqlens_k"):
        tilewave.attention(q, k, k, cu_seqlens_q=starts(0, 4, 9))


UNSERVED = {
    "dtype float64": {"dtype": torch.float64},
    "head_dim 264": {"head_dim": 264},
    "head_dim 136 in float32": {"head_dim": 136, "dtype": torch.float32},
}


@pytest.mark.gpu
@pytest.mark.parametrize("reason", UNSERVED)
@pytest.mark.parametrize("q_len", [200, MIXED], ids=["dense", "packed"])
def test_cuda_call_raises_if_strict_and_is_counted_once_if_not(reason, q_len, monkeypatch):
    options = {"window": (30, 4), "softcap": 5.0, "sinks": torch.float32, "lse": "used"}
    call = OptionCase(q_len=q_len, **options, **UNSERVED[reason]).call()
    with pytest.raises(RuntimeError, match=f"TILEWAVE_STRICT.*Reason: {re.escape(reason)}"):
        call.run()
    monkeypatch.setenv("TILEWAVE_STRICT", "0")
    results = call.run()
    assert tilewave.stats()["reasons"] == {reason: 1}
    assert tilewave.stats()["served"] == {"forward": 0, "backward": 0}
    if call.q.dtype == torch.float64:
        exact = Definition(call).results(torch.float64)
        for name in ("out", "lse", "grad_q", "grad_k", "grad_v"):
            torch.testing.assert_close(call.batched(results[name]), exact[name])
    else:
        assert_accurate(results, call)
