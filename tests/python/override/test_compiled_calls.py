"""Under enable(), torch.compile serves the calls that PyTorch's fused operators would not."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewave
from calls import forward_and_backward
from checks import assert_served
from fusing import relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_compiler")]

aten = torch.ops.aten
SHAPE = 2, 4, 150, 64


def tensors(*shapes, dtype=torch.bfloat16):
    shapes = shapes or [SHAPE] * 3
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in (*shapes, shapes[0])]


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return forward_and_backward(function, *args, **kwargs)


def compiled(function, backend="aot_eager"):
    return torch.compile(
        lambda *args, **kwargs: function(*args, **kwargs), backend=backend, fullgraph=True
    )


CALLS = {
    "dropout": lambda: (tensors(), {"dropout_p": 0.25, "is_causal": True}),
    "a boolean mask": lambda: (tensors(), {"attn_mask": torch.rand(150, 150, device="cuda") < 0.5}),
    "rank 3": lambda: (tensors(*[SHAPE[1:]] * 3), {}),
    "a broadcast batch": lambda: (tensors(SHAPE, *[(1, *SHAPE[1:])] * 2), {}),
    "unequal heads": lambda: (
        tensors(SHAPE, (2, 2, 150, 64), (2, 1, 150, 64)),
        {"enable_gqa": True},
    ),
    "grouped float32": lambda: (
        tensors(SHAPE, *[(2, 2, 150, 64)] * 2, dtype=torch.float32),
        {"enable_gqa": True},
    ),
}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("name", CALLS)
def test_as_in_eager_mode_even_if_it_was_compiled_before_enable(name, backend):
    (inputs, options), function = CALLS[name](), compiled(pytorch_attention, backend)
    if backend == "aot_eager":
        seeded(function, *inputs, **options)
    with tilewave.enable():
        results = seeded(function, *inputs, **options)
        assert_served(1, 1, copies=None)
        expected = seeded(pytorch_attention, *inputs, **options)
    assert max(map(relative_error, results, expected)) < 2e-3


def operators_in_graph(function, *args, **kwargs):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
    compiled(function, backend)(*args, **kwargs)
    return {node.target for node in graphs[0].graph.nodes if node.op == "call_function"}


def test_a_boolean_mask_stays_boolean():
    inputs, options = CALLS["a boolean mask"]()
    with tilewave.enable():
        operators = operators_in_graph(pytorch_attention, *inputs[:3], **options)
    assert torch.ops.tilewave.attention.default in operators
    assert aten.where.self not in operators


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_checkpoint_recomputes_the_same_dropout(backend):
    inputs, options = CALLS["dropout"]()
    recomputed = partial(checkpoint, pytorch_attention, use_reentrant=False)
    with tilewave.enable():
        out, _, _, grad_v = seeded(compiled(recomputed, backend), *inputs, **options)
    assert_served(2, 1, copies=None)
    # The output is linear in v, by the weights that were kept.
    by_out, by_v = (out.double() * inputs[3]).sum(), (grad_v.double() * inputs[2]).sum()
    assert abs(by_out - by_v) < 2e-2 * out.double().norm()


def test_a_policy_that_names_pytorchs_operators_still_saves_a_masked_call():
    inputs, options = CALLS["a boolean mask"]()
    saved = [
        getattr(aten, f"_scaled_dot_product_{word}_attention").default
        for word in ("cudnn", "efficient")
    ]
    context = partial(create_selective_checkpoint_contexts, saved)
    selective = partial(checkpoint, pytorch_attention, use_reentrant=False, context_fn=context)
    with tilewave.enable():
        seeded(compiled(selective), *inputs, **options)
    assert_served(1, 1, copies=None)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_has_pytorchs_operators_alone(strict):
    class Model(torch.nn.Module):
        def forward(self, q, mask):
            return pytorch_attention(q, q, q, mask)

    inputs, options = CALLS["a boolean mask"]()
    with tilewave.enable():
        program = torch.export.export(Model(), (inputs[0], options["attn_mask"]), strict=strict)
        assert "tilewave" not in program.run_decompositions().graph_module.code
