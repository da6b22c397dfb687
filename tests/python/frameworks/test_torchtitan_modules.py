"""The attention modules of torchtitan 0.3, the newest that import on torch 2.11, under `enable()`.

The standard is plain attention, since the stock packed module needs FlashAttention-3.
"""

from functools import partial

import pytest
import torch
from torch.nn.attention import current_flash_attention_impl, restore_flash_attention_impl
from torch.nn.attention.flex_attention import and_masks

import stock
from checks import either_device
from reference import plain_attention, window_mask

if not pytest.importorskip("torchtitan").__version__.startswith("0.3."):
    pytest.skip("needs torchtitan 0.3", allow_module_level=True)

from torchtitan.models.common import attention as titan

pytestmark = pytest.mark.usefixtures("fresh_compiler")

ROWS, TOKENS, HEADS, SCALE, WINDOW = len(stock.ROWS), sum(stock.ROWS[0]), 4, 0.1, 50


@pytest.fixture(autouse=True)
def _flash_registry_restored():
    yield
    if current_flash_attention_impl() is not None:
        restore_flash_attention_impl()


def plain(q, k, v, visible, scale, out_transform=None):
    out, lse = plain_attention(
        *(t.transpose(1, 2) for t in (q, k, v)), visible=visible, scale=scale
    )
    out, lse = out.transpose(1, 2), lse.transpose(1, 2)
    return out_transform(out, lse) if out_transform else out


def check(config, masks, visible, device, kv_heads=HEADS, dims=(64, 64), **options):
    q, k, v, grad_out = (
        torch.randn(ROWS, TOKENS, heads, dim, dtype=torch.bfloat16, device=device)
        for heads, dim in zip(
            (HEADS, kv_heads, kv_heads, HEADS), (dims[0], *dims, dims[1]), strict=True
        )
    )

    def run(function, dtype):
        inputs = [t.detach().to(dtype).requires_grad_() for t in (q, k, v)]
        out = function(*inputs, scale=SCALE, **options)
        grads = torch.autograd.grad(out, inputs, grad_out.to(dtype))
        return {"out": out.detach(), **dict(zip("qkv", grads, strict=True))}

    with stock.every_call_served(device, 1, 1):
        module = partial(config.build(), attention_masks=masks, enable_gqa=kv_heads != HEADS)
        ours = run(module, torch.bfloat16)
    reference = partial(plain, visible=visible)
    stock.assert_as_accurate(ours, run(reference, torch.bfloat16), run(reference, torch.float64))


def in_documents(window, device):
    """A window counts the query's own key."""
    near = window_mask(TOKENS, TOKENS, window=(window and window - 1, 0), device=device)
    return stock.document_mask(device)[:, None] & near


def with_sinks(out, lse):
    """As its gpt-oss has them, which sends a gradient through the lse."""
    sinks = torch.arange(HEADS, device=out.device)
    return out * (lse - sinks).sigmoid()[..., None].to(out.dtype)


@either_device
def test_sdpa(device):
    causal = window_mask(TOKENS, TOKENS, causal=True, device=device)
    check(titan.ScaledDotProductAttention.Config(), None, causal, device, kv_heads=2)


@stock.on_gpu
@pytest.mark.parametrize(
    ("window", "dims"), [(None, (64, 64)), (WINDOW, (64, 64)), (None, (192, 128))], ids=str
)
def test_varlen(window, dims, device):
    """Its constructor activates "FA3". torch 2.11's `varlen_attn` lacks `enable_gqa`."""
    config = titan.VarlenAttention.Config(window_size=(window - 1 if window else -1, 0))
    masks = titan.create_varlen_metadata_for_document(stock.positions(device))
    check(config, masks, in_documents(window, device), device, dims=dims)


@stock.on_gpu
@pytest.mark.parametrize(
    ("window", "options"),
    [(None, {}), (WINDOW, {"out_transform": with_sinks}), (None, {"dims": (192, 128)})],
    ids=["documents", "window and sinks", "narrow values"],
)
def test_flex(window, options, device):
    mask_mod = and_masks(
        titan.get_causal_mask_mod(),
        titan.get_efficient_causal_mask_mod_for_packed_document(stock.positions(device)),
        *([titan.get_sliding_window_mask_mod(window)] if window else []),
    )
    with stock.uncompiled():
        masks = titan.create_attention_mask(mask_mod, ROWS, None, TOKENS, TOKENS, device=device)
    visible = in_documents(window, device)
    check(titan.FlexAttention.Config(), masks, visible, device, kv_heads=2, **options)
