"""Mistral, Gemma-2 and gpt-oss with `attn_implementation="tilewave"`, against eager attention."""

import pytest
import torch

from checks import either_device
from decoders import (
    BATCHES,
    WINDOW,
    assert_close_in_float32,
    decoder,
    every_call_counted,
    every_decoder,
    gradients,
    loss_by_documents,
    new_model,
    on,
    plain_text,
)
from models import padded_text

NEW_TOKENS = 6


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mistral", {"sliding_window": WINDOW + 1}),
        ("gemma2", {"sliding_window": WINDOW + 1}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gpt_oss", {"sliding_window": WINDOW + 1}),
    ],
)
def test_the_models_depend_on_their_options(name, change):
    batch = plain_text()
    logits, others = (model(**batch).logits for model in (decoder(name), new_model(name, **change)))
    assert (logits - others).norm() > 0.01 * logits.norm()


@either_device
@every_decoder
@pytest.mark.parametrize("kind", BATCHES)
def test_loss_and_gradients_in_float32(kind, name, device):
    batch = on(device, BATCHES[kind]())
    eager, model = decoder(name, device, "eager"), decoder(name, device)
    loss = loss_by_documents(eager, batch)
    expected = {"loss": loss.detach(), **gradients(eager, loss)}
    with every_call_counted(model, backward=True):
        loss = model(**batch).loss
        results = {"loss": loss.detach(), **gradients(model, loss)}
    assert_close_in_float32(results, expected)


def in_groups(grads):
    """A ratio of errors says something only over many elements, so the layers' small ones join."""
    groups = {}
    for name, grad in grads.items():
        group = name if grad.numel() >= 1024 else "sinks" if "sinks" in name else "small ones"
        groups.setdefault(group, []).append(grad.flatten())
    return {group: torch.cat(parts) for group, parts in groups.items()}


# Under autocast, queries and keys leave the rotation in float32 while values are in bfloat16.
@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("packed by lengths", "cpu"),
        *(pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in BATCHES),
    ],
)
@every_decoder
def test_loss_and_gradients_in_bfloat16(kind, name, device):
    batch = on(device, BATCHES[kind]())
    eager, model = decoder(name, device, "eager"), decoder(name, device)
    exact_loss = loss_by_documents(eager, batch)
    exact = in_groups(gradients(eager, exact_loss))
    with torch.autocast(device, torch.bfloat16):
        stock_loss = loss_by_documents(eager, batch)
    stock = in_groups(gradients(eager, stock_loss))
    with every_call_counted(model, backward=True):
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        grads = in_groups(gradients(model, loss))

    # Eager attention's error in one number may be 0 by luck, so a step of the dtype is allowed.
    step = torch.finfo(torch.bfloat16).eps * exact_loss
    assert abs(loss - exact_loss) <= 2 * (abs(stock_loss - exact_loss) + step)
    lines = []
    for group, expected in exact.items():
        ours, theirs = ((t[group] - expected).norm().item() for t in (grads, stock))
        if not ours <= 3 * theirs:
            lines.append(f"{group}: error {ours:.3g}, eager {theirs:.3g}, of {expected.norm():.3g}")
    assert not lines, "\n".join(lines)


def generate(model, prompts, **options):
    """The logits of every new token, the same tokens having been forced on each run."""
    all_logits = []

    def record_and_force(_tokens, logits):
        all_logits.append(logits.double())
        forced = torch.full_like(logits, -torch.inf)
        forced[:, 10 + len(all_logits)] = 0
        return forced

    inputs = {name: prompts[name] for name in ("input_ids", "attention_mask")}
    model.generate(
        **on(model.device, inputs),
        **{"disable_compile": True} | options,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        logits_processor=[record_and_force],
    )
    assert len(all_logits) == NEW_TOKENS
    return torch.stack(all_logits)


GENERATIONS = {
    "long": ((60, 60), {}),
    "growing past the window": ((WINDOW - 3, WINDOW - 3), {}),
    "left-padded": ((60, 31, 5), {}),
    "prefill in chunks": ((60, 60), {"prefill_chunk_size": 17}),
}


@either_device
@every_decoder
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", GENERATIONS)
def test_generate(kind, cache, name, device):
    lengths, options = GENERATIONS[kind]
    prompts, options = padded_text(lengths, left=True), options | {"cache_implementation": cache}
    exact = generate(decoder(name, device, "eager"), prompts, **options)
    with every_call_counted(model := decoder(name, device)):
        assert_close_in_float32({"logits": generate(model, prompts, **options)}, {"logits": exact})


@pytest.mark.gpu
@every_decoder
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["long", "left-padded"])
def test_generate_in_bfloat16(kind, cache, name):
    prompts = padded_text(GENERATIONS[kind][0], left=True)
    exact = generate(decoder(name, "cuda", "eager"), prompts)
    stock = generate(decoder(name, "cuda", "eager").bfloat16(), prompts, cache_implementation=cache)
    with every_call_counted(model := decoder(name, "cuda").bfloat16()):
        logits = generate(model, prompts, cache_implementation=cache)
    assert (logits - exact).norm().item() <= 2 * (stock - exact).norm().item()


@pytest.mark.parametrize(
    ("name", "kind", "device"),
    [
        ("gemma2", "packed by positions", "cpu"),
        ("gpt_oss", "packed by positions", "cpu"),
        pytest.param("gemma2", "packed by lengths", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_training_step_compiles_into_one_graph(name, kind, device):
    batch, model = on(device, BATCHES[kind]()), decoder(name, device)
    if name == "gpt_oss":
        model.set_experts_implementation("batched_mm")  # The eager ones break the graph.
    expected = gradients(model, model(**batch).loss)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close_in_float32(gradients(model, compiled(**batch).loss), expected)


def test_static_cache_compiles_as_often_as_with_eager_attention():
    transformers = pytest.importorskip("transformers")
    graphs = []

    def backend(graph, _inputs, **_options):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    prompts = padded_text((60, 60))
    torch.compiler.reset()
    exact = generate(decoder("gemma2", implementation="eager"), prompts, **options)
    eager_graphs = len(graphs)
    torch.compiler.reset()
    logits = generate(decoder("gemma2"), prompts, **options)
    assert_close_in_float32({"logits": logits}, {"logits": exact})
    assert len(graphs) == 2 * eager_graphs > 0
