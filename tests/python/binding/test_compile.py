"""torch.compile and torch.export, by the direct function and through enable()."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave
from checks import accuracy_checks
from inputs import HEADS_FIRST, TOKENS_FIRST, Case, packed_qkv, random_view
from masks import documents, left_padding, padding, random_mask, written_as
from reference import assert_accurate, assert_served, forward_and_backward

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def causal(attention):
    return lambda q, k, v: attention(q, k, v, is_causal=True, enable_gqa=True)


def test_direct_function_compiles_as_one_graph_on_the_cpu():
    tensors = [torch.randn(2, 2, 5, 8) for _ in range(4)]
    direct = causal(tilewave.scaled_dot_product_attention)
    compiled = torch.compile(direct, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        forward_and_backward(compiled, *tensors),
        forward_and_backward(causal(pytorch_attention), *tensors),
    )


def test_traced_graph_is_the_same_with_and_without_enable():
    def trace():
        inputs = [torch.randn(2, 2, 5, 8) for _ in range(3)]
        return make_fx(causal(pytorch_attention), tracing_mode="fake")(*inputs).code

    without = trace()
    with tilewave.enable():
        assert trace() == without


def test_export_still_decomposes_pytorchs_operator():
    class Model(torch.nn.Module):
        def forward(self, x):
            return pytorch_attention(x, x, x)

    with tilewave.enable():
        program = torch.export.export(Model(), (torch.randn(2, 2, 5, 8),)).run_decompositions()
    assert "scaled_dot_product_attention" not in program.graph_module.code


@pytest.mark.parametrize("order", [HEADS_FIRST, TOKENS_FIRST], ids=str)
def test_fake_kernels_do_not_specialise_on_lengths(order):
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def compiled(q, k, v):
        return torch.ops.tilewave.attention(q, k, v, None, 0.0, True, None)[0]

    for q_len, kv_len in [(100, 300), (77, 20), (4096, 4096)]:
        q, k, v = (
            random_view((2, 4, length, 64), order, torch.bfloat16, device="meta")
            for length in (q_len, kv_len, kv_len)
        )
        results = forward_and_backward(compiled, q, k, v, q)
        assert [t.stride() for t in results] == [t.stride() for t in (q, q, k, v)]
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_inductor_reaches_the_kernels(attention):
    tensors = Case(group=2).tensors()
    compiled = torch.compile(causal(attention), fullgraph=True)
    assert_accurate(forward_and_backward(compiled, *tensors), *tensors, is_causal=True)
    assert_served(forward=1, backward=1)


@pytest.mark.gpu
def test_new_lengths_need_no_recompilation(attention):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(causal(attention), backend=counter, fullgraph=True, dynamic=True)
    for length in (200, 333, 90):
        tensors = Case(group=2, q_len=length, kv_len=length).tensors()
        assert_accurate(forward_and_backward(compiled, *tensors), *tensors, is_causal=True)
    assert counter.frame_count == 1
    assert_served(forward=3, backward=3)


@pytest.mark.gpu
def test_toggling_needs_no_recompilation():
    tensors = Case().tensors()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(causal(pytorch_attention), backend=counter, fullgraph=True)
    for setting in (tilewave.disable, tilewave.enable, tilewave.disable):
        with setting():
            assert_accurate(forward_and_backward(compiled, *tensors), *tensors, is_causal=True)
    assert counter.frame_count == 1
    assert_served(forward=1, backward=1)


def compile_whole(attention, backend="aot_eager", dynamic=False):
    def call(q, k, v, **options):
        return attention(q, k, v, **options)

    return torch.compile(call, backend=backend, fullgraph=True, dynamic=dynamic)


@pytest.mark.gpu
def test_masks_and_float32_in_a_graph(attention):
    case, wide = Case(q_len=197, kv_len=197), Case(q_len=197, kv_len=197, dtype=torch.float32)
    bias = random_mask((1, 4, 197, 197), "bias").requires_grad_()
    calls = {
        "documents": (case, documents(case.scores)),
        "lowest": (case, written_as("lowest", padding(case.scores))),
        "learned": (case, bias),
        "float32": (wide, padding(case.scores)),
    }
    with accuracy_checks(compile_whole(attention), copies=None) as check:
        for name, (inputs, mask) in calls.items():
            check(name, *inputs.tensors(), attn_mask=mask, enable_gqa=False)


@pytest.mark.gpu
def test_inductor_reaches_the_kernels_with_a_mask(attention):
    case = Case(group=2, q_len=197, kv_len=197)
    with accuracy_checks(compile_whole(attention, "inductor"), copies=None) as check:
        check(case, *case.tensors(), attn_mask=documents(case.scores))


@pytest.mark.gpu
def test_new_lengths_of_a_mask_need_no_recompilation(attention):
    counter = CompileCounterWithBackend("aot_eager")
    with accuracy_checks(compile_whole(attention, counter, dynamic=True), copies=None) as check:
        # All odd, since PyTorch itself may compile once more for rows that are aligned.
        for length in (201, 333, 91):
            case = Case(q_len=length, kv_len=length)
            check(case, *case.tensors(), attn_mask=documents(case.scores), enable_gqa=False)
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_direct_function_compiles_what_enable_leaves_to_pytorch():
    case = Case(group=2, dtype=torch.float32)
    compiled = compile_whole(tilewave.scaled_dot_product_attention)
    with accuracy_checks(compiled, copies=None) as check:
        check(case, *case.tensors(), attn_mask=left_padding(case.scores), dropout_p=0.1)
        check("5-D", *(t.unflatten(1, (2, 2)) for t in Case(head_dim=36).tensors()))


@pytest.mark.gpu
def test_equal_calls_with_dropout_are_not_merged():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(q, k, v):
        return [tilewave.scaled_dot_product_attention(q, k, v, dropout_p=0.5) for _ in range(2)]

    outs = twice(*(t.requires_grad_() for t in Case().tensors()[:3]))
    assert not torch.equal(*outs)
    assert_served(forward=2, backward=0)


def opcheck_arguments(name):
    """For tilewave::attention."""
    if name == "packed":
        return *(t.requires_grad_() for t in packed_qkv(2, 4, 100, 64)), None, 0.0, True, None
    dtype = torch.float32 if name == "float32" else torch.bfloat16
    case = Case(group=2, q_len=70, kv_len=50, head_dim=36, value_dim=24, dtype=dtype)
    inputs = [t.requires_grad_() for t in case.tensors()[:3]]
    if name == "float32":
        return *inputs, padding(case.scores), 0.0, False, 0.1
    bias = random_mask((1, *case.scores[1:]), "bias").requires_grad_()
    return *inputs, bias, 0.5 if name == "dropout" else 0.0, False, None


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["packed", "learned bias", "float32"])
def test_opcheck(name):
    report = torch.library.opcheck(torch.ops.tilewave.attention.default, opcheck_arguments(name))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_opcheck_with_dropout_and_of_the_backward():
    # The remaining check compares the values of two runs, which differ with dropout.
    tests = ("test_schema", "test_faketensor", "test_autograd_registration")
    ops, arguments = torch.ops.tilewave, opcheck_arguments("dropout")
    forward = torch.library.opcheck(ops.attention.default, arguments, test_utils=tests)

    inputs, options = [t.detach() for t in arguments[:4]], arguments[4:]
    saved = ops.attention(*inputs, *options)
    arguments = (torch.randn_like(saved[0]), None, *saved, True, *inputs, *options)
    backward = torch.library.opcheck(ops.attention_backward.default, arguments)
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}
