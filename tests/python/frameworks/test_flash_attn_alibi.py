"""`alibi_slopes` in `tilewave.flash_attn`, against plain attention with the bias written out."""

import itertools
import math

import pytest
import torch

from accuracy import allowed_ratio
from checks import assert_counted, either_device
from memory import peak_bytes
from reference import plain_attention, window_mask
from tilewave import flash_attn

HEADS, HEAD_DIM = 4, 64
OPTIONS = [
    ({}, {}),
    ({"causal": True}, {"causal": True}),
    ({"window_size": (30, 7), "softcap": 2.0}, {"window": (30, 7), "softcap": 2.0}),
]


def plain(inputs, q_lens, kv_lens, slopes, options):
    """The output and the lse of packed sequences, one sequence at a time."""
    q, k, v = inputs
    outs, lses = [], []
    parts = q.split(q_lens), k.split(kv_lens), v.split(kv_lens), slopes.expand(len(q_lens), -1)
    for *sequence, slope in zip(*parts, strict=True):
        q_len, kv_len = len(sequence[0]), len(sequence[1])
        diagonal = torch.arange(kv_len - q_len, kv_len, device=q.device)[:, None]
        distance = (torch.arange(kv_len, device=q.device) - diagonal).abs()
        out, lse = plain_attention(
            *(t.transpose(0, 1) for t in sequence),
            visible=window_mask(q_len, kv_len, align="bottom_right", device=q.device, **options),
            scale=HEAD_DIM**-0.5,
            softcap=options.get("softcap"),
            mask=-slope.to(torch.promote_types(q.dtype, slope.dtype))[:, None, None] * distance,
        )
        outs.append(out.transpose(0, 1))
        lses.append(lse)
    return torch.cat(outs), torch.cat(lses, dim=1)


def dense(inputs, q_lens, kv_lens, **options):
    batched = (t.unflatten(0, (len(q_lens), -1)) for t in inputs)
    out, lse, _ = flash_attn.flash_attn_func(*batched, **options, return_attn_probs=True)
    return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)


def packed(inputs, q_lens, kv_lens, **options):
    starts = [
        torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32, device=inputs[0].device)
        for each in (q_lens, kv_lens)
    ]
    return flash_attn.flash_attn_varlen_func(
        *inputs, *starts, max(q_lens), max(kv_lens), **options, return_attn_probs=True
    )[:2]


def results(function, inputs, grad_out):
    inputs = [t.detach().requires_grad_() for t in inputs]
    out, lse = function(inputs)
    grads = torch.autograd.grad(out, inputs, grad_out.to(out.dtype))
    return {"out": out, "lse": lse.nan_to_num(posinf=0, neginf=0)} | {
        f"grad_{name}": grad for name, grad in zip("qkv", grads, strict=True)
    }


@either_device
@pytest.mark.parametrize("slopes_shape", [(HEADS,), (3, HEADS)], ids=["shared", "per sequence"])
@pytest.mark.parametrize(("theirs", "ours"), OPTIONS, ids=["full", "causal", "window and cap"])
@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (dense, ([150] * 3, [200] * 3)),
        (dense, ([200] * 3, [90] * 3)),
        (packed, ([150, 1, 70], [200, 33, 20])),
    ],
    ids=["more keys", "more queries", "packed"],
)
def test_results_are_as_accurate_as_plain_attentions(
    function, lengths, theirs, ours, slopes_shape, device
):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, grad_out = torch.randn(2, sum(lengths[0]), HEADS, HEAD_DIM, dtype=dtype, device=device)
    k, v = torch.randn(2, sum(lengths[1]), 2, HEAD_DIM, dtype=dtype, device=device)
    slopes = torch.rand(slopes_shape, device=device) * 0.3

    got = results(
        lambda x: function(x, *lengths, alibi_slopes=slopes, **theirs), (q, k, v), grad_out
    )
    stock, exact = (
        results(lambda x: plain(x, *lengths, slopes, ours), inputs, grad_out)
        for inputs in ((q, k, v), (q.double(), k.double(), v.double()))
    )
    for name, expected in exact.items():
        error, stock_error = ((each[name] - expected).norm() for each in (got, stock))
        assert error <= allowed_ratio(name) * stock_error, name
    assert_counted(device, 1, 1)


@either_device
def test_lse_is_that_of_the_distances_under_causal_too(device):
    """FlashAttention's kernels add slope * key there, which moves each row by a constant."""
    q, k = (torch.zeros(1, n, 1, 16, device=device) for n in (2, 3))
    slopes = torch.tensor([math.log(2)], device=device)
    _, lse, _ = flash_attn.flash_attn_func(
        q, k, k, causal=True, alibi_slopes=slopes, return_attn_probs=True
    )
    torch.testing.assert_close(lse.exp().cpu(), torch.tensor([[[1 / 2 + 1, 1 / 4 + 1 / 2 + 1]]]))


@pytest.mark.parametrize("function", [dense, packed])
@pytest.mark.parametrize("shape", [(HEADS + 1,), (3, HEADS), (2, HEADS, 1)], ids=str)
def test_slopes_of_another_shape_are_refused(shape, function):
    with pytest.raises(ValueError, match="alibi_slopes"):
        function(torch.ones(3, 10, HEADS, 8), [5, 5], [5, 5], alibi_slopes=torch.ones(shape))


@pytest.mark.gpu
def test_memory_is_linear():
    qkv = torch.randn(1, 2**15, 3, HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")
    qkv.requires_grad_()

    def peak(slopes):
        def run():
            out = flash_attn.flash_attn_qkvpacked_func(qkv, causal=True, alibi_slopes=slopes)
            torch.autograd.grad(out, qkv, out.detach())

        return peak_bytes(run)

    # One bit for each score of one head would be 2.7 times `qkv`.
    assert peak(torch.rand(HEADS, device="cuda")) < peak(None) + qkv.nbytes
