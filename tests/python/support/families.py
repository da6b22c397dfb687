"""A tiny model of any causal family of `transformers`, and one training step of it."""

import contextlib
import warnings

import pytest
import torch

VOCABULARY = 131
_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim"), 64),
    **dict.fromkeys(("embedding_size", "word_embed_proj_dim", "lru_width"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "decoder_ffn_dim", "n_inner", "dff"), 96),
    **dict.fromkeys(("intermediate_size_mlp", "ffn_hidden_size", "encoder_ffn_dim"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("shared_intermediate_size", "expert_ffn_hidden_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "encoder_layers", "num_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "decoder_attention_heads", "attention_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "num_heads"), 4),
    # Every token goes to all experts, so that no rounding can change its route.
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 2),
    **dict.fromkeys(("num_experts_per_tok", "moe_num_experts", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input"), 16),
    **dict.fromkeys(("head_dim", "v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim"), 16),
    **dict.fromkeys(("rotary_dim", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("mamba_d_state", "state_size", "mamba_chunk_size", "chunk_size"), 16),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    "global_head_dim": 32,
    "num_key_value_heads": 2,
    "mamba_n_heads": 4,
    "max_position_embeddings": 128,
}
_GEMMA3N = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
# What the families whose sizes depend on one another need besides.
_CHANGES = {
    "cpmant": {"dim_ff": 96, "dim_head": 16},
    "dots1": {"n_shared_experts": 1},
    "gemma3n": _GEMMA3N,
    "gemma3n_text": _GEMMA3N,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kimi_linear": {"linear_head_dim": 16, "linear_num_heads": 4, "num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "roc_bert": {"shape_vocab_size": 16, "pronunciation_vocab_size": 16},
    "xlnet": {"d_head": 16, "d_inner": 96},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"]},
    "zamba2": {"layers_block_type": ["hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}
_MAX_PARAMETERS = 3_000_000


def causal_families():
    auto = pytest.importorskip("transformers.models.auto.modeling_auto")
    return list(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _config(family, changes):
    import transformers

    default = transformers.AutoConfig.for_model(family).get_text_config()
    sizes = {}
    for name, size in _SIZES.items():
        with contextlib.suppress(Exception):
            is_derived = isinstance(getattr(type(default), name, None), property)
            if hasattr(default, name) and not is_derived:
                sizes[name] = size
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return type(default)(**sizes | _CHANGES.get(family, {}) | changes)


def tiny_model(family, **changes):
    """In float32 and without dropout, with weights that bfloat16 holds exactly."""
    transformers = pytest.importorskip("transformers")

    def build():
        config = _config(family, changes)
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.device("meta"):
            if sum(p.numel() for p in build().parameters()) > _MAX_PARAMETERS:
                raise MemoryError(f"{family} is not tiny")
        torch.manual_seed(0)
        model = build()
    for parameter in model.parameters():
        # Weights of norms start at 0 or 1, which would hide a wrong use of them.
        noise = torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.03)
        parameter.data = (parameter.data + noise).bfloat16().float()
    return model.eval()


def in_bfloat16(model):
    """As `from_pretrained` would load it: rotary frequencies stay in float32."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and "inv_freq" not in name:
            tensor.data = tensor.data.bfloat16()
    return model


def batch(device, rows=4, length=48, padded=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=generator).to(device)
    inputs = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    if padded:
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][0, -9:] = inputs["attention_mask"][1, :7] = 0
        inputs["labels"][inputs["attention_mask"] == 0] = -100
    return inputs


def step(model, inputs, autocast=False):
    """The loss, and each parameter's gradient by name."""
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = model(**inputs).loss
    loss.backward()
    grads = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach()} | grads
