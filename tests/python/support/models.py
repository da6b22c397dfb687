"""Small models of other libraries, with random weights, and a padded batch for each.

Each function returns a model and its keyword arguments, on the CPU.
"""

import pytest
import torch

VOCABULARY = 256
IGNORED = -100
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    **TOKEN_IDS,
}
ENCODER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}


def from_transformers(model, config, **settings):
    import transformers

    config = getattr(transformers, config)(**settings, attn_implementation="sdpa")
    return getattr(transformers, model)(config)


def padded_text(lengths=(150, 97, 20), left=False):
    visible = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    if left:
        visible = visible.flip(-1)
    tokens = torch.randint(3, VOCABULARY, visible.shape) * visible
    # The first token would be predicted from padding, whose output differs between backends.
    labels = tokens.where(visible & (visible.cumsum(dim=-1) > 1), IGNORED)
    return {"input_ids": tokens, "attention_mask": visible.long(), "labels": labels}


def llama():
    return from_transformers("LlamaForCausalLM", "LlamaConfig", **DECODER), padded_text(left=True)


def qwen2():
    settings = DECODER | {"hidden_size": 240, "num_attention_heads": 6}
    return from_transformers("Qwen2ForCausalLM", "Qwen2Config", **settings), padded_text(left=True)


def gemma2():
    model = from_transformers(
        "Gemma2ForCausalLM", "Gemma2Config", **DECODER, head_dim=128, sliding_window=48
    )
    return model, padded_text(left=True)


def gemma4():
    """Its last layer has a head dim of 512."""
    sizes = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
    model = from_transformers(
        "Gemma4ForCausalLM", "Gemma4TextConfig", **DECODER, **sizes, sliding_window=48
    )
    return model, padded_text(left=True)


def gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 2, "n_head": 2}
    model = from_transformers("GPT2LMHeadModel", "GPT2Config", **sizes, **TOKEN_IDS)
    return model, padded_text(left=True)


def bert():
    sizes = ENCODER | {"vocab_size": VOCABULARY, "num_attention_heads": 4}
    return from_transformers("BertForMaskedLM", "BertConfig", **sizes), padded_text()


def decoder_text():
    target = padded_text(lengths=(70, 33, 12))
    return {"labels": target["labels"], "decoder_attention_mask": target["attention_mask"]}


def t5():
    model = from_transformers(
        "T5ForConditionalGeneration",
        "T5Config",
        vocab_size=VOCABULARY,
        d_model=128,
        d_ff=128,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
    )
    return model, padded_text() | decoder_text()


def vit():
    sizes = ENCODER | {"num_attention_heads": 2, "image_size": 56, "patch_size": 4}
    model = from_transformers("ViTForImageClassification", "ViTConfig", **sizes, num_labels=10)
    return model, {"pixel_values": torch.randn(8, 3, 56, 56), "labels": torch.arange(8)}


def whisper():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
    model = from_transformers(
        "WhisperForConditionalGeneration",
        "WhisperConfig",
        vocab_size=VOCABULARY,
        d_model=128,
        max_source_positions=150,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{half}_{name}": sizes[name] for half in ("encoder", "decoder") for name in sizes},
        **TOKEN_IDS,
    )
    return model, {"input_features": torch.randn(3, 80, 300), **decoder_text()}


def mllama():
    vision = {
        "hidden_size": 160,
        "attention_heads": 2,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 320,
        "image_size": 28,
        "patch_size": 4,
        "supported_aspect_ratios": [[1, 1], [1, 2], [2, 2]],
    }
    model = from_transformers(
        "MllamaForConditionalGeneration",
        "MllamaConfig",
        vision_config=vision,
        text_config=DECODER | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        image_token_index=VOCABULARY,
    )
    for name, parameter in model.named_parameters():
        if parameter.numel() == 1 and "gate" in name:
            torch.nn.init.ones_(parameter)  # They start closed, so attention would not matter.

    tiles = (torch.arange(4) < torch.tensor([4, 2, 1])[:, None, None]).long()
    after_the_image = (torch.arange(150) >= 10)[:, None, None]
    return model, padded_text(left=True) | {
        "pixel_values": torch.randn(3, 1, 4, 3, 28, 28),
        "aspect_ratio_ids": torch.tensor([[3], [2], [1]]),
        "aspect_ratio_mask": tiles,
        "cross_attention_mask": tiles[:, None] * after_the_image,
    }


def lora():
    peft = pytest.importorskip("peft")
    model, batch = llama()
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(model, config), batch


class WithLoss(torch.nn.Module):
    """Gives a model the interface of those in transformers."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, labels, **batch):
        logits = self.call(self.model, **batch).flatten(0, -2)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels.flatten())}


def timm_vit():
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=56, patch_size=4)
    batch = {"images": torch.randn(8, 3, 56, 56), "labels": torch.arange(8)}
    return WithLoss(model, lambda model, images: model(images)), batch


def multihead_attention():
    def call(model, x, is_padding):
        is_future = torch.ones(150, 150, dtype=torch.bool, device=x.device).triu(diagonal=1)
        masks = {"key_padding_mask": is_padding, "attn_mask": is_future}
        x = x + model(x, x, x, need_weights=False, **masks)[0]
        return model(x[:, :40], x, x, need_weights=False, key_padding_mask=is_padding)[0]

    text = padded_text()
    return WithLoss(torch.nn.MultiheadAttention(VOCABULARY, 4, 0.1, batch_first=True), call), {
        "x": torch.randn(3, 150, VOCABULARY),
        "is_padding": text["attention_mask"] == 0,
        "labels": text["labels"][:, :40],
    }


GENERATIVE = (llama, qwen2, gemma2, gemma4, gpt2, t5, whisper, mllama, lora)
MODELS = (*GENERATIVE, bert, vit, timm_vit, multihead_attention)
