"""Lengths that do not cover the batch, with `attn_implementation="tilewave"`: an error, or NaN."""

import pytest
import torch

import models
from checks import either_device
from decoders import assert_close_in_float32, decoder, new_model
from tilewave._transformers import lengths as checks
from waits import Operators, no_waits

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.masking_utils")  # Registration waits for it.

TOKENS = 72
RIGHT = [0, 40, 50, 72]
WRONG = {
    "short": ([0, 40, 50, 64], "runs from 0 to 64"),
    "late": ([8, 40, 50, 72], "runs from 8 to 72"),
    "long": ([0, 40, 50, 80], "runs from 0 to 80"),
    "falling": ([0, 50, 40, 72], "falls by 10"),
    "out of range": ([0, 40, 99, 72], "falls by 27"),
}
# Whatever needs a queries x keys mask keeps a call off the packed kernels.
DENSE = {
    "a tensor mask": lambda device: {"attention_mask": torch.zeros(1, 1, 72, 72, device=device)},
    "a position bias": lambda device: {"position_bias": torch.zeros(1, 2, 72, 72, device=device)},
}


@pytest.fixture(autouse=True)
def _no_pending_checks():
    yield
    checks._pending.clear()
    checks._free_records.cache_clear()


@pytest.fixture
def unread(monkeypatch):
    """Has lengths on the CPU treated like those on a GPU."""
    monkeypatch.setattr(checks, "_is_on_host", lambda _: False)


def starts(entries, device="cpu", dtype=torch.int32):
    return torch.tensor(entries, dtype=dtype, device=device)


def attend(x, attention_mask=None, **options):
    function = transformers.AttentionInterface()["tilewave"]
    return function(None, x, x, x, attention_mask, is_causal=True, **options)[0]


def heads(device, dim=64):
    return torch.randn(1, 2, TOKENS, dim, device=device)


def finish(device):
    if device == "cuda":
        torch.cuda.synchronize()


def error_of(call, device):
    """The GPU's answer may arrive between two layers, or else after the last."""
    with pytest.raises(ValueError, match="earlier call") as raised:  # noqa: PT012
        assert call().isnan().all()
        finish(device)
        attend(heads(device))
    return str(raised.value)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_lengths_on_the_cpu_raise_at_once(is_compiled):
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if is_compiled else attend
    for entries, problem in WRONG.values():
        with pytest.raises(ValueError, match=f'"tilewave": `cu_seq_lens_q` {problem}'):
            function(heads("cpu"), cu_seq_lens_q=starts(entries))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("kind", WRONG)
def test_the_kernels_give_nan_and_the_next_call_says_why(kind, dtype):
    entries, problem = WRONG[kind]
    x, right, wrong = heads("cuda"), starts(RIGHT, "cuda", dtype), starts(entries, "cuda", dtype)
    with no_waits("cuda"):
        expected = attend(x, cu_seq_lens_q=right)
        out = attend(x, cu_seq_lens_q=wrong)
    assert out.isnan().all()
    with pytest.raises(ValueError, match=f"earlier call.* {problem}"):
        attend(x)
    assert torch.equal(attend(x, cu_seq_lens_q=right), expected)


@either_device
@pytest.mark.usefixtures("unread")
@pytest.mark.parametrize("reason", DENSE)
@pytest.mark.parametrize("kind", WRONG)
def test_a_call_with_a_mask_gives_nan_and_the_next_says_why(kind, reason, device):
    entries, problem = WRONG[kind]
    x, options = heads(device), DENSE[reason](device)
    right, wrong = starts(RIGHT, device), starts(entries, device)
    with no_waits(device):
        expected = attend(x, cu_seq_lens_q=right, **options)
        out = attend(x, cu_seq_lens_q=right, cu_seq_lens_k=wrong, **options)
    assert out.isnan().all()
    message = f"earlier call.*`cu_seq_lens_k` {problem}.* 0 to 72.*prompt tuning"
    with pytest.raises(ValueError, match=message):
        attend(x)
    assert torch.equal(attend(x, cu_seq_lens_q=right, **options), expected)


@either_device
@pytest.mark.usefixtures("unread")
def test_a_padded_row_whose_lengths_skip_the_pads(device):
    model, tokens = decoder("mistral", device), torch.ones(1, TOKENS, dtype=int, device=device)
    batch = {
        "attention_mask": torch.arange(TOKENS, device=device)[None] < 64,
        "cu_seq_lens_q": starts([0, 40, 64], device),
    }
    assert "runs from 0 to 64" in error_of(lambda: model(tokens, **batch).logits, device)


@either_device
@pytest.mark.usefixtures("unread")
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning_after_flattening(device):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8)
    model = peft.get_peft_model(decoder("mistral"), config).to(device)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": [5] * n} for n in (40, 10, 14)])
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
    assert "runs from 0 to 64" in error_of(lambda: model(**batch).loss, device)


@either_device
@pytest.mark.usefixtures("unread", "lenient")
def test_the_fallback_names_the_lengths_as_given(device):
    with pytest.raises(ValueError, match="`cu_seq_lens_q` runs from 0 to 64") as raised:
        attend(heads(device, dim=576), cu_seq_lens_q=starts(WRONG["short"][0], device))
    assert raised.value.__suppress_context__


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient", "fresh_compiler")
@pytest.mark.parametrize("dim", [64, 576])
def test_compiled_code_gives_nan_and_its_next_call_says_why(dim):
    compiled, x = torch.compile(attend, fullgraph=True, backend="aot_eager"), heads("cuda", dim)
    right, wrong = starts(RIGHT, "cuda"), starts(WRONG["short"][0], "cuda")
    out = compiled(x, cu_seq_lens_q=right)
    assert_close_in_float32({"out": out}, {"out": attend(x, cu_seq_lens_q=right)})
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x, cu_seq_lens_q=wrong).isnan().all()
        with pytest.raises(ValueError, match=r"earlier call.*runs from 0 to 64"):
            compiled(x, cu_seq_lens_q=right)
        assert torch.equal(compiled(x, cu_seq_lens_q=right), out)


@pytest.mark.gpu
def test_a_replay_checks_the_lengths_that_it_gets():
    x, given = heads("cuda"), starts(RIGHT, "cuda")
    expected = attend(x, cu_seq_lens_q=given)  # Its check is still pending during the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(x, cu_seq_lens_q=given)
    given[-1] = 64
    graph.replay()
    assert out.isnan().all()
    given[-1] = TOKENS
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_a_busy_gpu_is_not_waited_for():
    x, right, wrong = heads("cuda"), starts(RIGHT, "cuda"), starts(WRONG["short"][0], "cuda")

    def three_calls(first):
        return [attend(x, cu_seq_lens_q=each) for each in (first, right, right)]

    three_calls(right)  # Loads the kernels and fills the allocator's cache.
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)
    (woke := torch.cuda.Event()).record()
    outs = three_calls(wrong)
    assert not woke.query()
    assert [out.isnan().any().item() for out in outs] == [True, False, False]
    with pytest.raises(ValueError, match="runs from 0 to 64"):
        attend(x)


@pytest.mark.usefixtures("unread")
def test_checks_that_have_not_arrived_are_bounded_and_named_once(monkeypatch):
    copies, wrong = [], starts(WRONG["short"][0])
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", lambda *pair, **_: copies.append(pair))
        results = [checks.checked("name", wrong, None, 1, TOKENS) for _ in range(300)]
    assert len(copies) == len(checks._pending) == checks._MOST_PENDING
    assert torch.stack(results).eq(-1).all()

    copies[0][0].copy_(copies[0][1])
    with pytest.raises(ValueError, match="runs from 0 to 64"):
        attend(heads("cpu"))
    attend(heads("cpu"), cu_seq_lens_q=starts(RIGHT))
    for record, summary in copies[1:]:  # Late ones must not be taken for that good call's.
        record.copy_(summary)
    assert attend(heads("cpu")).isfinite().all()
    assert not checks._pending


@pytest.mark.usefixtures("unread")
def test_training_may_follow_inference_mode():
    x, given = heads("cpu"), starts(RIGHT)
    with torch.inference_mode():
        expected = attend(x, cu_seq_lens_q=given)
    assert torch.equal(attend(x.requires_grad_(), cu_seq_lens_q=given), expected)


def test_the_layers_share_one_check():
    model = new_model("mistral", num_hidden_layers=4)
    tokens = torch.randint(3, models.VOCABULARY, (1, TOKENS))
    with Operators() as operators:
        model(tokens, cu_seq_lens_q=starts(RIGHT), cu_seq_lens_k=starts(RIGHT))
    assert operators.names.count("_check_lengths") == 2


def test_the_operator_is_well_formed():
    arguments = starts([0, 0, 40, 0, 72])[::2], "name", TOKENS
    report = torch.library.opcheck(torch.ops.tilewave._check_lengths.default, arguments)
    assert set(report.values()) == {"SUCCESS"}
