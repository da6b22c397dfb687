"""The direct function rejects what attention is not defined for, and nothing else."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave

SHAPE = (2, 6, 5, 64)


def bad(message, query=SHAPE, key=SHAPE, value=SHAPE, attn_mask=None, enable_gqa=False):
    """Each tensor is a shape, or the arguments of torch.ones that differ."""
    tensors = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    return pytest.param(tensors, enable_gqa, message, id=message[:40])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("tensors", "enable_gqa", "message"),
    [
        bad(
            "key has dtype float16, but must have the dtype of query, bfloat16",
            key={"dtype": torch.float16},
        ),
        bad(
            "value is on device meta, but must be on the device of query", value={"device": "meta"}
        ),
        bad("query has shape [64], but must have at least 2 dimensions", query=(64,)),
        bad("key has head_dim 128, but must have the head_dim of query, 64", key=(2, 6, 5, 128)),
        bad("value has length 7, but must have the length of key, 5", value=(2, 6, 7, 64)),
        bad(
            "key has shape [3, 6, 5, 64], but its batch and heads must equal or broadcast with "
            "[2, 6]",
            key=(3, 6, 5, 64),
            value=(3, 6, 5, 64),
        ),
        bad("grouped heads need enable_gqa=True", key=(2, 3, 5, 64), value=(2, 3, 5, 64)),
        bad(
            "the heads of query (6) must be a multiple of the heads of key (4)",
            key=(2, 4, 5, 64),
            value=(2, 4, 5, 64),
            enable_gqa=True,
        ),
        bad("must be a multiple of the heads of value (0)", value=(2, 0, 5, 64), enable_gqa=True),
        bad(
            "attn_mask has shape [5, 4], but must broadcast to the shape of the scores, "
            "[2, 6, 5, 5]",
            attn_mask=(5, 4),
        ),
        bad("attn_mask has dtype int64, but must be bool", attn_mask={"dtype": torch.int64}),
    ],
)
def test_error_names_the_argument_its_value_and_the_rule(device, tensors, enable_gqa, message):
    def make(spec):
        changes = spec if isinstance(spec, dict) else {"size": spec}
        return torch.ones(**{"size": SHAPE, "dtype": torch.bfloat16, "device": device} | changes)

    arguments = {name: make(spec) for name, spec in tensors.items() if spec is not None}
    with pytest.raises(ValueError, match=re.escape(message)):
        tilewave.scaled_dot_product_attention(**arguments, enable_gqa=enable_gqa)
    assert tilewave.stats()["reasons"] == {}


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
