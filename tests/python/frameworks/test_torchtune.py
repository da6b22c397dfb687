"""torchtune's Llama 3 with LoRA under `enable()`: SDPA, or FlexAttention when it is packed."""

import pytest
import torch

import stock

pytest.importorskip("torchtune")

from torchtune.models.llama3 import lora_llama3
from torchtune.modules.attention_utils import packed_block_causal_mask
from torchtune.modules.peft import get_adapter_params, set_trainable_params
from torchtune.training import compile_model

LAYERS, VOCABULARY = 2, 512


def lora_model(dtype, device):
    torch.manual_seed(0)
    model = lora_llama3(
        ["q_proj", "k_proj", "v_proj", "output_proj"],
        vocab_size=VOCABULARY,
        num_layers=LAYERS,
        num_heads=4,
        num_kv_heads=2,
        embed_dim=256,
        max_seq_len=512,
        lora_rank=8,
        lora_alpha=16,
    )
    adapters = get_adapter_params(model)
    set_trainable_params(model, adapters)
    for parameter in adapters.values():  # Half start at 0, which leaves the others no gradient.
        torch.nn.init.normal_(parameter, std=0.05)
    return stock.round_parameters(model, dtype).to(device)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("batch", "mode", "device"),
    [
        ("unpacked", "eager", "cpu"),
        pytest.param("unpacked", "eager", "cuda", marks=pytest.mark.gpu),
        pytest.param("packed", "eager", "cuda", marks=pytest.mark.gpu),
        pytest.param("packed", "compiled", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_lora_has_stocks_loss_and_gradients(batch, mode, device):
    model, positions = lora_model(torch.bfloat16, device), stock.positions(device)
    tokens = torch.randint(VOCABULARY, positions.shape, device=device)
    inputs = spelt_out = {}
    if batch == "packed":
        mask = packed_block_causal_mask([torch.tensor(row) for row in stock.ROWS])
        inputs = {"input_pos": positions, "mask": mask}
        spelt_out = inputs | {"mask": stock.document_mask(device)}

    def step(model, inputs):
        return stock.language_step(model, model(tokens, **inputs), tokens)

    with stock.uncompiled():
        theirs, exact = step(model, inputs), step(lora_model(torch.float32, device), spelt_out)
    if mode == "compiled":
        compile_model(model, verbose=False)
    with stock.every_call_served(device, LAYERS, LAYERS):
        ours = step(model, inputs)
    stock.assert_as_accurate(ours, theirs, exact)
