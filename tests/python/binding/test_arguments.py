"""Both functions reject what attention is not defined for, and nothing else."""

import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.testing._internal.two_tensor import TwoTensor

import tilewave
from checks import either_device

SHAPE = (2, 6, 5, 64)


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
SQUARE = dict.fromkeys(("query", "key", "value"), zeros(*SHAPE))


def with_keys(*shape):
    return {"key": zeros(*shape), "value": zeros(*shape)}


# For PyTorch's signature: the words of each message, and how the call differs.
MESSAGES = {
    "key has dtype float16, but must have the dtype of query, bfloat16": {
        "key": zeros(*SHAPE).half()
    },
    "value is on device meta, but must be on the device of query": {
        "value": zeros(*SHAPE, device="meta")
    },
    "query has shape [64], but must have at least 2 dimensions": {"query": zeros(64)},
    "key has head_dim 128, but must have the head_dim of query, 64": {"key": zeros(2, 6, 5, 128)},
    "value has length 7, but must have the length of key, 5": {"value": zeros(2, 6, 7, 64)},
    "key has shape [3, 6, 5, 64], but its batch and heads must equal or broadcast with [2, 6]": (
        with_keys(3, 6, 5, 64)
    ),
    "grouped heads need enable_gqa=True": with_keys(2, 3, 5, 64),
    "the heads of query (6) must be a multiple of the heads of key (4)": (
        with_keys(2, 4, 5, 64) | {"enable_gqa": True}
    ),
    "must be a multiple of the heads of value (0)": {
        "value": zeros(2, 0, 5, 64),
        "enable_gqa": True,
    },
    "attn_mask has shape [5, 4], but must broadcast to the shape of the scores, [2, 6, 5, 5]": {
        "attn_mask": zeros(5, 4)
    },
    "attn_mask has dtype int64, but must be bool": {"attn_mask": zeros(*SHAPE).long()},
}


@either_device
@pytest.mark.parametrize("mistake", [*MISTAKES, *MESSAGES], ids=lambda mistake: mistake[:40])
def test_mistake_is_named(device, mistake):
    if mistake in MISTAKES:
        word, changes = MISTAKES[mistake]
        function, given, message = tilewave.attention, DENSE | changes, rf"^attention: .*\b{word}\b"
    else:
        function, given = tilewave.scaled_dot_product_attention, SQUARE | MESSAGES[mistake]
        message = re.escape(mistake)
    given |= {n: x.to(device) for n, x in given.items() if torch.is_tensor(x) and not x.is_meta}
    with pytest.raises(ValueError, match=message):
        function(**given)
    assert (tilewave.stats()["served"]["forward"], tilewave.stats()["reasons"]) == (0, {})


@either_device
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


@either_device
def test_default_key_lengths_must_fit_the_keys(device):
    q, k = zeros(9, 4, 8, device=device), zeros(8, 4, 8, device=device)
    with pytest.raises(ValueError, match=r"^attention: .*cu_seqlens_k"):
        tilewave.attention(q, k, k, cu_seqlens_q=starts(0, 4, 9))


@pytest.mark.parametrize("dropout_p", [-0.1, 1.5, float("nan")])
def test_dropout_must_be_a_probability(dropout_p):
    q = torch.ones(SHAPE)
    with pytest.raises(ValueError, match=f"dropout_p is {dropout_p}, but must be from 0 to 1"):
        tilewave.scaled_dot_product_attention(q, q, q, dropout_p=dropout_p)


def test_what_is_not_a_tensor_is_named():
    q = torch.ones(SHAPE)
    with pytest.raises(TypeError, match="'key'"):
        tilewave.scaled_dot_product_attention(q, None, q)


def test_error_through_enable_is_pytorchs_own():
    q = torch.ones(SHAPE)
    with tilewave.enable(), pytest.raises(RuntimeError, match="Expected query, key, and value"):
        pytorch_attention(q, q.half(), q)
    assert tilewave.stats()["reasons"] == {}


leading_sizes = st.lists(st.sampled_from([1, 2, 4]), max_size=3)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    leading=st.tuples(leading_sizes, leading_sizes, leading_sizes),
    mask_shape=st.none() | st.lists(st.sampled_from([1, 2, 3, 5]), min_size=2, max_size=4),
    enable_gqa=st.booleans(),
)
def test_accepts_exactly_the_shapes_that_pytorch_accepts(leading, mask_shape, enable_gqa):
    ends = [(3, 8), (5, 8), (5, 6)]
    inputs = [torch.randn(*sizes, *end) for sizes, end in zip(leading, ends, strict=True)]
    options = {"attn_mask": mask_shape and torch.randn(mask_shape), "enable_gqa": enable_gqa}
    with sdpa_kernel(SDPBackend.MATH):
        try:
            expected = pytorch_attention(*inputs, **options)
        except (RuntimeError, IndexError):
            expected = None
        # torch 2.16 gives 3-D inputs a batch, and so lets through a mask that outranks the scores.
        if expected is None or len(mask_shape or ()) > expected.dim():
            with pytest.raises(ValueError, match=r"^scaled_dot_product_attention: "):
                tilewave.scaled_dot_product_attention(*inputs, **options)
        else:
            assert torch.equal(tilewave.scaled_dot_product_attention(*inputs, **options), expected)
