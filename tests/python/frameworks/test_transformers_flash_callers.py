"""Models with flash layers of their own, under "flash_attention_2" and `tilewave.enable()`."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

import mock_flash
import tilewave
from checks import assert_counted, either_device
from decoders import assert_close_in_float32
from tilewave._transformers import flash_callers, flash_names

transformers = pytest.importorskip("transformers")

FA2 = "flash_attention_2"
SIZES = {"hidden_size": 64, "num_layers": 2, "num_heads": 2}
BARK = SIZES | {"input_vocab_size": 50, "output_vocab_size": 50}
LAYERS = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
MODELS = {
    "GPTNeoModel": SIZES
    | {"vocab_size": 50, "attention_types": [[["global", "local"], 1]], "window_size": 16},
    "GPTJModel": LAYERS | {"rotary_dim": 8},
    "FalconModel": LAYERS,
    "BarkFineModel": BARK,
}


@pytest.fixture(autouse=True)
def _enabled(_fresh_state, monkeypatch):
    """With no package, whatever is installed."""
    monkeypatch.setattr(transformers.utils, "is_flash_attn_2_available", lambda: False)
    flash_names._finds_package.cache_clear()
    with tilewave.enable():
        yield
    flash_names._finds_package.cache_clear()


def build(name, implementation, device="cpu"):
    kind = getattr(transformers, name)
    config = kind.config_class(**MODELS[name], attn_implementation=implementation)
    torch.manual_seed(0)
    return kind(config).to(device).eval()


def results_of(model, is_padded):
    torch.manual_seed(1)
    is_token = (torch.arange(40) < torch.tensor([[40], [23 if is_padded else 40]])).to(model.device)
    if "Bark" in type(model).__name__:
        inputs = {"codebook_idx": 7, "input_ids": torch.randint(50, (2, 40, 8)).to(model.device)}
    else:
        inputs = {"input_ids": torch.randint(50, (2, 40)).to(model.device)}
    out = model(**inputs, attention_mask=is_token.long())[0][is_token]
    model.zero_grad()
    out.backward(torch.randn(out.shape).to(out))
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    # Adding one number to each key's score changes nothing, so such a bias has only rounding.
    return {"out": out.detach()} | {name: g for name, g in grads.items() if g.dim() > 1}


@either_device
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_results_are_those_of_eager_attention(name, is_padded, device):
    results = results_of(build(name, FA2, device), is_padded)
    assert_counted(device, 2, 2)
    assert_close_in_float32(results, results_of(build(name, "eager", device), is_padded))


@either_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["GPTNeoModel", "BarkFineModel"])
def test_one_graph(name, device, monkeypatch):
    # GPT-Neo logs that its inputs are float32, which would break the graph.
    quiet = SimpleNamespace(warning_once=lambda _: None)
    monkeypatch.setattr("transformers.models.gpt_neo.modeling_gpt_neo.logger", quiet)
    model = build(name, FA2, device)
    model.compile(fullgraph=True, backend="aot_eager")
    results = results_of(model, is_padded=True)
    assert_close_in_float32(results, results_of(build(name, "eager", device), is_padded=True))


@either_device
@pytest.mark.parametrize("name", ["GPTNeoModel", "GPTJModel", "FalconModel"])
def test_packed_documents_are_kept_apart(name, device):
    model, tokens = build(name, FA2, device), torch.randint(50, (1, 50), device=device)
    positions = torch.cat([torch.arange(20), torch.arange(30)]).to(device)[None]
    alone = model(tokens[:, 20:])[0]
    assert_close_in_float32({0: model(tokens, position_ids=positions)[0][:, 20:]}, {0: alone})


def test_an_unpickled_model_is_served(python, tmp_path):
    torch.save([build("GPTNeoModel", each) for each in (FA2, "eager")], tmp_path / "models.pt")
    script = """
import torch, tilewave
tilewave.enable()
models = torch.load("models.pt", weights_only=False)
torch.testing.assert_close(*(model(torch.arange(40)[None])[0] for model in models))
print(tilewave.stats()["handed_back"]["forward"])
"""
    done = python("-c", script)
    assert done.stdout == "2\n", done.stderr


def test_an_installed_package_gets_what_the_kernels_do_not_take(monkeypatch):
    mock_flash.install(monkeypatch)
    with tilewave.disable():
        model, eager = build("GPTNeoModel", FA2), build("GPTNeoModel", "eager")
    assert_close_in_float32(*(results_of(each, is_padded=False) for each in (model, eager)))
    assert len(mock_flash.calls) == 2
    with tilewave.disable():
        results_of(model, is_padded=False)
    assert len(mock_flash.calls) == 4
    assert_counted("cpu", 2, 0)


@pytest.mark.parametrize(
    ("source", "is_wrapped"),
    [
        ("class Layer:\n def forward(self): _flash_attention_forward()", True),
        ("class Layer:\n def forward(self): self._flash_attention_forward()", False),
        (
            "def _flash_attention_forward(): ...\n"
            "class Layer:\n def forward(self): _flash_attention_forward()",
            False,
        ),
    ],
    ids=["that of transformers", "a method", "the file's own"],
)
def test_only_the_function_of_transformers_is_replaced(source, is_wrapped, monkeypatch):
    file = ModuleType("modeling")
    monkeypatch.setitem(sys.modules, "modeling", file)
    exec(source, vars(file))
    assert flash_callers.wrap_function_of(file.Layer, lambda _: print) == is_wrapped
    assert (vars(file).get("_flash_attention_forward") is print) == is_wrapped
