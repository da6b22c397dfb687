"""`tilewave.gemm`: its values, gradients, signals and refusals."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewave

gpu = pytest.mark.gpu
DTYPES = [torch.bfloat16, torch.float16]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])


def matrix(rows, columns, by_columns=False, dtype=torch.bfloat16, device="cuda"):
    """Small integers, whose products are exact, in aligned lines with NaN all around."""
    if by_columns:
        return matrix(columns, rows, False, dtype, device).T
    frame = torch.full((rows + 2, (columns + 23) // 8 * 8), torch.nan, dtype=dtype, device=device)
    return frame[1:-1, 8 : 8 + columns].copy_(torch.randint(-3, 4, (rows, columns), device=device))


def exact(a, b, bias=None):
    return (a.double() @ b.double() + (0 if bias is None else bias.double())).to(a.dtype)


def sizes(tile):
    edges = st.builds(lambda tiles, by: tiles * tile + by, st.integers(1, 5), st.integers(-1, 1))
    return st.one_of(st.integers(1, 9), edges, st.integers(1, 6 * tile))


@gpu
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(sizes(128), sizes(128), sizes(64)),
    by_columns=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from(DTYPES),
    has_bias=st.booleans(),
    free_sms=st.sampled_from([0, 3, 126, 130]),  # Few SMs take many tiles each, and wide ones.
)
def test_any_size_and_layout_is_exact(shape, by_columns, dtype, has_bias, free_sms):
    m, n, k = shape
    free_sms = min(free_sms, torch.cuda.get_device_properties().multi_processor_count - 2)
    a, b = matrix(m, k, by_columns[0], dtype), matrix(k, n, by_columns[1], dtype)
    bias = matrix(1, n, dtype=dtype)[0] if has_bias else None
    tilewave.stats(reset=True)
    out = tilewave.gemm(a, b, bias, free_sms=free_sms)
    assert out.is_contiguous()
    assert torch.equal(out, exact(a, b, bias))
    assert tilewave.stats()["gemm"] == {"served": 1, "handed_back": 0}
    assert tilewave.stats()["copies"] == (has_bias and n % 2)


@gpu
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(sizes(128), sizes(192), sizes(1024)),
    by_columns=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtype=st.sampled_from(DTYPES),
    is_wide=st.booleans(),
    free_sms=st.sampled_from([0, 90, 100]),
)
def test_long_sums_float32_results_and_adding_are_exact(
    shape, by_columns, dtype, is_wide, free_sms
):
    m, n, k = shape
    a, b = matrix(m, k, by_columns[0], dtype), matrix(k, n, by_columns[1], dtype)
    bias, out_dtype = matrix(1, n, dtype=dtype)[0], torch.float32 if is_wide else dtype
    product = a.double() @ b.double()
    out = tilewave.gemm(a, b, bias, out_dtype=out_dtype, free_sms=free_sms)
    assert out.dtype == out_dtype
    assert torch.equal(out, (product + bias).to(out_dtype))

    total = matrix(m, n, by_columns[2], out_dtype)
    expected = total + product.to(out_dtype)
    assert tilewave.gemm(a, b, add_to=total, free_sms=free_sms) is total
    assert torch.equal(total, expected)
    assert total._base.isnan().sum() == total._base.numel() - m * n


@gpu
@pytest.mark.parametrize("width", range(128, 257, 32))
@pytest.mark.parametrize("by_columns", [False, True])
def test_each_width_of_tile(width, by_columns):
    clusters = torch.cuda.get_device_properties().multi_processor_count // 2
    for n in clusters * width, clusters * width - 3:  # One wave of that width, and of no narrower.
        a, b, bias = matrix(250, 200), matrix(200, n, by_columns), matrix(1, n)[0]
        assert torch.equal(tilewave.gemm(a, b, bias), exact(a, b, bias))
        assert torch.equal(tilewave.gemm(a, b, add_to=matrix(250, n).zero_()), exact(a, b))
        assert torch.equal(tilewave.gemm(a, b, out_dtype=torch.float32), a.float() @ b.float())


# Each has fewer pairs of tiles than the GPU has clusters, or a last wave that is half empty.
SPLIT = [(768, 768, 12288), (3072, 768, 12288), (256, 128, 50000), (2560, 2304, 32768)]


@gpu
@pytest.mark.parametrize("shape", SPLIT, ids=str)
def test_a_sum_that_is_split_has_the_same_bits_in_every_run(shape):
    m, n, k = shape
    a, b = matrix(m, k, True).normal_(), matrix(k, n).normal_()
    multiply = partial(tilewave.gemm, a, b, out_dtype=torch.float32)
    first, truth = multiply(), a.double() @ b.double()
    whole = torch.ops.tilewave._banded_gemm(a, b, [m])
    assert not torch.equal(first.bfloat16(), whole), "it was not split"
    assert (first.bfloat16() - truth).norm() <= 1.01 * (whole - truth).norm()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = multiply()
    torch.cuda.synchronize()
    outs = []
    for stream in [torch.cuda.Stream() for _ in range(3)] * 10:  # So that parts end in any order.
        with torch.cuda.stream(stream):
            outs.append(multiply())
        graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(out, first) for out in (*outs, replayed))


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("by_columns", [(False, True), (False, False), (True, False), (True, True)])
def test_normal_data_is_as_accurate_as_cublas(dtype, by_columns):
    a = matrix(4100, 4200, by_columns[0], dtype).normal_()
    b = matrix(4200, 4360, by_columns[1], dtype).normal_()
    truth = a.double() @ b.double()
    out = tilewave.gemm(a, b)
    assert (out - truth).norm() <= 1.01 * (a @ b - truth).norm()
    in_bands = partial(torch.ops.tilewave._banded_gemm, a, b)
    assert torch.equal(in_bands([4100]), in_bands([1000, 4100], None, 50))


@gpu
@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
        lambda t: t[:1].expand(t.shape),
    ],
    ids=["strided", "misaligned", "expanded"],
)
def test_what_tma_cannot_address_is_copied(spoil):
    a, b, bias = spoil(matrix(200, 72)), spoil(matrix(72, 136)), spoil(matrix(1, 136)[0])
    assert torch.equal(tilewave.gemm(a, b, bias), exact(a, b, bias))
    assert tilewave.stats()["copies"] == 3


@gpu
def test_offsets_past_2_to_the_31():
    a, b = matrix(2**17 + 200, 8), matrix(8, 2**14)
    out = tilewave.gemm(a, b)
    assert torch.equal(out[-300:], exact(a[-300:], b))
    assert torch.equal(tilewave.gemm(out, b.T)[-300:], exact(out[-300:], b.T))


@gpu
@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_sizes(shape):
    m, n, k = shape
    a, b, bias = matrix(m, k), matrix(k, n), matrix(1, n)[0]
    assert torch.equal(tilewave.gemm(a, b, bias), exact(a, b, bias))
    assert torch.equal(tilewave.gemm(a, b), exact(a, b))


@gpu
def test_signals_every_band_but_the_last_and_leaves_the_counters_at_zero():
    a, b = matrix(3000, 200), matrix(200, 4104, True)
    words = torch.zeros(32, dtype=torch.int32, device="cuda")
    out = torch.ops.tilewave._banded_gemm(a, b, [1, 130, 1000, 2999, 3000], words)
    assert torch.equal(out, exact(a, b))
    assert words.tolist() == [1] * 4 + [0] * 28


@gpu
def test_streams_at_once_and_graph_replay():
    a, b = matrix(3000, 500), matrix(500, 4000)
    expected, outs = exact(a, b), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 5:
        with torch.cuda.stream(stream):
            outs.append(tilewave.gemm(a, b, free_sms=60))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outs)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tilewave.gemm(a, b)
    for _ in range(2):
        a.copy_(matrix(3000, 500))
        graph.replay()
        assert torch.equal(out, exact(a, b))


def layer(device):
    x = matrix(3 * 50, 72, device=device).reshape(3, 50, 72).contiguous()
    tensors = x, matrix(40, 72, device=device).clone(), matrix(1, 40, device=device)[0].clone()
    return [tensor.requires_grad_() for tensor in tensors]


@devices
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_of_a_linear_layer(device, is_compiled):
    def linear(x, weight, bias):
        return tilewave.gemm(x, weight.T, bias)

    if is_compiled:
        linear = torch.compile(linear, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = layer(device)
    grad = matrix(150, 40, device=device).reshape(3, 50, 40)
    grads = torch.autograd.grad(linear(*inputs), inputs, grad)
    expected = torch.autograd.grad(
        torch.nn.functional.linear(*(t.double() for t in inputs)), inputs, grad.double()
    )
    assert all(map(torch.equal, grads, expected))
    assert grads[1].is_contiguous()
    assert tilewave.stats()["gemm"]["served" if device == "cuda" else "handed_back"] == 3


@devices
def test_a_float32_result_has_gradients(device):
    inputs = x, weight, bias = layer(device)
    grad = matrix(150, 40, device=device).reshape(3, 50, 40)
    outs = (
        tilewave.gemm(x, weight.T, bias, out_dtype=torch.float32),
        torch.nn.functional.linear(*(t.float() for t in inputs)),
    )
    assert torch.equal(*outs)
    assert all(map(torch.equal, *(torch.autograd.grad(out, inputs, grad.float()) for out in outs)))


@devices
@pytest.mark.parametrize("is_compiled", [False, True])
def test_adding_to_a_float32_sum_under_autocast_is_counted(is_compiled, device):
    a, b = (matrix(*sizes, dtype=torch.float32, device=device) for sizes in [(9, 80), (80, 7)])
    total = torch.full((9, 7), 0.001, device=device)
    expected, add = total + a @ b, partial(tilewave.gemm, a, b)
    add = torch.compile(add, fullgraph=True, backend="aot_eager", disable=not is_compiled)
    with tilewave.FlopMeter() as meter, torch.autocast(device, torch.bfloat16):
        add(add_to=total)
    torch.testing.assert_close(total, expected)
    assert meter.total() == 2 * 9 * 80 * 7


@devices
def test_adding_to_a_factor_uses_its_old_values_and_autograd_notices(device):
    a = matrix(248, 248, device=device).sign()
    expected, loss = exact(a, a, a), (a * a.clone().requires_grad_()).sum()
    assert torch.equal(tilewave.gemm(a, a, add_to=a), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_and_second_derivatives(dtype):
    a, b, bias = (torch.randn(s, dtype=dtype, requires_grad=True) for s in [(3, 4), (2, 4), (2,)])
    for right in (b.T, b.T.contiguous()):
        assert torch.autograd.gradcheck(tilewave.gemm, (a, right, bias))
        assert torch.autograd.gradgradcheck(tilewave.gemm, (a, right, bias))


@devices
def test_opcheck_autocast_and_the_meter(device):
    x, weight, bias = layer(device)
    torch.library.opcheck(torch.ops.tilewave.gemm.default, (x[0].detach(), weight.T, bias, 0))
    with tilewave.FlopMeter() as meter, torch.autocast(device, torch.bfloat16):
        out = tilewave.gemm(x.float(), weight.T.float(), bias.float())
        out.sum().backward()
    assert torch.equal(out, exact(x, weight.T, bias))
    assert meter.total() == 3 * 2 * 150 * 40 * 72


@gpu
def test_float32_is_handed_back_unless_strict(monkeypatch):
    a, b = matrix(8, 8, dtype=torch.float32), matrix(8, 8, dtype=torch.float32)
    with pytest.raises(RuntimeError, match=r"this gemm would be handed back.*dtype float32"):
        tilewave.gemm(a, b)
    monkeypatch.delenv("TILEWAVE_STRICT")
    assert torch.equal(tilewave.gemm(a, b), a @ b)
    assert tilewave.stats()["gemm"] == {"served": 0, "handed_back": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(4)}, r"a has sizes \[4\] and b \[4, 3\], but they must be \[m, k\]"),
        ({"b": torch.ones(5, 3)}, r"a has sizes \[2, 4\] and b \[5, 3\]"),
        ({"b": torch.ones(4, 3).half()}, "b is float16 on cpu, but must be float32 on cpu"),
        ({"bias": torch.ones(4)}, r"bias has sizes \[4\], but must be \[3\]"),
        ({"bias": torch.ones(3, device="meta")}, "bias is float32 on meta"),
        ({"free_sms": -1}, "free_sms is -1"),
        ({"out_dtype": torch.half}, "out_dtype is float16, but must be float32 as a is"),
        ({"out_dtype": "float32"}, "out_dtype is 'float32', but must be a torch.dtype"),
        ({"add_to": torch.ones(3, 2)}, r"add_to has sizes \[3, 2\] on cpu, but must have \[2, 3\]"),
        ({"add_to": torch.ones(2, 3).double()}, "add_to is float64"),
        ({"add_to": torch.ones(2, 3, requires_grad=True)}, "add_to has no gradient"),
        ({"add_to": torch.ones(2, 3), "bias": torch.ones(3)}, "add_to cannot go with bias"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        tilewave.gemm(**{"a": torch.ones(2, 4), "b": torch.ones(4, 3), **change})


@gpu
def test_too_many_free_sms():
    with pytest.raises(ValueError, match=r"free_sms is 500, but must be from 0 to 1\d\d"):
        tilewave.gemm(matrix(8, 8), matrix(8, 8), free_sms=500)
