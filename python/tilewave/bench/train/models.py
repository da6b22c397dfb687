"""Unchanged `transformers` models with random weights, made on their device in their dtype."""

from types import ModuleType
from typing import Any

import torch

from tilewave._commands.terminal import import_optional
from tilewave.bench.train.jobs import Job

_LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}
_QWEN3 = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
_QWEN3_MOE = _QWEN3 | {
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_GEMMA3 = {
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}
_TINY_TOKENS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TINY_LLAMA = _TINY_TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_TINY_QWEN3 = _TINY_LLAMA | {"head_dim": 16}
# Every token goes to both experts, so that no rounding can change its route.
_TINY_MOE = _TINY_QWEN3 | {"moe_intermediate_size": 32, "num_experts": 2, "num_experts_per_tok": 2}
_TINY_GEMMA3 = _TINY_QWEN3 | {"sliding_window": 16, "sliding_window_pattern": 2}
_TINY_VISION = {"hidden_size": 32, "intermediate_size": 32, "attention_heads": 2, "image_size": 28}
_ROPE_3 = {"rope_type": "default", "rope_theta": 500000.0}
_ROPE_3_1 = _ROPE_3 | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_TAPPED_VISION_LAYERS = 5


def build_model(job: Job, device: torch.device) -> Any:
    """The job's model, in training mode. Every call gives the same weights."""
    transformers = import_optional("transformers", "the benchmark")
    peft = import_optional("peft", "it") if job.lora else None
    factory = transformers.AutoModelForCausalLM
    if job.model == "GPT-2":
        config = _gpt2_config(job, transformers)
    elif job.model == "Qwen3-1.7B":
        config = transformers.Qwen3Config(**_settings(job, _QWEN3, _TINY_QWEN3))
    elif job.model == "Qwen3-30B-A3B":
        config = transformers.Qwen3MoeConfig(**_settings(job, _QWEN3_MOE, _TINY_MOE))
    elif job.model == "Gemma-3-1B":
        config = transformers.Gemma3TextConfig(**_settings(job, _GEMMA3, _TINY_GEMMA3))
    elif job.model == "Llama-3.2-11B-Vision":
        config, factory = (
            _vision_config(job, transformers),
            transformers.AutoModelForImageTextToText,
        )
    else:
        config = transformers.LlamaConfig(**_llama_settings(job))

    torch.manual_seed(0)
    with device:
        model = factory.from_config(config, dtype=job.dtype, attn_implementation="sdpa")
    model.loss_type = "ForCausalLM"  # What it would fall back to for GPT-2, with a warning.
    for name, parameter in model.named_parameters():
        # Closed gates would send zeros through attention's backward, and zeros run faster.
        if parameter.numel() == 1 and "gate" in name:
            torch.nn.init.ones_(parameter)
    if peft is not None:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    return model.train()


def _settings(job: Job, full: dict[str, Any], tiny: dict[str, Any]) -> dict[str, Any]:
    return full | (tiny if job.tiny else {}) | {"num_hidden_layers": job.layers, "use_cache": False}


def _llama_settings(job: Job) -> dict[str, Any]:
    is_first = job.model == "Llama-3-8B"
    return _settings(job, _LLAMA, _TINY_LLAMA) | {
        "max_position_embeddings": 8192 if is_first else 131072,
        "rope_parameters": dict(_ROPE_3 if is_first else _ROPE_3_1),
    }


def _gpt2_config(job: Job, transformers: ModuleType) -> Any:
    return transformers.GPT2Config(
        **(_TINY_TOKENS | {"n_embd": 32, "n_head": 2} if job.tiny else {}),
        # Without dropout, as it is pretrained today, every contender computes the same gradients.
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        n_layer=job.layers,
        n_positions=job.length,
        use_cache=False,
    )


def _vision_config(job: Job, transformers: ModuleType) -> Any:
    """Cut in proportion: the whole has 40 text layers, of which 8 cross, and 32 + 8 for images."""
    global_layers = max(1, job.layers // 5)
    local_layers = job.layers - global_layers
    tapped = list(range(local_layers))[-_TAPPED_VISION_LAYERS:]
    vision = _TINY_VISION if job.tiny else {"hidden_size": 1280, "image_size": 560}
    text = _llama_settings(job)
    return transformers.MllamaConfig(
        vision_config={
            **vision,
            "num_hidden_layers": local_layers,
            "num_global_layers": global_layers,
            "intermediate_layers_indices": tapped,
            "vision_output_dim": vision["hidden_size"] * (1 + len(tapped)),
        },
        text_config=text | {"cross_attention_layers": list(range(3, job.layers, 5)) or [1]},
        image_token_index=text["vocab_size"],
    )
