"""Models that ask for "flash_attention_2" or "flash_attention_3", under `tilewave.enable()`."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

import mock_flash
import tilewave
from checks import assert_counted, either_device
from decoders import (
    BATCHES,
    assert_close_in_float32,
    decoder,
    every_call_counted,
    every_decoder,
    gradients,
    loss_by_documents,
    on,
    packed_text,
)
from models import padded_text
from tilewave._transformers import flash_names
from waits import Operators, no_waits

transformers = pytest.importorskip("transformers")
flash = pytest.importorskip("transformers.integrations.flash_attention")

FA2, FA3 = NAMES = flash_names.NAMES
every_name = pytest.mark.parametrize("implementation", NAMES)


def with_ones(batch):
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


# FlashAttention reads position ids only in a batch of one row.
KINDS = BATCHES | {
    "packed by positions": lambda: packed_text() | {"use_cache": False},
    "positions and ones": lambda: with_ones(packed_text()),
    "lengths and ones": lambda: with_ones(packed_text(rows=2, with_lengths=True)),
    "one padded row": lambda: {n: x[1:] for n, x in BATCHES["left-padded"]().items()},
}


@pytest.fixture(autouse=True)
def _enabled(_fresh_state, monkeypatch):
    """With no package, whatever is installed."""
    for version in (2, 3):
        monkeypatch.setattr(transformers.utils, f"is_flash_attn_{version}_available", lambda: False)
    monkeypatch.setattr(flash_names, "_only_ours", set())
    flash_names._finds_package.cache_clear()
    with tilewave.enable():
        yield
    flash_names._finds_package.cache_clear()


@pytest.fixture
def package(monkeypatch):
    mock_flash.install(monkeypatch)
    return mock_flash.calls


def results_of(model, loss):
    return {"loss": loss.detach(), **gradients(model, loss)}


def eager_results(name, batch, device="cpu"):
    eager = decoder(name, device, "eager")
    return results_of(eager, loss_by_documents(eager, batch))


@either_device
@every_decoder
@pytest.mark.parametrize("kind", KINDS)
def test_loss_and_gradients(kind, name, device):
    batch, model = on(device, KINDS[kind]()), decoder(name, device, FA2)
    expected = eager_results(name, batch, device)
    with every_call_counted(model, backward=True):
        results = results_of(model, model(**batch).loss)
    assert_close_in_float32(results, expected)


@every_name
def test_every_way_to_name_it_keeps_the_name(implementation, tmp_path):
    auto, plain = transformers.AutoModelForCausalLM, decoder("mistral", implementation="eager")
    plain.save_pretrained(tmp_path)
    for model in (
        auto.from_pretrained(tmp_path, attn_implementation=implementation),
        decoder("mistral", implementation=implementation),
        auto.from_config(plain.config, attn_implementation=implementation),
    ):
        assert model.config._attn_implementation == implementation
        model(torch.ones(1, 5, dtype=torch.long))
    assert_counted("cpu", 6, 0)


@every_name
@pytest.mark.skipif(
    any(map(importlib.util.find_spec, ("flash_attn", "flash_attn_interface", "kernels"))),
    reason="transformers would find a FlashAttention",
)
def test_the_error_of_transformers_stays_where_we_do_not_serve(implementation):
    with tilewave.disable(), pytest.raises(ImportError, match="doesn't seem to be installed"):
        decoder("mistral", implementation=implementation)
    with pytest.raises(ImportError, match="doesn't seem to be installed"):  # It has no such layer.
        transformers.AutoModel.from_config(transformers.GPTNeoConfig(), attn_implementation=FA3)
    with pytest.raises(ValueError, match="does not support Flash Attention"):
        transformers.AutoModel.from_config(
            transformers.BloomConfig(), attn_implementation=implementation
        )
    decoder("mistral", implementation=implementation)
    with pytest.raises(ModuleNotFoundError):
        __import__("flash_attn")


HOLES = torch.tensor([[1, 1, 0, 1, 1, 1, 0, 1, 1], [0, 0, 0, 1, 1, 1, 1, 1, 1]]).bool()
STARTS = {"cu_seq_lens_q": torch.tensor([0, 1, 4]), "cu_seq_lens_k": torch.tensor([0, 6, 9])}
CALLS = {  # The rows, the queries, and the keywords for 9 keys.
    "more keys": (2, 4, {}),
    "holes in a window": (2, 9, {"attention_mask": HOLES, "sliding_window": 3}),
    "a later chunk": (2, 4, {"attention_mask": HOLES, "softcap": 1.0}),
    "decoding": (2, 1, {"attention_mask": HOLES}),
    "decoding in a window": (2, 1, {"attention_mask": HOLES, "sliding_window": 3}),
    "a static cache": (2, 2, {"attention_mask": HOLES[:, :6]}),
    "an encoder": (2, 9, {"attention_mask": HOLES, "is_causal": False, "sliding_window": 2}),
    "sinks": (2, 9, {"attention_mask": HOLES, "s_aux": torch.tensor([0.0, 1, 2, 3])}),
    "two kinds of length": (1, 4, STARTS | {"max_length_q": 3, "max_length_k": 6}),
    "positions": (1, 9, {"position_ids": torch.tensor([[2, 3, 2, 2, 3, 9, 4, 2, 3]])}),
    "positions of two rows": (2, 9, {"position_ids": torch.arange(9).expand(2, 9) % 4}),
}


def layer():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1))
    module.is_causal, module.config = True, SimpleNamespace(_attn_implementation=FA2)
    return module


def attend(*inputs, module=None, **options):
    function = transformers.AttentionInterface()[FA2]
    return function(module or layer(), *inputs, **{"attention_mask": None} | options)[0]


@either_device
@pytest.mark.parametrize("case", CALLS)
def test_a_call_means_what_it_does_to_flash_attention(case, device, monkeypatch):
    rows, queries, options = CALLS[case]
    q = torch.randn(rows, 4, queries, 16, device=device, requires_grad=True)
    k, v = (torch.randn(rows, 2, 9, 16, device=device, requires_grad=True) for _ in "kv")
    options, weights = on(device, options), torch.randn(rows, queries, 4, 16, device=device)

    def results():
        out = attend(q, k, v, **options)
        grads = torch.autograd.grad(out, (q, k, v), weights)
        return dict(zip("oqkv", (out, *grads), strict=True))

    ours = results()
    assert_counted(device, 1, 1)
    mock_flash.install(monkeypatch)
    with tilewave.disable():
        assert_close_in_float32(ours, results())
    assert mock_flash.calls


@pytest.mark.parametrize("queries", [4, 9])
def test_the_pads_of_an_encoder_hide_no_query_of_cross_attention(queries):
    module, q, k = layer(), torch.randn(2, 2, queries, 8), torch.randn(2, 2, 9, 8)
    module.is_causal, module.is_decoder = False, True
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, k, HOLES[:, None, None])
    out = attend(q, k, k, module=module, attention_mask=HOLES)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_float32_queries_get_the_dtype_of_the_layer():
    q = torch.randn(1, 2, 4, 8)
    assert attend(q, q, q.bfloat16(), module=layer().bfloat16()).dtype == torch.bfloat16


def test_a_mask_of_the_wrong_shape_is_refused():
    q = torch.ones(2, 2, 4, 8)
    with pytest.raises(ValueError, match=r"it is \[2, 9\] for 2 rows of 4 keys"):
        attend(q, q, q, attention_mask=HOLES)


@either_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, device):
    batch = on(device, padded_text(lengths=(40, 29), left=True))
    del batch["labels"]
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    logits = (
        decoder("gemma2", device, each).generate(**batch, **options, cache_implementation=cache)
        for each in (FA3, "eager")
    )
    assert_close_in_float32(*({"logits": torch.stack(each.logits)} for each in logits))


@every_name
def test_an_installed_package_gets_what_the_kernels_do_not_take(implementation, package):
    batch, model = KINDS["padded"](), decoder("gemma2", implementation=implementation)
    expected = eager_results("gemma2", batch)
    assert_close_in_float32(results_of(model, model(**batch).loss), expected)
    assert len(package) == 6  # Two layers of three rows.
    assert_counted("cpu", 2, 0)
    with tilewave.disable():
        model(**batch)
    assert len(package) == 12
    assert_counted("cpu", 2, 0)


@pytest.mark.gpu
def test_an_installed_package_gets_nothing_that_the_kernels_take(package, monkeypatch):
    model = decoder("gemma2", "cuda", FA2)
    with every_call_counted(model):
        model(**on("cuda", KINDS["padded"]()))
    assert not package
    q = torch.ones(1, 2, 4, 576, device="cuda")
    with pytest.raises(RuntimeError, match="head_dim 576"):
        attend(q, q, q)
    monkeypatch.delenv("TILEWAVE_STRICT")
    attend(q, q, q)
    assert (len(package), tilewave.stats()["reasons"]) == (1, {"head_dim 576 in float32": 1})


def test_sinks_never_go_to_a_package_that_transformers_would_not_use(package):
    batch, model = KINDS["plain"](), decoder("gpt_oss", implementation=FA2)
    model(**batch)
    with tilewave.disable(), pytest.raises(RuntimeError, match="would ignore its sinks"):
        model(**batch)
    assert not package


def test_an_unsupported_keyword_is_refused_or_goes_to_the_package(monkeypatch):
    q = torch.ones(1, 2, 4, 8)
    with pytest.raises(NotImplementedError, match="`position_bias`"):
        attend(q, q, q, position_bias=torch.ones(4, 4))
    mock_flash.install(monkeypatch)
    flash_names._finds_package.cache_clear()
    with pytest.warns(UserWarning, match="`block_table`"):
        attend(q, q, q, block_table=torch.ones(1))
    assert mock_flash.calls


def test_another_librarys_patch_is_not_bypassed(monkeypatch):
    monkeypatch.setattr(flash, "_flash_attention_forward", lambda q, *_, **__: q + 1)
    q = torch.ones(1, 2, 4, 8)
    with pytest.warns(UserWarning, match="replaced _flash_attention_forward"):
        assert (attend(q, q, q) == 2).all()


@either_device
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputation_follows_its_forward_pass(use_reentrant, device):
    batch, model = on(device, KINDS["packed by positions"]()), decoder("gemma2", device, FA2)
    model.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    loss = model(**batch).loss
    with tilewave.disable():
        assert_close_in_float32(results_of(model, loss), eager_results("gemma2", batch, device))
    assert_counted(device, 4, 2)


@either_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "kind",
    ["padded", "packed by positions", "positions and ones", "lengths and ones", "one padded row"],
)
def test_one_graph(kind, device):
    batch, model = on(device, KINDS[kind]()), decoder("gemma2", device, FA2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = results_of(model, compiled(**batch).loss)
    assert_close_in_float32(results, eager_results("gemma2", batch, device))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_follows_the_switch(package, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_flash_attn_2_available", lambda: False)  # To us.
    module, q = layer(), torch.ones(1, 2, 4, 8)
    compiled = torch.compile(lambda: attend(q, q, q, module=module), backend="eager")
    for switch, calls in ((tilewave.enable, 0), (tilewave.disable, 1), (tilewave.enable, 1)):
        with switch():
            compiled()
        assert len(package) == calls


def test_the_layers_share_one_wait_for_position_ids():
    model, batch = decoder("gemma2", implementation=FA2), KINDS["packed with a cache"]()
    with pytest.MonkeyPatch.context() as patch, Operators() as operators:
        patch.setattr(tilewave, "attention", lambda q, *_, **__: q)
        model(**batch)
    assert operators.reads() == 1


@pytest.mark.gpu
def test_padding_makes_the_host_wait_for_nothing():
    q, mask = torch.randn(2, 2, 9, 16, device="cuda", requires_grad=True), HOLES.cuda()
    attend(q, q, q, attention_mask=mask).sum().backward()
    with no_waits("cuda"):
        attend(q, q, q, attention_mask=mask).sum().backward()
    assert_counted("cuda", 2, 2)


@either_device
def test_a_fused_model(device):
    batch, model = on(device, KINDS["padded"]()), decoder("mistral", device, FA2)
    with tilewave.fuse(model) as fusion:
        results = results_of(model, model(**batch).loss)
    assert "MistralAttention" in repr(fusion).partition("Left")[0]
    assert tilewave.stats()["served" if device == "cuda" else "handed_back"]["forward"] == 2
    assert_close_in_float32(results, eager_results("mistral", batch, device))
