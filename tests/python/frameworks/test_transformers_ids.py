"""Padding-free rows whose sequences the host cannot count, as in compiled code."""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import tilewave
from checks import assert_counted, either_device
from decoders import (
    assert_close_in_float32,
    decoder,
    gradients,
    loss_by_documents,
    on,
    packed_text,
)
from memory import peak_bytes
from tilewave._transformers.packed import attend_by_ids
from waits import no_waits


def random_ids(rows, length, share_of_starts, device):
    return (torch.rand(rows, length, device=device) < share_of_starts).cumsum(dim=1)


def by_mask(inputs, ids, options):
    mask = ids[:, None, :, None] == ids[:, None, None, :]
    return tilewave.attention(*inputs, mask=mask, **options).transpose(1, 2)


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("implementation", "rows"), [("tilewave", 2), ("flash_attention_2", 1)])
def test_a_compiled_model_makes_no_square_mask(implementation, rows):
    batch, shapes = on("cuda", packed_text(rows) | {"use_cache": False}), set()

    def note_shapes(graph, _):
        values = (node.meta.get("val") for node in graph.graph.nodes)
        shapes.update(tuple(value.shape) for value in values if torch.is_tensor(value))
        return graph

    with tilewave.enable():
        model = decoder("gemma2", "cuda", implementation)
        backend = aot_autograd(fw_compiler=note_shapes)
        results = gradients(
            model, torch.compile(model, fullgraph=True, backend=backend)(**batch).loss
        )
    assert_counted("cuda", 2, 2)
    eager = decoder("gemma2", "cuda", "eager")
    assert_close_in_float32(results, gradients(eager, loss_by_documents(eager, batch)))
    assert {shape.count(140) for shape in shapes} == {0, 1}


@either_device
@pytest.mark.usefixtures("fresh_compiler")
def test_a_new_length_needs_no_new_graph(device):
    backend = "inductor" if device == "cuda" else "eager"
    compiled = torch.compile(attend_by_ids, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((400, "default"), (2700, "fail_on_recompile")):
        q = torch.randn(1, 2, length, 16, device=device, requires_grad=device == "cuda")
        call = (q, q, q), random_ids(1, length, 0.01, device), {"causal": True}
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*call), by_mask(*call))


@either_device
@pytest.mark.parametrize("share_of_starts", [0, 0.004, 0.1, 1])
@pytest.mark.parametrize(("rows", "length"), [(1, 512), (3, 301), (2, 5)])
@pytest.mark.parametrize(
    "options",
    [{"causal": True, "softcap": 2.0, "scale": 0.3}, {"window": (9, 140)}, {"dropout_p": 0.5}],
    ids=str,
)
def test_any_number_of_sequences(options, rows, length, share_of_starts, device):
    ids = random_ids(rows, length, share_of_starts, device)
    q, k, v = (
        torch.randn(rows, n, length, 16, device=device, requires_grad=True) for n in (4, 2, 2)
    )
    sinks = torch.randn(4, device=device, requires_grad=True)
    options, weights = options | {"sinks": sinks}, torch.randn(rows, length, 4, 16, device=device)

    def results(attend):
        torch.manual_seed(0)
        with no_waits(device):
            out = attend((q, k, v), ids, options)
        return dict(enumerate((out, *torch.autograd.grad(out, (q, k, v, sinks), weights))))

    assert_close_in_float32(results(attend_by_ids), results(by_mask))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("share_of_starts", [0.0005, 0.02])
@pytest.mark.parametrize("rows_of_ids", [1, 2])
def test_long_rows_get_the_very_results_of_a_mask(rows_of_ids, share_of_starts, head_dim):
    ids = random_ids(rows_of_ids, 4500, share_of_starts, "cuda")
    inputs = torch.randn(3, 2, 2, 4500, head_dim, device="cuda").bfloat16().requires_grad_()
    outs = [f(inputs.unbind(), ids, {"deterministic": True}) for f in (attend_by_ids, by_mask)]
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out, inputs, outs[0].detach())[0] for out in outs))


@pytest.mark.gpu
def test_memory_is_far_from_that_of_a_mask():
    length = 32768
    q = torch.randn(1, 1, length, 64, device="cuda", dtype=torch.bfloat16)
    attend = partial(attend_by_ids, (q, q, q), random_ids(1, length, 0.001, "cuda"), {})
    assert peak_bytes(attend) < length**2 / 64


@either_device
def test_under_vmap(device, monkeypatch):
    monkeypatch.delenv("TILEWAVE_STRICT", raising=False)  # As with a mask, this is the fallback's.
    ids, q = random_ids(3, 70, 0.05, device), torch.randn(3, 2, 70, 16, device=device)
    mapped = torch.vmap(lambda q, ids: attend_by_ids((q[None],) * 3, ids[None], {})[0])(q, ids)
    torch.testing.assert_close(mapped, by_mask((q, q, q), ids, {}))


@either_device
def test_second_derivative(device, monkeypatch):
    monkeypatch.delenv("TILEWAVE_STRICT", raising=False)  # It is PyTorch's.
    ids, q = random_ids(2, 200, 0.02, device), torch.randn(2, 2, 200, 16, device=device)
    q.requires_grad_()

    def results(attend):
        (first,) = torch.autograd.grad(attend((q, q, q), ids, {}).sin().sum(), q, create_graph=True)
        return {"first": first, "second": torch.autograd.grad(first.square().sum(), q)[0]}

    assert_close_in_float32(results(attend_by_ids), results(by_mask))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_fallback_saves_no_square_mask_of_long_rows(is_compiled):
    length, sizes = 4100, []
    ids, q = random_ids(2, length, 0.002, "cpu"), torch.randn(2, 1, length, 8, requires_grad=True)
    attend = torch.compile(
        attend_by_ids, backend="aot_eager", fullgraph=True, disable=not is_compiled
    )

    def note(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = attend((q, q, q), ids, {"causal": True})
    assert 0 < max(sizes) <= q.numel()
    results = (
        {"out": each, "grad": torch.autograd.grad(each, q, torch.ones_like(each))[0]}
        for each in (out, by_mask((q, q, q), ids, {"causal": True}))
    )
    assert_close_in_float32(*results)
