"""`tilewave.attention` under torch.compile."""

import pytest
import torch

import tilewave
from option_cases import MIXED, OptionCase, on_gpu
from option_checks import assert_counted, run_on_nan
from option_reference import assert_accurate

pytestmark = pytest.mark.usefixtures("fresh_compiler")

ALL = {
    "window": (90, 5),
    "align": "bottom_right",
    "softcap": 5.0,
    "sinks": torch.float32,
    "lse": "used",
    "gaps": False,
}


def layer(q, k, v, **options):
    return tilewave.attention(q, k, v, **options)


def assert_compiled_calls_are_accurate(cases, *, dynamic, backend):
    """If `dynamic`, only the first may compile."""
    __tracebackhide__ = True
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=backend)
    for index, case in enumerate(cases):
        call = case.call()
        with torch.compiler.set_stance("fail_on_recompile" if dynamic and index else "default"):
            assert_accurate(run_on_nan(call, compiled), call)
    if cases[0].device == "cuda":
        assert_counted("cuda", len(cases), len(cases))


LENGTHS = {
    "dense": [(200, 333), (150, 90), (77, 77)],
    "packed": [((70, 0, 129, 33), (130, 9, 64, 40)), ((200, 90), (90, 150)), (MIXED, MIXED)],
}


@pytest.mark.parametrize(
    ("device", "form"),
    [("cpu", "packed"), *(pytest.param("cuda", form, marks=pytest.mark.gpu) for form in LENGTHS)],
)
def test_new_lengths_need_no_recompilation(device, form):
    # Sizes that are equal at first would be taken to be equal always.
    base = OptionCase(device, batch=3, group=3, **ALL)
    cases = [base.but(q_len=q_len, kv_len=kv_len) for q_len, kv_len in LENGTHS[form]]
    assert_compiled_calls_are_accurate(cases, backend="aot_eager", dynamic=True)


@on_gpu
def test_inductor_reaches_the_kernels(base):
    base = base.but(**ALL)
    cases = [base.but(q_len=MIXED, index_dtype=torch.int64), base.but(softcap=None, mask="learned")]
    assert_compiled_calls_are_accurate(cases, backend="inductor", dynamic=False)


@on_gpu
def test_float32_and_padded_head_dims_in_a_graph(base):
    base = base.but(q_len=MIXED, **ALL)
    cases = [base.but(dtype=torch.float32), base.but(head_dim=36, value_dim=20, lse=None)]
    assert_compiled_calls_are_accurate(cases, backend="aot_eager", dynamic=False)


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


@on_gpu
def test_lengths_on_the_cpu_are_checked_in_a_graph(base):
    call = base.but(q_len=MIXED, lengths_on_cpu=True, **ALL).call()
    compiled = torch.compile(layer, fullgraph=True)
    assert_accurate(run_on_nan(call, compiled), call)
    call.options["cu_seqlens_q"][1] = -1
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[1\] is -1"):
        call.run(compiled)
