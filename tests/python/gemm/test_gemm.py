"""`tilewave.gemm`: its values, gradients, signals and refusals."""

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
    assert (tilewave.stats()["copies"] == 0) == (n % 8 == 0)


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("by_columns", [(False, True), (False, False), (True, False), (True, True)])
def test_normal_data_is_as_accurate_as_cublas(dtype, by_columns):
    a = matrix(4100, 4200, by_columns[0], dtype).normal_()
    b = matrix(4200, 4360, by_columns[1], dtype).normal_()
    truth = a.double() @ b.double()
    out = tilewave.gemm(a, b)
    assert (out - truth).norm() <= 1.01 * (a @ b - truth).norm()
    assert torch.equal(out, tilewave.gemm(a, b, free_sms=50))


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
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        tilewave.gemm(**{"a": torch.ones(2, 4), "b": torch.ones(4, 3), **change})


@gpu
def test_too_many_free_sms():
    with pytest.raises(ValueError, match=r"free_sms is 500, but must be from 0 to 1\d\d"):
        tilewave.gemm(matrix(8, 8), matrix(8, 8), free_sms=500)
