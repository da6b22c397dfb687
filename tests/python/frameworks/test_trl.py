"""One step of TRL's `SFTTrainer`, with its default checkpointing, under `enable()`."""

import pytest
import torch

import stock
from checks import either_device

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

LAYERS, VOCABULARY, LENGTHS = 2, 256, (150, 97, 20, 60)


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def step(in_bfloat16, device, folder, **settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=128,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.05,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    )
    texts = [torch.randint(3, VOCABULARY, (n,)).tolist() for n in LENGTHS]
    arguments = trl.SFTConfig(
        folder,
        max_steps=1,
        per_device_train_batch_size=len(LENGTHS),
        max_grad_norm=0,
        bf16=in_bfloat16,
        use_cpu=device == "cpu",
        pad_to_multiple_of=None,
        optim="sgd",
        save_strategy="no",
        report_to="none",
        **settings,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # With more, `Trainer` would use `DataParallel`.
    grads = {}

    class KeepGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            grads.update(stock.gradients(model))

    trainer = trl.SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_dict({"input_ids": texts}),
        processing_class=tokenizer,
        callbacks=[KeepGradients()],
    )
    return {"loss": trainer.train().training_loss} | grads


@either_device
@pytest.mark.parametrize(
    "settings", [{}, {"packing": True, "max_length": 192}], ids=["padded", "packed"]
)
def test_sft_has_stocks_loss_and_gradients(settings, device, tmp_path):
    theirs, exact = (step(each, device, tmp_path, **settings) for each in (True, False))
    with stock.every_call_served(device, 2 * LAYERS, LAYERS):
        ours = step(True, device, tmp_path, **settings)
    stock.assert_as_accurate(ours, theirs, exact)
