"""The FLOPs of whole models, against FlopCounterMode, formulas and published figures."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import models
import tilewave
from flop_counts import Counts, alike, cpu_and_meta, in_phase, measure

BATCH, TOKENS, WIDTH, LAYERS, HEADS = 2, 24, 32, 2, 4
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
# transformers would search the tokens for padding, which it cannot do on meta.
TEXT = {"vocab_size": models.VOCABULARY, **models.TOKEN_IDS, "pad_token_id": None}


def attention(sequences, q_len, kv_len, width, causal=False):
    """The forward: every pair takes a score and a weighted value, over all heads' width."""
    pairs = torch.ones(q_len, kv_len, dtype=torch.bool)
    return 2 * 2 * width * sequences * int((pairs.tril() if causal else pairs).count_nonzero())


def rotary_angles(tokens, head_dim):
    """Some releases of transformers multiply positions by frequencies as matrices, once and with no
    gradient. Others do it elementwise, which counts for nothing."""
    with FlopCounterMode(display=False) as counter:
        llama().model.rotary_emb(torch.ones(1), torch.arange(2)[None])
    return 2 * tokens * (head_dim // 2) if counter.get_total_flops() else 0


def text(batch=BATCH, tokens=TOKENS):
    return {"input_ids": torch.randint(3, models.VOCABULARY, (batch, tokens))}


def llama(**settings):
    return models.from_transformers("LlamaForCausalLM", "LlamaConfig", **SIZES | TEXT | settings)


def gpt2():
    sizes = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS}
    return models.from_transformers("GPT2LMHeadModel", "GPT2Config", **sizes, **TEXT)


def bert():
    return models.from_transformers("BertForMaskedLM", "BertConfig", **SIZES, **TEXT)


def vit(**settings):
    return models.from_transformers("ViTForImageClassification", "ViTConfig", **settings)


def small_vit():
    return vit(**SIZES, image_size=(4, 4 * (TOKENS - 1)), patch_size=4)


def logits(model, batch):
    return model(**batch).logits


def flop_counter_mode(model, batch):
    """Without the CPU's fused attention, which only some releases of torch count."""
    fused = "_scaled_dot_product_flash_attention_for_cpu"
    operators = [getattr(torch.ops.aten, name) for name in (fused, f"{fused}_backward")]
    left_out = dict.fromkeys(operators, lambda *_, **__: 0)
    with FlopCounterMode(display=False, custom_mapping=left_out) as mode:
        out = logits(model, batch)
        forward = mode.get_total_flops()
        out.backward(torch.ones_like(out))
    return forward, mode.get_total_flops() - forward


def transformer_case(make, device):
    with torch.device(device):
        images = {"pixel_values": torch.randn(BATCH, 3, 4, 4 * (TOKENS - 1))}
        return make(), images if make is small_vit else text()


every_transformer = pytest.mark.parametrize("make", [llama, gpt2, bert, small_vit])


def dense_and_useful_attention(make):
    causal = make in (llama, gpt2)
    return [LAYERS * attention(BATCH, TOKENS, TOKENS, WIDTH, each) for each in (False, causal)]


@every_transformer
def test_on_meta_flop_counter_mode_only_counts_causal_attention_as_dense(make):
    model, batch = transformer_case(make, "meta")
    forward, backward = flop_counter_mode(model, batch)
    dense, useful = dense_and_useful_attention(make)
    assert measure(logits, model, batch).passes == (
        Counts(forward - (dense - useful), forward, forward),
        Counts(backward - 2 * (dense - useful), backward, backward),
    )


@every_transformer
def test_on_the_cpu_flop_counter_mode_only_misses_fused_attention(make):
    model, batch = transformer_case(make, "cpu")
    model.eval()  # Dropout would take attention off the fused kernel.
    forward, backward = flop_counter_mode(model, batch)
    dense, useful = dense_and_useful_attention(make)
    assert measure(logits, model, batch).passes == (
        Counts(forward + useful, forward + dense, forward + useful),
        Counts(backward + 2 * useful, backward + 2 * dense, backward + 5 * useful // 2),
    )


@every_transformer
def test_flop_counter_mode_agrees_on_unfused_attention(make):
    model, batch = transformer_case(make, "cpu")
    model.set_attn_implementation("eager")
    assert measure(logits, model, batch).passes == tuple(
        map(alike, flop_counter_mode(model, batch))
    )


def one_image():
    return {"pixel_values": torch.empty(1, 3, 224, 224, device="meta")}


def test_resnet_50_is_4_09_g_multiply_adds_as_in_flop_counter_mode():
    import transformers

    with torch.device("meta"):
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        )
    model.eval()
    reading = measure(logits, model, one_image())
    stem = 2 * 112 * 112 * 64 * 3 * 7 * 7  # The image needs no gradient.
    assert round(reading.forward.useful / 2e9, 2) == 4.09
    assert reading.backward == alike(2 * reading.forward.useful - stem)
    assert reading.passes == tuple(map(alike, flop_counter_mode(model, one_image())))


def test_vit_b_16_is_17_6_g_multiply_adds():
    with torch.device("meta"):
        model = vit(num_labels=1000)
    patches = 2 * 196 * 768 * 3 * 16 * 16
    layer = 2 * 197 * (4 * 768 * 768 + 2 * 768 * 3072) + attention(1, 197, 197, 768)
    forward = patches + 12 * layer + 2 * 768 * 1000
    assert round(forward / 2e9, 1) == 17.6
    assert measure(logits, model, one_image()).passes == (
        alike(forward),
        alike(2 * forward - patches),
    )


def test_a_llama_3_8b_step_is_six_times_parameters_times_tokens_plus_attention():
    layers, width, vocabulary, tokens = 32, 4096, 128_256, 8192
    with torch.device("meta"):
        model = llama(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=14_336,
            num_hidden_layers=layers,
            num_attention_heads=32,
            num_key_value_heads=8,
        )
        batch = text(1, tokens)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    assert parameters == 8_030_261_248
    in_products = parameters - vocabulary * width - (2 * layers + 1) * width
    without_attention = 6 * in_products * tokens + rotary_angles(tokens, 128)
    with tilewave.FlopMeter() as meter:
        model(**batch, labels=batch["input_ids"]).loss.backward()
    assert meter.total("conventional") == without_attention + 12 * layers * width * tokens**2
    assert meter.total() == without_attention + 12 * layers * width * sum(range(tokens + 1))


@cpu_and_meta
def test_lora_counts_no_gradients_for_frozen_weights(device):
    peft = pytest.importorskip("peft")
    rank, rows = 4, BATCH * TOKENS
    config = peft.LoraConfig(r=rank, target_modules=["q_proj", "v_proj"])
    with torch.device(device):
        model, batch = peft.get_peft_model(llama(), config), text()
    projection, adapter_half = 2 * rows * WIDTH * WIDTH, 2 * rows * WIDTH * rank
    mlp = 3 * 2 * rows * WIDTH * SIZES["intermediate_size"]
    frozen = LAYERS * (4 * projection + mlp) + 2 * rows * WIDTH * models.VOCABULARY
    trained = LAYERS * (4 * adapter_half + attention(BATCH, TOKENS, TOKENS, WIDTH, causal=True))
    to_frozen_embeddings = 3 * projection + 2 * adapter_half
    reading = measure(logits, model, batch)
    assert reading.forward.useful == frozen + trained + rotary_angles(TOKENS, WIDTH // HEADS)
    assert reading.backward.useful == frozen + 2 * trained - to_frozen_embeddings


IMAGES, TILES = 2, 4
# Each row's images have so many real tiles, and its text so many real tokens.
USED_TILES, USED_TOKENS = (4, 2), (TOKENS, TOKENS - 3)


def checkpointed_mllama(reentrant):
    """Like the Mllama of `models`, but small enough to train for 15 steps."""
    vision = {
        "hidden_size": 16,
        "attention_heads": 2,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 32,
        "image_size": 12,
        "patch_size": 4,
        "supported_aspect_ratios": [[1, 1], [1, 2], [2, 2]],
    }
    layers = {"num_hidden_layers": 3, "cross_attention_layers": [1], "num_key_value_heads": 2}
    model = models.from_transformers(
        "MllamaForConditionalGeneration",
        "MllamaConfig",
        vision_config=vision,
        text_config=SIZES | TEXT | models.TOKEN_IDS | layers,
        image_token_index=models.VOCABULARY,
    )
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    is_tile = (torch.arange(TILES) < torch.tensor(USED_TILES)[:, None, None]).expand(-1, IMAGES, -1)
    batch = text() | {
        "attention_mask": (torch.arange(TOKENS) < torch.tensor(USED_TOKENS)[:, None]).long(),
        "pixel_values": torch.randn(BATCH, IMAGES, TILES, 3, 12, 12),
        "aspect_ratio_ids": torch.full((BATCH, IMAGES), 3),
        "aspect_ratio_mask": is_tile.long(),
        "cross_attention_mask": is_tile[:, None].expand(-1, TOKENS, -1, -1).long(),
    }
    return model.train(), batch | {"labels": batch["input_ids"], "use_cache": False}


def mllama_phases(config, reentrant):
    vision, decoder = config.vision_config, config.text_config
    images, rows, width = BATCH * IMAGES, BATCH * TOKENS, decoder.hidden_size

    patches = (vision.image_size // vision.patch_size) ** 2
    embedding = 2 * images * TILES * patches * vision.hidden_size * 3 * vision.patch_size**2
    padded = TILES * 8 * math.ceil((patches + 1) / 8)  # With a class token for each tile.
    vision_layers = vision.num_hidden_layers + vision.num_global_layers
    vision_weights = vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
    vision_products = vision_layers * 2 * images * padded * vision_weights
    vision_attention = vision_layers * attention(images, padded, padded, vision.hidden_size)
    image_tokens = IMAGES * TILES * (patches + 1)
    projector = 2 * BATCH * image_tokens * vision.vision_output_dim * width

    head_dim = width // decoder.num_attention_heads
    cross_layers = len(decoder.cross_attention_layers)
    self_layers = decoder.num_hidden_layers - cross_layers
    mlp_matrix = 2 * rows * width * decoder.intermediate_size
    key_rows = self_layers * rows + cross_layers * BATCH * image_tokens
    text_products = decoder.num_hidden_layers * (2 * 2 * rows * width * width + 3 * mlp_matrix)
    text_products += 2 * 2 * key_rows * width * decoder.num_key_value_heads * head_dim
    # Padding sees real patches, and they see it. Only two of padding do not see each other.
    hidden = sum(IMAGES * (padded - tiles * (patches + 1)) ** 2 for tiles in USED_TILES)
    seen_in_vision = vision_attention - vision_layers * attention(1, hidden, 1, vision.hidden_size)
    pairs = self_layers * sum(n * (n + 1) // 2 + (TOKENS - n) * n for n in USED_TOKENS)
    pairs += cross_layers * TOKENS * IMAGES * sum(USED_TILES) * (patches + 1)
    seen_in_text = attention(1, pairs, 1, width)
    text_attention = self_layers * attention(BATCH, TOKENS, TOKENS, width)
    text_attention += cross_layers * attention(BATCH, TOKENS, image_tokens, width)
    head = 2 * rows * width * decoder.vocab_size

    products = vision_products + projector + text_products + head
    useful = products + seen_in_vision + seen_in_text
    dense = products + vision_attention + text_attention
    tile_mask = 2 * images * padded * padded  # transformers forms it as a column times a row.
    once = embedding + tile_mask + rotary_angles(TOKENS, head_dim)
    scores_again = (vision_attention + text_attention) // 2
    # Only text layers are checkpointed. The non-reentrant kind stops once it has all that the
    # backward needs, which is before a layer's last product unless a gate follows that.
    recompute = text_products + text_attention - (0 if reentrant else self_layers * mlp_matrix)
    return {
        "forward": Counts(once + useful, once + dense, once + dense),
        "backward": Counts(
            embedding + 2 * useful, embedding + 2 * dense, embedding + 2 * dense + scores_again
        ),
        "recompute": Counts(executed=recompute),
    }


@pytest.mark.filterwarnings("ignore:`hidden_state` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_padded_mllama_equals_its_formula_after_1_step_and_after_15(reentrant):
    model, batch = checkpointed_mllama(reentrant)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    reports = {}
    with tilewave.FlopMeter(model) as meter:
        for step in range(1, 16):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            meter.step()
            if step in (1, 15):
                reports[step] = meter.to_dict()

    expected = mllama_phases(model.config, reentrant)
    per_step = Counts(*map(sum, zip(*expected.values(), strict=True)))
    for steps, report in reports.items():
        figures = report["per_step"]
        assert (report["steps"], report["uncounted"], report["bounds"]) == (steps, {}, {})
        assert {phase: in_phase(figures, phase) for phase in figures["by_phase"]} == expected
        assert Counts(*(figures[count] for count in Counts._fields)) == per_step
    assert meter.total() == 15 * per_step.useful
