"""Position ids that restart keep documents apart, with `attn_implementation="tilewave"`."""

import copy
import warnings

import pytest
import torch

import models
import tilewave
from checks import either_device
from decoders import (
    DOCUMENTS,
    assert_close_in_float32,
    decoder,
    every_decoder,
    gradients,
    loss_by_documents,
    new_model,
    on,
    packed_text,
)
from tilewave._transformers.packing import sequences_of
from waits import Operators

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")


def with_ones(batch):
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


def padded(where, pad_position=0, restarts=False):
    """Two rows of the size of `packed_text`'s, the second with 30 pads."""
    batch = with_ones(packed_text(rows=2))
    mask = batch["attention_mask"]
    first = {"left": 0, "middle": 50, "right": 110}[where]
    mask[1, first : first + 30] = 0
    if not restarts:
        batch["position_ids"] = (mask.cumsum(dim=1) - 1).masked_fill(mask == 0, pad_position)
    return batch


def outputs(model, batch):
    """The last hidden states of the real tokens."""
    inputs = {name: x for name, x in batch.items() if name != "labels"}
    states = model.base_model(**inputs).last_hidden_state
    return {"states": states[batch["attention_mask"] != 0]}


def outputs_by_documents(model, batch):
    sizes = [n for row in range(len(batch["input_ids"])) for n in DOCUMENTS[row:] + DOCUMENTS[:row]]
    pieces = (batch[name].view(1, -1).split(sizes, 1) for name in ("input_ids", "position_ids"))
    alone = [model.base_model(ids, position_ids=at)[0][0] for ids, at in zip(*pieces, strict=True)]
    return {"states": torch.cat(alone)}


def with_eager_attention(model):
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    return eager


@either_device
@every_decoder
@pytest.mark.parametrize(("rows", "use_cache"), [(1, True), (2, False)])
def test_a_mask_of_ones_changes_nothing(rows, use_cache, name, device):
    batch = on(device, with_ones(packed_text(rows)))
    eager, model = decoder(name, device, "eager"), decoder(name, device)
    results = [
        {"loss": loss.detach(), **gradients(each, loss)}
        for each, loss in (
            (model, model(**batch, use_cache=use_cache).loss),
            (eager, loss_by_documents(eager, batch)),
        )
    ]
    assert_close_in_float32(*results)


@either_device
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_with_a_mask_of_ones(is_reentrant, device):
    batch, model = on(device, with_ones(packed_text())), decoder("gemma2", device).train()
    eager = decoder("gemma2", device, "eager")
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    expected = gradients(eager, loss_by_documents(eager, batch))
    assert_close_in_float32(gradients(model, model(**batch).loss), expected)


@either_device
@pytest.mark.parametrize("where", ["left", "middle", "right"])
@pytest.mark.parametrize("positions", [{}, {"pad_position": 1}, {"restarts": True}], ids=str)
def test_with_pads_no_row_is_split(positions, where, device):
    batch = on(device, padded(where, **positions))
    expected = outputs(decoder("gemma2", device, "eager"), batch)
    assert_close_in_float32(outputs(decoder("gemma2", device), batch), expected)


@either_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("part", ["model", "layers"])
def test_one_graph_serves_packed_and_padded_batches(part, device):
    eager, model = decoder("gemma2", device, "eager"), decoder("gemma2", device)
    for module in [model.model] if part == "model" else model.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    packed = on(device, with_ones(packed_text(rows=2))) | {"use_cache": False}
    assert_close_in_float32(outputs(model, packed), outputs_by_documents(eager, packed))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (padded("left"), padded("right", restarts=True)):
            given = on(device, batch) | {"use_cache": False}
            assert_close_in_float32(outputs(model, given), outputs(eager, given))


@pytest.mark.gpu
def test_one_cuda_graph_serves_packed_and_padded_batches():
    config, attend = decoder("mistral").config, transformers.AttentionInterface()["tilewave"]
    x = torch.randn(2, 2, 140, 64, device="cuda")
    given = {name: padded("middle")[name].cuda() for name in ("attention_mask", "position_ids")}

    def step():
        mask = masking.create_causal_mask(config, x[:, 0], given["attention_mask"], None)
        options = {"position_ids": given["position_ids"], "is_causal": True}
        return [attend(None, x, x, x, mask, **options)[0] for _layer in range(2)][-1]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for batch in (with_ones(packed_text(rows=2)), padded("left"), padded("right", restarts=True)):
        for name, tensor in given.items():
            tensor.copy_(batch[name])
        graph.replay()
        assert_close_in_float32({"out": out}, {"out": step()})


def small(kind, **settings):
    sizes = models.ENCODER | {"vocab_size": models.VOCABULARY, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.1, **settings)
    return transformers.AutoModel.from_config(config, attn_implementation="tilewave").eval()


OTHERS = {
    "bert": lambda: small("bert"),
    "roberta": lambda: small("roberta"),
    "opt": lambda: small("opt", ffn_dim=64, word_embed_proj_dim=128, init_std=0.1),
    "bidirectional mistral": lambda: new_model("mistral", is_causal=False),
}


@either_device
@pytest.mark.parametrize("has_mask", [False, True], ids=["no mask", "ones"])
@pytest.mark.parametrize("name", OTHERS)
def test_encoders_and_other_models(name, has_mask, device):
    model, batch = OTHERS[name]().to(device), on(device, packed_text(rows=2))
    del batch["labels"]
    batch["position_ids"] += 2 * (name == "roberta")
    states = model.base_model(**(with_ones(batch) if has_mask else batch)).last_hidden_state
    expected = outputs_by_documents(with_eager_attention(model), batch)
    assert_close_in_float32({"states": states.flatten(0, 1)}, expected)


@pytest.mark.parametrize("has_mask", [False, True], ids=["no mask", "ones"])
def test_cross_attention_sees_all_of_as_many_keys_as_queries(has_mask):
    model, batch = small("bert", is_decoder=True, add_cross_attention=True), packed_text()
    encoded = {"encoder_hidden_states": torch.randn(1, 140, 128)}
    if has_mask:
        encoded["encoder_attention_mask"] = torch.ones(1, 140)
    out = model(batch["input_ids"], position_ids=batch["position_ids"], **encoded)
    last = batch["input_ids"][:, -DOCUMENTS[-1] :]
    expected = with_eager_attention(model)(last, **encoded)[0]
    assert_close_in_float32({"last": out[0][:, -DOCUMENTS[-1] :]}, {"last": expected})


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_model_that_makes_no_mask(is_causal):
    x, attend = torch.randn(1, 2, 140, 8), transformers.AttentionInterface()["tilewave"]
    positions = packed_text()["position_ids"]
    out, _ = attend(None, x, x, x, None, is_causal=is_causal, position_ids=positions)
    alone = [tilewave.attention(d, d, d, causal=is_causal) for d in x.split(DOCUMENTS, dim=2)]
    torch.testing.assert_close(out, torch.cat(alone, dim=2).transpose(1, 2))


def test_a_vision_tower_is_not_split_by_its_grid():
    sizes = models.ENCODER | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.PixtralVisionConfig(**sizes, attn_implementation="tilewave")
    model, images = transformers.PixtralVisionModel(config).eval(), torch.randn(1, 3, 32, 32)
    results = [{"states": each(images)[0]} for each in (model, with_eager_attention(model))]
    assert_close_in_float32(*results)


# The model, the batch, and how often the host may wait. Each model has one kind of layer.
WAITS = {
    "ones": ("mistral", lambda: models.padded_text((140, 140)), 1),
    "packed": ("mistral", packed_text, 1),
    "packed with ones": ("mistral", lambda: with_ones(packed_text(rows=2)), 1),
    "padded": ("mistral", lambda: padded("left"), 1),
    "lengths": ("mistral", lambda: packed_text(with_lengths=True), 0),
    "lengths with ones": ("mistral", lambda: with_ones(packed_text(2, with_lengths=True)), 1),
    "packed encoder with ones": ("bert", lambda: with_ones(packed_text()), 1),
    "packed encoder": ("bidirectional mistral", packed_text, 0),
}


@either_device
@pytest.mark.parametrize("kind", WAITS)
def test_waits(kind, device, monkeypatch):
    name, make_batch, expected = WAITS[kind]
    model = (decoder(name) if name == "mistral" else OTHERS[name]()).base_model.to(device)
    batch = on(device, make_batch()) | {"use_cache": True}
    del batch["labels"]
    if device == "cpu":
        monkeypatch.setattr(tilewave, "attention", lambda q, *_, **__: q)  # It would read lengths.
        with Operators() as operators:
            model(**batch)
        assert operators.reads() == expected
        return
    model(**batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    ours = [w for w in caught if w.filename.startswith(tilewave.__path__[0])]
    assert sum("called a synchronizing" in str(w.message) for w in ours) == expected


def test_copies_of_the_position_ids_share_the_wait_but_new_ones_do_not():
    batch = with_ones(packed_text())
    config, positions = decoder("mistral").config, batch["position_ids"]
    mask = masking.create_causal_mask(config, torch.ones(1, 140, 8), batch["attention_mask"], None)
    _, starts = sequences_of(mask, positions)
    assert starts.diff().tolist() == list(DOCUMENTS)
    assert sequences_of(mask, positions.detach())[1] is starts
    assert sequences_of(mask.to("meta"), positions.to("meta"))[1] is starts
    assert sequences_of(mask, positions.copy_(torch.arange(140))) == (None, None)
