"""The operators behind `tilewave.fuse`: their kernels on a GPU, their definitions on the CPU."""

import subprocess
import sys
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewave
from tilewave._library import ops
from waits import no_waits

pytestmark = pytest.mark.kernels

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ACTIVATIONS = [
    F.silu,
    F.gelu,
    partial(F.gelu, approximate="tanh"),
    lambda x: x * (1.702 * x).sigmoid(),
]
REDUCTIONS = ["none", "sum", "mean"]
# What float32 arithmetic may lose, as a share of the largest result: 32 roundings.
FLOAT_ERROR = 2**-19


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


class Call(NamedTuple):
    """An operator and its formula, as functions of the inputs that get a gradient."""

    ours: object
    plain: object
    inputs: list
    roundings: int = 1


# Each of these makes a Call on x. `new(*shape)` gives a tensor of the same kind as x.
def rms_norm(x, new, dtype, offset=0.0, copies=False):
    return Call(
        lambda x, w: ops._norm(x, w, None, 1e-5, False, offset, False, dtype, False, copies)[0],
        lambda x, w: F.rms_norm(x, w.shape, w + offset, 1e-5),
        [x, new(x.size(-1))],
    )


def layer_norm(x, new, dtype):
    return Call(
        lambda x, w, b: ops._norm(x, w, b, 0.1, True, 0, False, dtype, False)[0],
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, 0.1),
        [x, new(x.size(-1)), new(x.size(-1))],
    )


def bare_norm(x, new, dtype):
    return Call(
        lambda x: ops._norm(x, None, None, 1e-5, False, 0, False, dtype, True)[0],
        lambda x: F.rms_norm(x, x.shape[-1:], None, 1e-5),
        [x],
    )


def rotated(x, cos, sin, interleaved=False):
    x, rest = x.tensor_split([cos.size(-1)], -1)
    if interleaved:
        other = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        other = torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    return torch.cat([x * cos + other * sin, rest], -1)


def rotary(x, new, dtype, interleaved=False, turned=None):
    turned = turned or x.size(-1)
    cos, sin = (new(*x.shape[-2:-1], turned) for _ in range(2))
    return Call(
        lambda x: ops._rotary(x, cos, sin, [], turned, interleaved, False, dtype, False),
        lambda x: rotated(x, cos, sin, interleaved),
        [x],
    )


def activation(x, new, dtype, kind):
    return Call(lambda x: ops._activation(x, None, None, kind, dtype), ACTIVATIONS[kind], [x])


def gated(x, new, dtype, kind=0):
    return Call(
        lambda x, up: ops._activation(x, up, None, kind, dtype),
        lambda x, up: ACTIVATIONS[kind](x) * up,
        [x, new(*x.shape)],
        roundings=2,
    )


def halves(x, new, dtype, gate):
    return Call(
        lambda x: ops._activation(x, None, gate, 0, dtype),
        lambda x: F.silu(x.chunk(2, -1)[gate]) * x.chunk(2, -1)[1 - gate],
        [x],
        roundings=2,
    )


def loss(x, new, dtype, reduction="none", copies=False):
    width = x.size(-1)
    labels = torch.randint(width, (x.numel() // width, 2), device=x.device)[:, 0]
    labels[1::3] = -7
    kind = REDUCTIONS.index(reduction)
    return Call(
        lambda x: ops._cross_entropy(x.reshape(-1, width), labels, kind, -7, copies)[0],
        lambda x: F.cross_entropy(
            x.reshape(-1, width), labels, ignore_index=-7, reduction=reduction
        ),
        [x],
    )


def head(x, new, dtype):
    return Call(
        lambda x, w, b: ops._head(x.flatten(0, -2), w, b),
        lambda x, w, b: F.linear(x.flatten(0, -2), w, b),
        [x, new(27, x.size(-1)), new(27)],
    )


ROW_LAYERS = {
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "rotary": rotary,
    "gated": gated,
    "halves": partial(halves, gate=0),
    "loss": loss,
    "copying_norm": partial(rms_norm, copies=True),
    "copying_loss": partial(loss, copies=True),
}
VARIANTS = {
    "gemma_norm": partial(rms_norm, offset=1.0),
    "bare_norm": bare_norm,
    "partial_rotary": partial(rotary, turned=16),
    "interleaved_rotary": partial(rotary, interleaved=True),
    **{f"activation_{kind}": partial(activation, kind=kind) for kind in range(4)},
    "gated_gelu": partial(gated, kind=2),
    "second_half": partial(halves, gate=1),
    "summed_loss": partial(loss, reduction="sum"),
    "mean_loss": partial(loss, reduction="mean"),
}


def each_of(layers):
    return pytest.mark.parametrize("layer", layers.values(), ids=list(layers))


every_operator = each_of(ROW_LAYERS | {"head": head})


def dense(x):
    return x


def permuted(x):
    return x.transpose(0, -2).contiguous().transpose(0, -2) if x.dim() > 1 else x


def by_columns(x):
    return torch.stack([x, x], -1)[..., 0]


def shifted(x):
    return F.pad(x, (1, 2), value=torch.nan)[..., 1:-2] if x.dim() else x


def expanded(x):
    return x[:1].expand_as(x) if x.dim() > 1 else x


def overlapping(x):
    return x.as_strided(x.shape, [1] * x.dim())


def make(layer, device, dtype=FP32, shape=(2, 3, 5, 48), layout=dense, out_dtype=None):
    def new(*shape):
        return layout(torch.randn(shape, dtype=dtype, device=device))

    call = layer(new(*shape), new, out_dtype or dtype)
    return call._replace(inputs=[each.requires_grad_() for each in call.inputs])


def exact(tensors):
    return [each.detach().double().requires_grad_(each.requires_grad) for each in tensors]


def gradients(out, inputs, grad, **options):
    return torch.autograd.grad(
        out, [each for each in inputs if each.requires_grad], grad, **options
    )


def assert_close(results, wanted, roundings=1):
    for result, want in zip(results, wanted, strict=True):
        info = torch.finfo(result.dtype)
        rtol = (1 + info.eps / 2) ** roundings - 1
        largest = want.abs().max().item() if want.numel() else 0
        # Where a factor is subnormal, its rounding is absolute.
        atol = FLOAT_ERROR * largest + info.tiny * rtol * max(1, largest)
        torch.testing.assert_close(result.double(), want, rtol=rtol, atol=atol)


def check(call, layout=dense, differentiate=gradients):
    """Compares both passes with float64. Nothing that they are given may change."""
    inputs, doubles = call.inputs, exact(call.inputs)
    out, want = call.ours(*inputs), call.plain(*doubles)
    grad = layout(torch.randn(out.shape, dtype=out.dtype, device=out.device))
    grad_before = grad.double()
    results = differentiate(out, inputs, grad)
    assert_close([out, *results], [want, *gradients(want, doubles, grad_before)], call.roundings)
    for given, before in zip([*inputs, grad], [*doubles, grad_before], strict=True):
        assert torch.equal(given.double(), before)
    return out


@each_of(ROW_LAYERS | VARIANTS)
def test_both_passes_match_float64(layer, device):
    for dtype, out_dtype in (BF16, BF16), (FP16, FP16), (FP32, FP32), (BF16, FP32):
        out = check(make(layer, device, dtype, out_dtype=out_dtype))
        assert out.dtype == (FP32 if out.dim() < 2 else out_dtype)
    counts = tilewave.stats()["layers"]
    assert (counts["served"], counts["handed_back"]) == ((4, 0) if device == "cuda" else (0, 4))


@each_of(ROW_LAYERS)
def test_any_rank_and_layout(layer, device):
    for shape in (32,), (5, 32), (3, 1, 10), (2, 3, 5, 32), (2, 1, 3, 2, 32), (2, 2, 3, 2, 10):
        for layout in dense, permuted, by_columns, shifted, expanded, overlapping:
            check(make(layer, device, BF16, shape, layout))
            check(make(layer, device, BF16, shape), layout)


@every_operator
def test_the_gradient_of_a_sum_has_no_strides(layer, device):
    check(make(layer, device), lambda grad: grad.new_full((), 3).expand_as(grad))


@every_operator
def test_no_rows(layer, device):
    for shape in (0, 16), (2, 0, 3, 16), (2, 0, 3, 2, 16):
        check(make(layer, device, shape=shape))


@every_operator
def test_any_input_may_be_frozen(layer, device):
    call = make(layer, device)
    for wanted in range(1, 2 ** len(call.inputs)):
        for index, each in enumerate(call.inputs):
            each.requires_grad_(bool(wanted >> index & 1))
        check(call)
        check(call, differentiate=partial(gradients, create_graph=True))
    with torch.inference_mode():
        assert_close([call.ours(*call.inputs)], [call.plain(*exact(call.inputs))])


@every_operator
def test_second_derivatives(layer, device):
    call = make(layer, device)
    grad = torch.randn_like(call.ours(*call.inputs), requires_grad=True)

    def second(function, inputs):
        first = gradients(function(*inputs[:-1]), inputs[:-1], inputs[-1], create_graph=True)
        penalty = sum(each.square().sum() for each in first)
        return gradients(penalty, inputs, None, materialize_grads=True)

    inputs = [*call.inputs, grad]
    assert_close(second(call.ours, inputs), second(call.plain, exact(inputs)))


@every_operator
def test_a_batch_of_gradients(layer, device):
    def first_of_batch(out, inputs, grad):
        batch = gradients(out, inputs, torch.stack([2 * grad, grad]), is_grads_batched=True)
        return [each[0] - each[1] for each in batch]

    check(make(layer, device), differentiate=first_of_batch)


@every_operator
def test_a_backward_pass_under_a_dispatch_mode(layer, device):
    def counted(*arguments):
        with FlopCounterMode(display=False) as counter:
            results = gradients(*arguments)
        assert counter.get_total_flops() == (4 * 30 * 27 * 48 if layer is head else 0)
        return results

    check(make(layer, device, FP32 if layer is head else BF16), differentiate=counted)


@every_operator
@pytest.mark.parametrize("layout", [permuted, by_columns, torch.Tensor.contiguous])
def test_hooks_may_change_the_layout_of_what_is_saved(layer, layout, device):
    call = make(layer, device, layout=shifted)

    def hooked(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, layout):
            return call.ours(*inputs)

    check(call._replace(ours=hooked))


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@every_operator
def test_compiled_autograd(layer):
    def compiled(*arguments):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            return gradients(*arguments)

    check(make(layer, "cuda"), differentiate=compiled)


@every_operator
def test_checkpointing(layer, device):
    call = make(layer, device)
    check(call._replace(ours=partial(checkpoint, call.ours, use_reentrant=False)))


@each_of({"layer_norm": layer_norm, "gated": gated, "loss": loss, "head": head})
def test_an_input_that_changed_fails_the_backward_pass(layer, device):
    call = make(layer, device)
    out = call.ours(*call.inputs)
    call.inputs[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_of({name: layer for name, layer in ROW_LAYERS.items() if name.startswith("copying")})
def test_a_copy_outlasts_a_change_of_the_input_and_every_pass_but_the_last(layer, device):
    call = make(layer, device)
    inputs = exact(call.inputs)
    out, want = call.ours(*call.inputs), call.plain(*inputs)
    grad = torch.randn_like(out)
    call.inputs[0].data.zero_()
    for retain_graph in True, True, False:
        assert_close(
            gradients(out, call.inputs, grad, retain_graph=retain_graph),
            gradients(want, inputs, grad.double(), retain_graph=True),
        )
    assert not call.inputs[0].any()


@pytest.mark.gpu
def test_the_gradient_of_the_logits_takes_the_place_of_their_copy():
    call = make(partial(loss, copies=True), "cuda", BF16, (512, 4099))
    out = call.ours(*call.inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients(out, call.inputs, torch.ones_like(out))
    assert torch.cuda.max_memory_allocated() - before < call.inputs[0].nbytes / 10


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_layer_norm_of_rows_that_start_far_from_their_mean(dtype, device):
    """The backward kernel first takes the mean of eight elements for that of the row."""
    call = make(layer_norm, device, dtype, (4, 8192))
    x = call.inputs[0].detach()
    x[0] += 100
    x[1, :8], x[2, 0], x[3] = 3000, -3000, 7
    check(call)


def test_one_tensor_may_be_both_gate_and_up(device):
    call = make(gated, device)
    both = Call(lambda x: call.ours(x, x), lambda x: call.plain(x, x), call.inputs[:1])
    check(both)
    check(both, differentiate=partial(gradients, create_graph=True))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_forward_passes_round_where_eager_does(dtype, device):
    x, up, cos, sin = torch.randn(4, 64, 256, dtype=dtype, device=device)
    weight, normed = up[0], F.rms_norm(x.float(), [256], None, 1e-6)
    norm = partial(ops._norm, x, weight, None, 1e-6, False)
    pairs = [
        (norm(0, True, dtype, False)[0], weight * normed.to(dtype)),
        (norm(1, False, dtype, False)[0], ((1 + weight.float()) * normed).to(dtype)),
        (ops._activation(x, up, None, 0, dtype), F.silu(x) * up),
    ]
    # Only a value at the middle between two others may round the other way. Without one of the
    # roundings, a quarter would differ.
    assert all((ours != eager).float().mean() < 0.01 for ours, eager in pairs)
    ours = ops._rotary(x, cos, sin, [], 256, False, True, dtype, False)
    assert torch.equal(ours, rotated(x, cos, sin))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("shape", "table", "new_dims"),
    [
        ((2, 5, 5), (2, 5), [1]),
        ((2, 5, 5), (2, 5), [2]),
        ((2, 3, 5), (1, 5), [1]),
        ((2, 5, 3), (5,), [0, 2]),
        ((2, 3, 1), (2, 1), [1]),
        ((2, 1, 3), (2, 1), [2]),
        ((2, 1, 5), (2, 5), [1]),
        ((5, 3), (5,), [-2]),
    ],
)
def test_rotary_tables_broadcast_over_the_heads(shape, table, new_dims, interleaved, device):
    x = permuted(torch.randn(*shape, 40, dtype=BF16, device=device)).requires_grad_()
    for columns in 32, 16:
        cos, sin = whole = torch.randn(2, *table, columns, device=device)
        if columns == 16:
            whole = whole.repeat_interleave(2, -1) if interleaved else whole.tile(2)
        whole = whole.unbind()
        for dim in new_dims:
            whole = [each.unsqueeze(dim) for each in whole]
        options = {
            "rotary_dim": 32,
            "interleaved": interleaved,
            "rounds": True,
            "contiguous": False,
        }
        ours = partial(ops._rotary, cos=cos, sin=sin, new_dims=new_dims, dtype=FP32, **options)
        check(
            Call(ours, partial(rotated, cos=whole[0], sin=whole[1], interleaved=interleaved), [x])
        )


def test_results_keep_the_order_of_their_input_unless_told(device):
    x = torch.randn(2, 5, 3, 16, device=device).transpose(1, 2).requires_grad_()
    table = torch.randn(5, 16, device=device)

    def norm(contiguous):
        return ops._norm(x, None, None, 1e-6, False, 0, False, FP32, contiguous)[0]

    turn = partial(ops._rotary, x, table, table, [], 16, False, False, FP32)
    for operator in norm, turn:
        assert operator(False).stride() == x.stride()
        out = operator(True)
        assert out.is_contiguous()
        if device == "cuda":
            assert gradients(out, [x], out)[0].stride() == x.stride()


def signs(*shape, **options):
    """Of -1, 0 and 1, so that short sums of products are exact in any order."""
    return torch.randint(-1, 2, shape).to(**options).requires_grad_()


@pytest.mark.parametrize("vocabulary", [8, 9, *range(120, 128)])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_head_is_exact_for_every_remainder(vocabulary, dtype, device):
    new = partial(signs, dtype=dtype, device=device)
    for rows, layout, has_bias in (1, dense, True), (37, shifted, True), (64, dense, False):
        inputs = [new(rows, 64), new(vocabulary, 64), new(vocabulary)][: 2 + has_bias]
        out = ops._head(*[*inputs, None][:3])
        doubles, grad = exact(inputs), layout(new(rows, vocabulary))
        want = F.linear(*doubles)
        assert out.is_contiguous()
        results = out, *gradients(out, inputs, grad)
        assert_close(results, [want, *gradients(want, doubles, grad.double())], roundings=0)


@pytest.mark.parametrize("vocabulary", range(1000, 1008))
def test_the_loss_hands_the_head_a_gradient_that_it_can_use(vocabulary, device):
    check(make(partial(loss, reduction="mean"), device, BF16, (19, vocabulary)))
    x, weight = (
        torch.randn(rows, 16, device=device, requires_grad=True) for rows in (19, vocabulary)
    )
    labels = torch.randint(vocabulary - 12, vocabulary, (19,), device=device)
    check(
        Call(
            lambda x, w: ops._cross_entropy(ops._head(x / 4, w, None), labels, 2, -100)[0],
            lambda x, w: F.cross_entropy(F.linear(x / 4, w), labels),
            [x, weight],
        )
    )


def test_autocast_casts_the_head_as_it_does_a_linear_layer(device):
    inputs = [signs(*shape, dtype=FP32, device=device) for shape in ((9, 16), (27, 16), (27,))]
    with torch.autocast(device, BF16):
        ours, eager = ops._head(*inputs), F.linear(*inputs)
    grad = signs(9, 27, dtype=BF16, device=device)
    results = [(out, gradients(out, inputs, grad, retain_graph=True)) for out in (ours, eager)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_bad_calls_are_refused(device):
    x = torch.randn(2, 3, 7, device=device)
    labels = torch.zeros(2, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match="gate_half needs an even width"):
        ops._activation(x, None, 0, 0, FP32)
    with pytest.raises(ValueError, match=r"must be \[rows, vocabulary\]"):
        ops._cross_entropy(x, labels, 2, -100)
    with pytest.raises(ValueError, match="must have 8 or more"):
        ops._head(x[0], x[1], None)
    table = torch.randn(3, 6, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="cos and sin get no gradient"):
        ops._rotary(x, table, table, [], 6, False, False, FP32, False)


@pytest.mark.gpu
@every_operator
def test_a_cuda_graph_replays_both_passes_and_the_host_never_waits(layer):
    call = make(layer, "cuda")

    def step():
        leaves = [each.detach().requires_grad_() for each in call.inputs]
        out = call.ours(*leaves)
        return out.detach(), *gradients(out, leaves, out.detach())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    call.inputs[0].detach().normal_()
    graph.replay()
    with no_waits("cuda"):
        direct = step()
    assert_close(captured, [each.double() for each in direct])


@pytest.mark.gpu
def test_offsets_past_32_bits():
    """Eight rows are repeated, so their results must be. One test, since it takes 15 GiB."""
    weight = torch.randn(4096, dtype=BF16, device="cuda")
    table = weight[:128]
    vocabulary = signs(50257, 64, dtype=BF16, device="cuda").detach()

    def repeats(operator, width, widest=None):
        few = signs(8, width, dtype=BF16, device="cuda")
        results = []
        for x in few, few.detach().repeat(2**28 // (widest or width) + 2, 1).requires_grad_():
            out = operator(x)
            # The head's backward products are cuBLAS's, whose rounding depends on their sizes.
            results.append([out] if widest else [out, *gradients(out, [x], out.detach())])
        with torch.no_grad():
            pairs = zip(*results, strict=True)
            return all((many.unflatten(0, (-1, 8)) == one).all() for one, many in pairs)

    def losses(x):
        return ops._cross_entropy(x, x.new_full(x.shape[:1], 50256, dtype=torch.int64), 0, -100)[0]

    assert repeats(
        lambda x: ops._norm(x, weight, weight, 0.1, True, 0, False, BF16, False)[0], 4096
    )
    assert repeats(lambda x: ops._rotary(x, table, table, [], 128, False, True, BF16, False), 128)
    assert repeats(lambda x: ops._activation(x, None, None, 0, BF16), 4096)
    assert repeats(losses, 50257)
    assert repeats(lambda x: ops._head(x, vocabulary, None), 64, widest=50257)
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_label_out_of_range_fails():
    """In a process of its own, since a failed assertion ends the CUDA context."""
    script = """
import torch, tilewave
logits, labels = torch.zeros(2, 9, device="cuda"), torch.tensor([0, 9], device="cuda")
print(torch.ops.tilewave._cross_entropy(logits, labels, 2, -100)[0].item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0
    assert "a label must be a column or ignore_index" in done.stdout + done.stderr
