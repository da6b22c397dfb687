"""A stand-in for FlashAttention's packages: plain attention in float64, which records its calls."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

calls = []


def flash_attn_func(
    q, k, v, causal=False, softmax_scale=None, window_size=(-1, -1), softcap=0.0, s_aux=None
):
    calls.append(q.shape)
    groups = q.size(2) // k.size(2)
    keys, values = (x.double().repeat_interleave(groups, dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), keys) * (
        softmax_scale or q.size(3) ** -0.5
    )
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(k.size(1)) - torch.arange(k.size(1) - q.size(1), k.size(1))[:, None]
    left, right = (side if side >= 0 else torch.inf for side in window_size)
    is_hidden = (ahead < -left) | (ahead > (0 if causal else right))
    scores = scores.masked_fill(is_hidden.to(q.device), -torch.inf)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(dim=3)[..., : k.size(1)]
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q=None,
    max_seqlen_k=None,
    causal=False,
    softmax_scale=None,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    lengths = (starts.diff().tolist() for starts in (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k))
    pieces = (x[None].split(each, dim=1) for x, each in zip((q, k, v), lengths, strict=True))
    options = causal, softmax_scale, window_size, softcap, s_aux
    return torch.cat([flash_attn_func(*each, *options)[0] for each in zip(*pieces, strict=True)])


def install(monkeypatch):
    """Has `transformers` find both packages, on any device, until the test ends."""
    from transformers import modeling_flash_attention_utils as flash
    from transformers import utils

    for name in ("flash_attn", "flash_attn.bert_padding", "flash_attn_interface"):
        module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
        module.flash_attn_func, module.flash_attn_with_kvcache = flash_attn_func, flash_attn_func
        module.flash_attn_varlen_func = flash_attn_varlen_func
        module.pad_input, module.unpad_input = flash._pad_input, flash._unpad_input
        monkeypatch.setitem(sys.modules, name, module)
    for version in (2, 3):
        for home in (flash, utils):
            monkeypatch.setattr(home, f"is_flash_attn_{version}_available", lambda **_: True)
        needs = flash.FLASH_ATTENTION_COMPATIBILITY_MATRIX[version]
        monkeypatch.setitem(needs, "general_availability_check", lambda: True)
        monkeypatch.setitem(needs, "supported_devices", ((lambda: True, "cpu"),))
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    calls.clear()
