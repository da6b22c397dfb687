"""How `attn_implementation="tilewave"` registers, what it builds, and what it refuses."""

import copy
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

import models
import tilewave
from decoders import (
    BATCHES,
    WINDOW,
    assert_close_in_float32,
    decoder,
    every_decoder,
    gradients,
    loss_by_documents,
    new_model,
    packed_text,
    plain_text,
)
from tilewave._transformers.mask import Mask
from tilewave._transformers.packing import sequences_of
from tilewave._transformers.window_mask import WindowMask, window_of
from waits import Operators

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")

REGISTERED = """
from transformers import AttentionInterface, AttentionMaskInterface
assert "tilewave" in AttentionInterface() and "tilewave" in AttentionMaskInterface()
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import sys, tilewave; assert 'transformers' not in sys.modules",
        "import transformers.modeling_utils, tilewave",
    ],
)
def test_registered_in_either_order_of_imports(imports):
    subprocess.run([sys.executable, "-c", imports + REGISTERED], check=True)


def test_another_transformers_still_imports(tmp_path, monkeypatch):
    from tilewave._transformers.registration import register_when_imported

    __import__("transformers.modeling_utils")
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers" / "__init__.py").touch()
    (tmp_path / "transformers" / "modeling_utils.py").write_text("VERSION = 4")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in ("transformers", "transformers.modeling_utils", "transformers.masking_utils"):
        monkeypatch.delitem(sys.modules, name)
    register_when_imported()
    assert __import__("transformers.modeling_utils").modeling_utils.VERSION == 4
    with pytest.raises(ModuleNotFoundError):
        __import__("transformers.masking_utils")


def test_windows_are_told_from_other_mask_functions():
    ids = torch.tensor([[0, 0, 1]])
    packed, causal = masking.packed_sequence_mask_function(ids), masking.causal_mask_function
    windows = [
        (causal, (None, 0, None)),
        (masking.bidirectional_mask_function, (None, None, None)),
        (masking.sliding_window_bidirectional_mask_function(5), (5, 5, None)),
        (masking.and_masks(masking.sliding_window_causal_mask_function(5), packed), (4, 0, ids)),
    ]
    for function, (left, right, sequence_ids) in windows:
        window = window_of(function)
        assert (window.left, window.right) == (left, right)
        assert window.sequence_ids is sequence_ids
    others = [
        masking.chunked_causal_mask_function(4, torch.zeros(1)),
        masking.and_masks(masking.or_masks(causal, masking.blockwise_overlay(ids)), packed),
        masking.and_masks(causal, masking.padding_mask_function(ids.bool())),
        lambda batch, head, query, key: key < query,
        lambda batch, head, query, key: key <= query - 1,
        lambda batch, head, query, key: ids[batch, key] <= ids[batch, query],
    ]
    assert [window_of(function) for function in others] == [None] * len(others)


def without_attention(monkeypatch):
    """Records the calls, since the CPU's attention would build the scores."""
    calls = []

    def attention(q, k, v, **options):
        calls.append((k.shape, options))
        return q

    monkeypatch.setattr(tilewave, "attention", attention)
    return calls


@every_decoder
@pytest.mark.parametrize("kind", [kind for kind in BATCHES if "padded" not in kind] + ["all ones"])
def test_no_mask_is_built_and_no_head_repeated(kind, name, monkeypatch):
    batch = models.padded_text((140, 140)) if kind == "all ones" else BATCHES[kind]()
    model, calls = new_model(name, num_hidden_layers=4), without_attention(monkeypatch)
    for layer in model.model.layers:
        layer.mlp.forward = (lambda x: (x, None)) if name == "gpt_oss" else (lambda x: x)
    their_wait = Mock(wraps=masking.find_packed_sequence_indices)
    monkeypatch.setattr(masking, "find_packed_sequence_indices", their_wait)
    with Operators() as operators:
        model(**batch)
    assert [shape for shape in operators.shapes if shape.count(140) > 1] == []
    assert {shape[1] for shape, _ in calls} == {2}
    assert calls[0][1]["window"] == (WINDOW - 1, 0)
    assert {"cu_seqlens_q" in options for _, options in calls} == {"packed" in kind}
    kinds_of_layer = 1 if name == "mistral" else 2
    assert operators.reads() - their_wait.call_count <= (0 if "lengths" in kind else kinds_of_layer)


def test_lengths_spare_the_mask_under_compile(monkeypatch):
    calls = without_attention(monkeypatch)
    torch.compiler.reset()
    compiled = torch.compile(decoder("gemma2"), fullgraph=True, backend="eager")
    compiled(**BATCHES["packed by lengths"]())
    assert [options["window"] for _, options in calls] == [(WINDOW - 1, 0), (None, 0)]
    assert [options.get("mask") for _, options in calls] == [None, None]


def assert_matches_eager(model, batch, run_eager=lambda model, batch: model(**batch).loss):
    __tracebackhide__ = True
    eager = copy.deepcopy(model)
    for module in eager.modules():  # T5's stacks have configs of their own.
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"
    results = []
    for each, loss in ((model, model(**batch).loss), (eager, run_eager(eager, batch))):
        grads = torch.cat([grad.flatten() for grad in gradients(each, loss).values()])
        results.append({"loss": loss.detach(), "gradients": grads})
    assert_close_in_float32(*results)


def test_checkpointing_recomputes_the_same_sequences():
    model = decoder("gpt_oss").train()
    model.gradient_checkpointing_enable()
    assert_matches_eager(model, packed_text(), loss_by_documents)


def test_lengths_apply_together_with_padding_in_one_row():
    batch = packed_text(with_lengths=True)
    is_token = torch.arange(140)[None] < 130
    batch |= {"attention_mask": is_token, "labels": batch["labels"].where(is_token, models.IGNORED)}

    def without_the_pads(model, batch):
        return loss_by_documents(
            model, {n: batch[n][:, :130] for n in ("input_ids", "position_ids")}
        )

    assert_matches_eager(decoder("mistral"), batch, without_the_pads)


def test_a_jump_in_the_positions_is_no_restart():
    positions = torch.arange(140)[None] + 1000 * (torch.arange(140) >= 70)
    assert_matches_eager(decoder("gpt_oss"), plain_text() | {"position_ids": positions})


@pytest.mark.parametrize(
    ("positions", "starts"),
    [
        ([0, 0, 1, 1, 2, 2], None),
        ([0, 0, 1, 1, 0, 0, 1, 1], [0, 4, 8]),
        ([0, 0, 1, 2], [0, 1, 4]),
        ([0, 1, 0, 0, 1, 0], [0, 2, 3, 5, 6]),
        ([2, 2, 2], [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_where_repeated_positions_start_a_sequence(positions, starts):
    shape = (1, 1, len(positions), len(positions))
    mask = Mask(shape, torch.float32, torch.device("cpu"), WindowMask(right=0), may_be_packed=True)
    _, found = sequences_of(mask, torch.tensor([positions]))
    assert (None if found is None else found.tolist()) == starts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_mask_of_the_users_replaces_the_models(dtype):
    hidden = torch.rand(2, 1, 140, 140) < 0.5
    mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, -torch.inf)
    assert_matches_eager(decoder("gemma2"), plain_text() | {"attention_mask": mask})


@pytest.mark.parametrize("make", [models.bert, models.t5, models.whisper, models.mllama])
def test_other_architectures(make):
    model, batch = make()
    model = type(model)._from_config(model.config, attn_implementation="tilewave").eval()
    model.requires_grad_()
    assert_matches_eager(model, batch)
    assert tilewave.stats()["handed_back"]["forward"] > 0


@pytest.mark.parametrize("kind", ["plain", "padded"])
def test_a_model_with_its_own_attention_gets_an_eager_mask(kind):
    config = transformers.BloomConfig(vocab_size=models.VOCABULARY, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="tilewave")
    assert_matches_eager(model.eval(), BATCHES[kind]())


def test_a_move_between_devices_keeps_the_window():
    config = decoder("mistral").config
    mask = masking.create_sliding_window_causal_mask(config, torch.ones(1, 50, 8), None, None)
    assert mask.to("cpu") is mask
    assert (mask + 0).is_cpu
    moved = mask.to("meta", non_blocking=True)
    assert moved.pattern is mask.pattern
    assert moved.device == (moved + 0).device == torch.device("meta")
    ahead = torch.arange(50) - torch.arange(50)[:, None]
    assert torch.equal(mask.to(torch.float64)[0, 0] == 0, (ahead <= 0) & (ahead > -WINDOW))


def test_dropout_follows_the_seed():
    model, batch = new_model("mistral", attention_dropout=0.5).train(), plain_text()
    losses = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        losses.append(model(**batch).loss.item())
    assert losses[0] == losses[1] != losses[2]


def attend(*arguments, **options):
    q, k = torch.ones(1, 2, 5, 8), torch.ones(1, 2, 7, 8)
    function = transformers.AttentionInterface()["tilewave"]
    return function(torch.nn.Module(), q, k, k, *arguments, **options)


@pytest.mark.parametrize("name", ["cache", "indices", "block_indices", "sinks"])
def test_missing_options_raise_by_name(name):
    with pytest.raises(NotImplementedError, match=f"`{name}`"):
        attend(None, **{name: torch.ones(1)})


def test_output_attentions_warns():
    with pytest.warns(UserWarning, match="output_attentions"):
        assert attend(None, output_attentions=True)[1] is None


def test_what_would_be_a_guess_is_refused():
    model = decoder("mistral")
    with pytest.raises(ValueError, match="cannot go with a batch of padded rows"):
        model(**BATCHES["padded"](), cu_seq_lens_q=torch.tensor([0, 140, 237, 257]))
    with pytest.raises(ValueError, match="as many keys as queries"):
        attend(None, cu_seq_lens_q=torch.tensor([0, 5]))
    with pytest.raises(
        ValueError, match=r"a mask of \[1, 1, 5, 5\], but attends with 5 queries to 7"
    ):
        attend(masking.create_causal_mask(model.config, torch.ones(1, 5, 8), None, None))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (2, {"cu_seq_lens_q": torch.tensor([0, 40])}, "has 2 entries for 2 rows"),
        (2, {"cu_seq_lens_q": torch.tensor([0, 9, 40])}, "from 0 to 40, but must run from 0 to 80"),
        (1, {"cu_seq_lens_q": torch.tensor([9, 40])}, "runs from 9 to 40"),
        (
            1,
            {
                "cu_seq_lens_q": torch.tensor([0, 30]),
                "attention_mask": torch.arange(40)[None] >= 10,
            },
            "runs from 0 to 30",
        ),
        (
            1,
            {"cu_seq_lens_q": torch.tensor([0, 40]), "cu_seq_lens_k": torch.tensor([0, 30])},
            "`cu_seq_lens_k` runs from 0 to 30",
        ),
        (
            1,
            {"cu_seq_lens_q": torch.tensor([0, 30], device="meta"), "max_length_q": 30},
            "of at most 30 tokens",
        ),
        (1, {"cu_seq_lens_q": [0, 40]}, "`cu_seq_lens_q` must be a 1-D tensor, got list"),
    ],
)
def test_lengths_that_leave_tokens_out_are_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        decoder("mistral")(torch.ones(rows, 40, dtype=torch.long), **options)
