"""Vision towers, sparse attention, and the keywords that models give their attention function."""

import subprocess
import sys
import warnings

import pytest
import torch

import tilewave
from checks import assert_counted, either_device
from decoders import assert_close_in_float32, decoder, gradients, new_model, on, plain_text

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")


def qwen_vl(implementation):
    text = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [4, 6, 6]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {
        "out_hidden_size": 64,
        "patch_size": 2,
        "window_size": 8,
        "fullatt_block_indexes": [1],
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"initializer_range": 0.1},
        vision_config=vision | {"initializer_range": 0.1},
        image_token_id=2,
    )
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageTextToText
    return auto.from_config(config, attn_implementation=implementation)


def two_images():
    grids = torch.tensor([[1, 8, 8], [1, 4, 10]])
    tokens = torch.tensor([[5, *[2] * 16, 6, *[2] * 10, 7, 8]])
    batch = {"input_ids": tokens, "labels": tokens, "mm_token_type_ids": (tokens == 2).int()}
    return batch | {"pixel_values": torch.randn(104, 24), "image_grid_thw": grids}


@either_device
@pytest.mark.filterwarnings("error:tilewave")
@pytest.mark.parametrize("implementation", ["tilewave", "flash_attention_2"])
@pytest.mark.parametrize("is_set_later", [False, True], ids=["built", "set"])
def test_a_vision_tower_makes_one_call_in_each_layer(is_set_later, implementation, device):
    batch, results = on(device, two_images()), []
    with tilewave.enable(), torch.backends.cudnn.flags(enabled=False):  # It would use TF32.
        model = qwen_vl("sdpa" if is_set_later else implementation)
        if is_set_later:
            model.set_attn_implementation(implementation)
        for each in (model.to(device), qwen_vl("eager").to(device)):
            grads = gradients(each, each(**batch).loss).values()
            results.append({"gradients": torch.cat([grad.flatten() for grad in grads])})
    assert_counted(device, 3, 3)
    assert_close_in_float32(*results)


WITHOUT_MASKS = """
import sys, torch, tilewave
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedConfig, PreTrainedModel

class Tower(PreTrainedModel):
    _supports_flash_attn = is_causal = True

assert "transformers.masking_utils" not in sys.modules
tilewave.enable()
for name in ("flash_attention_2", "tilewave"):
    model = Tower(PreTrainedConfig(attn_implementation=name))
    ALL_ATTENTION_FUNCTIONS[name](model, *torch.ones(3, 1, 2, 4, 8), None)
assert tilewave.stats()["reasons"] == {"device cpu": 2}
"""


def test_a_model_that_imports_no_masks_is_served(tmp_path):
    (tmp_path / "tower.py").write_text(WITHOUT_MASKS)
    subprocess.run([sys.executable, tmp_path / "tower.py"], check=True, timeout=300)


def sparse_model(implementation):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    sizes |= {"q_lora_rank": 16, "kv_lora_rank": 16, "index_topk": 5, "index_n_heads": 8}
    config = transformers.AutoConfig.for_model("deepseek_v32", **sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)


@either_device
@pytest.mark.usefixtures("lenient")
@pytest.mark.skipif(
    not hasattr(masking, "build_attention_mask_from_topk"), reason="Its mask selects no keys"
)
def test_sparse_attention_with_a_whole_mask(device):
    tokens = torch.randint(64, (2, 30), device=device)
    mask = torch.arange(30, device=device) < torch.tensor([[30], [21]], device=device)
    models = (sparse_model(each).to(device) for each in ("tilewave", "eager"))
    assert_close_in_float32(*({"logits": each(tokens, mask).logits[mask]} for each in models))
    assert sum(tilewave.stats()[group]["forward"] for group in ("served", "handed_back")) == 1


@pytest.mark.skipif(hasattr(masking, "build_attention_mask_from_topk"), reason="Its mask is whole")
@pytest.mark.parametrize("mask", [None, torch.zeros(1, 1, 30, 30)], ids=["no mask", "the user's"])
def test_sparse_attention_that_the_mask_does_not_hold_is_refused(mask):
    with pytest.raises(NotImplementedError, match="`indices`"):
        sparse_model("tilewave")(torch.randint(64, (1, 30)), mask)


every_route = pytest.mark.parametrize("implementation", ["tilewave", "flash_attention_2"])


@every_route
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_an_unknown_keyword_warns(is_compiled, implementation):
    with tilewave.enable():
        model = decoder("mistral", implementation=implementation)
        model = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
        with pytest.warns(UserWarning, match="`slopes` that MistralAttention gives"):
            model(**plain_text(), slopes=torch.ones(8))


@every_route
def test_a_keyword_that_eager_attention_reads_is_refused(implementation, monkeypatch):
    def eager_attention_forward(module, query, key, value, mask, decay=None, **kwargs):
        return kwargs.get("gate")

    file = sys.modules[type(new_model("mistral")).__module__]
    monkeypatch.setattr(file, "eager_attention_forward", eager_attention_forward)
    for name in ("decay", "gate"):
        with tilewave.enable(), pytest.raises(NotImplementedError, match=f"`{name}`"):
            decoder("mistral", implementation=implementation)(**plain_text(), **{name: 0.5})


@every_route
def test_the_keywords_of_trainers_pass_in_silence(implementation):
    batch = plain_text()
    extras = {"num_items_in_batch": torch.tensor(9), "shift_labels": batch["labels"], "unset": None}
    extras |= {"output_hidden_states": True, "return_dict": True, "return_token_accuracy": True}
    extras |= {"seq_idx": torch.zeros(2, 140), "token_type_ids": torch.zeros(2, 140)}
    with tilewave.enable(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tilewave")
        model = decoder("mistral", implementation=implementation)
        assert torch.equal(model(**batch, **extras).logits, model(**batch).logits)
