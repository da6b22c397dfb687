"""torch.compile and torch.export, of both functions and through enable()."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave
from accuracy import assert_accurate
from calls import forward_and_backward, sdpa_call
from cases import MANY_OPTIONS, MIXED, Case, OptionCase
from checks import accuracy_checks, assert_served, check_all
from inputs import HEADS_FIRST, TOKENS_FIRST, packed_qkv, random_view
from masks import documents, padding, random_mask, written_as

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


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_export_with_grouped_heads_and_any_length(is_packed):
    class Layer(torch.nn.Module):
        def forward(self, q, k, starts):
            return tilewave.attention(q, k, k, causal=True, cu_seqlens_q=starts)

    def inputs(length):
        if not is_packed:
            return torch.randn(2, 4, length, 16), torch.randn(2, 2, length, 16), None
        return torch.randn(length, 4, 16), torch.randn(length, 2, 16), torch.tensor([0, 3, length])

    dims = {0 if is_packed else 2: torch.export.Dim("length")}
    program = torch.export.export(
        Layer(), inputs(10), dynamic_shapes=(dims, dims, None), strict=False
    )
    longer = inputs(23)
    torch.testing.assert_close(program.module()(*longer), Layer()(*longer))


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
def test_toggling_needs_no_recompilation():
    tensors = Case().tensors()
    call = sdpa_call(*tensors, is_causal=True)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(causal(pytorch_attention), backend=counter, fullgraph=True)
    for setting in (tilewave.disable, tilewave.enable, tilewave.disable):
        with setting():
            assert_accurate(forward_and_backward(compiled, *tensors), call)
    assert counter.frame_count == 1
    assert_served(forward=1, backward=1)


def compile_whole(attention, backend="aot_eager", dynamic=False):
    def call(q, k, v, **options):
        return attention(q, k, v, **options)

    return torch.compile(call, backend=backend, fullgraph=True, dynamic=dynamic)


CAUSAL = Case(group=2, kv_len=None, causal=True)
MASKED = Case(kv_len=None, mask="documents")
OPTIONS = OptionCase(align="bottom_right", gaps=False, **MANY_OPTIONS)
PACKED = OPTIONS.but(q_len=MIXED)


def with_lengths(base, *pairs):
    # Sizes that are equal at first would be taken to be equal always.
    return [base.but(batch=3, group=3, q_len=q_len, kv_len=kv_len) for q_len, kv_len in pairs]


RAGGED = ((70, 0, 129, 33), (130, 9, 64, 40)), ((200, 90), (90, 150)), (MIXED, MIXED)
NEW_LENGTHS = {
    "causal": [CAUSAL.but(q_len=length) for length in (200, 333, 90)],
    # All odd, since PyTorch itself may compile once more for rows that are aligned.
    "masked": [MASKED.but(q_len=length, enable_gqa=False) for length in (201, 333, 91)],
    "dense": with_lengths(OPTIONS, (200, 333), (150, 90), (77, 77)),
    "packed": with_lengths(OPTIONS, *RAGGED),
}
FOR_INDUCTOR = {
    "causal": [CAUSAL],
    "masked": [MASKED.but(group=2, q_len=197)],
    "options": [PACKED.but(index_dtype=torch.int64), OPTIONS.but(softcap=None, mask="learned")],
}


def through_each_entry(table):
    """Gives a test some `cases`, and the `attention` of conftest.py, which those of sdpa use."""
    params = [
        pytest.param(entry, cases, id=f"{name}-{entry}")
        for name, cases in table.items()
        for entry in (["direct", "enabled"] if cases[0].is_sdpa else ["direct"])
    ]
    return pytest.mark.parametrize(("attention", "cases"), params, indirect=["attention"])


def check_compiled(attention, cases, backend="aot_eager", dynamic=False):
    """If `dynamic`, only the first may compile. The causal cases must need no copy."""
    __tracebackhide__ = True
    is_sdpa = cases[0].is_sdpa
    compiled = compile_whole(attention if is_sdpa else tilewave.attention, backend, dynamic)
    with accuracy_checks(compiled, copies=0 if cases[0].causal else None) as check:
        for index, case in enumerate(cases):
            with torch.compiler.set_stance("fail_on_recompile" if dynamic and index else "default"):
                check(case)


@pytest.mark.gpu
@through_each_entry(FOR_INDUCTOR)
def test_inductor_reaches_the_kernels(attention, cases):
    check_compiled(attention, cases, backend="inductor")


@pytest.mark.gpu
@through_each_entry(NEW_LENGTHS)
def test_new_lengths_need_no_recompilation(attention, cases):
    check_compiled(attention, cases, dynamic=True)


def test_new_packed_lengths_need_no_recompilation_on_the_cpu():
    compiled = compile_whole(tilewave.attention, dynamic=True)
    for index, case in enumerate(NEW_LENGTHS["packed"]):
        call = case.but(device="cpu").call()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_accurate(call.run(compiled), call)


@pytest.mark.gpu
def test_masks_and_float32_in_a_graph(attention):
    case = Case(q_len=197, kv_len=197, enable_gqa=False)
    bias = random_mask((1, 4, 197, 197), "bias").requires_grad_()
    masks = documents(case.scores), written_as("lowest", padding(case.scores)), bias
    for_float32 = padding(case.scores)
    with accuracy_checks(compile_whole(attention), copies=None) as check:
        for mask in masks:
            check(case, attn_mask=mask)
        check(case.but(dtype=torch.float32), attn_mask=for_float32)


@pytest.mark.gpu
def test_float32_and_padded_head_dims_in_a_graph():
    cases = [PACKED.but(dtype=torch.float32), PACKED.but(head_dim=36, value_dim=20, lse=None)]
    check_all(cases, compile_whole(tilewave.attention))


@pytest.mark.gpu
def test_direct_function_compiles_what_enable_leaves_to_pytorch():
    compiled = compile_whole(tilewave.scaled_dot_product_attention)
    with accuracy_checks(compiled, copies=None) as check:
        check(Case(group=2, dtype=torch.float32, mask="left padding", dropout_p=0.1))
        check(sdpa_call(*(t.unflatten(1, (2, 2)) for t in Case(head_dim=36).tensors())), "5-D")


@pytest.mark.gpu
def test_lengths_on_the_cpu_are_checked_in_a_graph():
    call = PACKED.but(lengths_on_cpu=True).call()
    compiled = compile_whole(tilewave.attention, "inductor", dynamic=None)
    assert_accurate(call.run_on_nan(compiled), call)
    call.options["cu_seqlens_q"][1] = -1
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[1\] is -1"):
        call.run(compiled)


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
