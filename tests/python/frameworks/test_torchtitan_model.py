"""torchtitan 0.2's debug model, with each of its kinds of attention, under `enable()`."""

from types import SimpleNamespace

import pytest
import torch

import stock

if not pytest.importorskip("torchtitan").__version__.startswith("0.2."):
    pytest.skip("needs torchtitan 0.2", allow_module_level=True)

from torchtitan.config.job_config import Compile
from torchtitan.models.llama3 import Transformer, llama3_args
from torchtitan.models.llama3.infra.parallelize import apply_compile

EOS = 0
FLAVOURS = {
    "sdpa": "debugmodel",
    "varlen": "debugmodel_varlen_attn",
    "flex": "debugmodel_flex_attn",
}


def debug_model(flavour, dtype, device):
    torch.manual_seed(0)
    model = Transformer(llama3_args[FLAVOURS[flavour]])
    with torch.no_grad():
        model.init_weights()
    return stock.round_parameters(model, dtype).to(device)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("flavour", "mode", "device"),
    [
        ("sdpa", "eager", "cpu"),
        *(
            pytest.param(flavour, mode, "cuda", marks=pytest.mark.gpu)
            for flavour in FLAVOURS
            for mode in ("eager", "compiled")
        ),
    ],
)
def test_debug_model_has_stocks_loss_and_gradients(flavour, mode, device):
    model, wide = (
        debug_model(flavour, torch.bfloat16, device),
        debug_model("sdpa", torch.float32, device),
    )
    is_last = stock.positions(device).roll(-1, dims=1) == 0
    tokens = torch.randint(EOS + 1, model.vocab_size, is_last.shape, device=device)
    tokens[is_last] = EOS

    masks, sequences = None, tokens
    with stock.uncompiled():
        if flavour != "sdpa":
            masks = model.get_attention_masks(tokens, SimpleNamespace(eos_id=EOS))
            sequences = stock.documents(tokens)
        exact = stock.language_step(wide, torch.cat([wide(s[None])[0] for s in sequences]), tokens)
        theirs = stock.language_step(model, model(tokens, masks), tokens)

    if mode == "compiled":
        apply_compile(model, Compile(enable=True))
    with stock.every_call_served(device, model.n_layers, model.n_layers):
        ours = stock.language_step(model, model(tokens, masks), tokens)
    stock.assert_as_accurate(ours, theirs, exact)
