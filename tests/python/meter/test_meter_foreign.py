"""Work in other libraries' kernels is counted, or else every figure says that it is a bound."""

import os
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config as inductor_config

from flop_counts import Counts, alike, fused, in_phase, measure, visible
from metering import PRODUCT, notes, product, split
from tilewave import FlopMeter
from tilewave._meter import foreign

gpu = pytest.mark.gpu
FIGURES = {"useful", "conventional", "executed", "mfu", "conventional_mfu", "hfu"}
FIGURES |= {"useful_tflops", "conventional_tflops", "executed_tflops"}


def metered(step, **options):
    with FlopMeter(peak_tflops=1, **options) as meter:
        for _ in range(2):
            product()
            step()
            meter.step()
    return meter


def transform():
    torch.fft.fft(torch.ones(8))


def test_a_bound_is_marked_wherever_its_figure_appears(tmp_path):
    meter = metered(transform)
    summary = meter.to_dict()
    for figures in (summary, summary["whole_run"], meter.last_step()):
        assert figures["bounds"] == dict.fromkeys(FIGURES, "lower")
    useful = next(line for line in meter.report().splitlines() if line.startswith("useful"))
    assert useful.count(">=") == 5
    meter.plot(tmp_path / "mfu.svg")
    assert "MFU (useful work): a lower bound" in (tmp_path / "mfu.svg").read_text()


def test_a_report_with_nothing_missed_has_no_note(tmp_path):
    meter = metered(product)
    summary = meter.to_dict()
    assert (summary["bounds"], summary["total_bounds"], summary["notes"]) == ({}, {}, [])
    meter.plot(tmp_path / "mfu.svg")
    assert ">=" not in meter.report()
    assert "bound" not in (tmp_path / "mfu.svg").read_text()


def test_only_the_figures_that_missed_work_are_bounds():
    class Transforming(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            transform()

    optimizer = Transforming([torch.ones(1, requires_grad=True)])
    assert set(metered(optimizer.step).to_dict()["bounds"]) == {
        "executed",
        "executed_tflops",
        "hfu",
    }
    given = metered(transform, model_flops=PRODUCT).to_dict()
    assert set(given["bounds"]) == FIGURES - {"mfu", "useful_tflops"}
    at_the_start = metered(
        partial(lambda calls: next(calls)(), iter([transform, product])), warm_up_steps=1
    )
    summary = at_the_start.to_dict()
    assert (summary["bounds"], summary["total_bounds"]["useful"]) == ({}, "lower")


def test_a_figure_with_both_faults_is_neither_bound():
    def step():
        q = torch.ones(1, 1, 4, 4, device="meta")
        torch.nn.functional.scaled_dot_product_attention(q, q, q, q)
        transform()

    bounds = metered(step).to_dict()["bounds"]
    assert (bounds["mfu"], bounds["conventional_mfu"]) == ("either", "lower")


def test_a_kernel_in_place_of_the_meters_makes_a_bound():
    def theirs(a, b):
        return (a * b).sum()

    with FlopMeter(), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("dot", theirs, "BackendSelect", allow_override=True)
        meter = metered(lambda: torch.ones(3) @ torch.ones(3))
    assert meter.to_dict()["bounds"]["mfu"] == meter.last_step()["bounds"]["mfu"] == "lower"
    assert "any call of aten::dot" in notes(meter)
    assert metered(product).to_dict()["bounds"] == {}


def test_a_librarys_products_are_named_however_it_is_imported(python, tmp_path):
    (tmp_path / "deep_gemm.py").write_text("fp8_gemm_nt = len\n")
    (tmp_path / "grouped_gemm_backend.py").write_text("gmm = abs\nsort = abs\n")
    script = """
import tilewave
from deep_gemm import fp8_gemm_nt
with tilewave.FlopMeter() as meter:
    assert fp8_gemm_nt([]) == 0
    import grouped_gemm_backend as backend
    assert (backend.gmm(-1), backend.sort(-2)) == (1, 2)
assert backend.gmm(-3) == 3
print(meter.to_dict()["uncounted"])
"""
    assert (
        python("-c", script).stdout
        == "{'deep_gemm.fp8_gemm_nt': 1, 'grouped_gemm_backend.gmm': 1}\n"
    )


@pytest.fixture
def triton_kernels(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    (tmp_path / "two_kernels.py").write_text("""
import triton
import triton.language as tl

@triton.jit
def square(tile):
    return tl.dot(tile, tile)

@triton.jit
def multiplies(x):
    at = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(at, square(tl.load(at)))

@triton.jit
def adds(x):
    tl.store(x, tl.load(x) + 1)
""")
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("two_kernels")
    del sys.modules["two_kernels"]


def test_a_triton_kernels_products_are_found_in_its_code(triton_kernels):
    import triton
    from triton.backends.compiler import GPUTarget

    def has_products(function):
        source = triton.compiler.ASTSource(function, {"x": "*fp32"})
        return foreign._has_products(triton.compile(source, GPUTarget("cuda", 90, 32)))

    assert has_products(triton_kernels.multiplies)
    assert not has_products(triton_kernels.adds)


@gpu
def test_a_triton_kernel_that_multiplies_is_named(triton_kernels):
    x = torch.zeros(16, 16, device="cuda")
    triton_kernels.multiplies[(1,)](x)  # It is compiled before the meter opens.
    assert metered(lambda: triton_kernels.adds[(1,)](x)).to_dict()["bounds"] == {}
    summary = metered(lambda: triton_kernels.multiplies[(1,)](x)).to_dict()
    assert summary["uncounted"] == {"Triton kernel multiplies": 2}
    assert summary["bounds"]["mfu"] == "lower"


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", {"max_autotune": True, "max_autotune_gemm_backends": "CPP"}),
        ("cpu", {"cpp_wrapper": True}),
        pytest.param(
            "cuda", {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}, marks=gpu
        ),
    ],
    ids=["template", "cpp_wrapper", "triton"],
)
def test_products_in_inductors_own_kernels_are_named(device, settings):
    layer, x = torch.nn.Linear(32, 32, device=device), torch.ones(16, 32, device=device)
    with torch.no_grad(), inductor_config.patch(settings | {"freezing": device == "cpu"}):
        summary = metered(partial(torch.compile(layer), x)).to_dict()
    assert summary["bounds"]["mfu"] == "lower"
    assert [(name.split()[0], calls) for name, calls in summary["uncounted"].items()] == [
        ("Inductor's", 2)
    ]


@pytest.fixture
def flash_operators():
    """With the names that FlashAttention-2 gives its operators and their arguments."""
    schemas = {
        "_flash_attn_forward": "Tensor q, Tensor k, Tensor v",
        "_flash_attn_varlen_backward": "Tensor dout, Tensor q, Tensor k, Tensor v, "
        "Tensor cu_seqlens_q, Tensor cu_seqlens_k",
    }
    options = "bool causal, SymInt window_size_left, SymInt window_size_right, Tensor? block_table"
    namespace = f"flash_attn_{os.urandom(4).hex()}"
    library = torch.library.Library(namespace, "DEF")
    for name, schema in schemas.items():
        library.define(f"{name}({schema}, {options}=None) -> Tensor")
        library.impl(name, lambda first, *_: first.clone(), "CPU")
    yield getattr(torch.ops, namespace)
    assert library  # It lives until here.


def test_flash_attentions_operators(flash_operators):
    q, k = torch.ones(2, 5, 4, 8), torch.ones(2, 9, 2, 8)
    reading = measure(flash_operators._flash_attn_forward, q, k, k, True, 3, -1)
    assert reading.forward == fused([visible(5, 9, 3, 0, from_end=True)], 2 * 4, 8, 8)[0]
    starts, rows = torch.tensor([0, 2, 9], dtype=torch.int32), [k[0]] * 4
    reading = measure(
        flash_operators._flash_attn_varlen_backward, *rows, starts, starts, True, -1, -1
    )
    assert reading.forward == fused([visible(n, n, right=0) for n in (2, 7)], 2, 8, 8)[1]
    paged = metered(partial(flash_operators._flash_attn_forward, q, k, k, True, -1, -1, starts))
    assert paged.to_dict()["bounds"]["mfu"] == "lower"


@gpu
def test_flash_attention_3():
    interface = pytest.importorskip("flash_attn_interface")
    q = torch.randn(2, 200, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    reading = measure(interface.flash_attn_func, q, q, q, causal=True, window_size=(30, 0))
    assert reading.passes == fused([visible(200, 200, 30, 0)], 2 * 4, 64, 64)
    rows, starts = q[0], torch.tensor([0, 70, 200], dtype=torch.int32, device="cuda")
    packed = rows, rows, rows, starts, starts, 130, 130
    reading = measure(interface.flash_attn_varlen_func, *packed, causal=True)
    assert reading.passes == fused([visible(n, n, right=0) for n in (70, 130)], 4, 64, 64)


TOKENS, CHOICES, EXPERTS, WIDTH, INNER = 96, 2, 4, 128, 64
GATE_AND_UP, DOWN = (2 * TOKENS * CHOICES * WIDTH * n * INNER for n in (2, 1))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_ligers_experts(device, is_frozen, monkeypatch):
    class StandIn(torch.autograd.Function):
        @staticmethod
        def forward(_ctx, x, *_):
            return x @ torch.eye(WIDTH)

        @staticmethod
        def backward(_ctx, grad):
            return grad, None, None, None, None

    module = SimpleNamespace(LigerFusedMoEFunction=StandIn)
    if device == "cuda":
        monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "0")
        module = pytest.importorskip("liger_kernel.ops.fused_moe")
    else:
        foreign._count_ligers_experts(module)
    new = partial(torch.randn, device=device, dtype=torch.bfloat16 if device == "cuda" else None)
    shapes = (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    weights = [new(shape, requires_grad=not is_frozen) for shape in shapes]
    scores, choices = new(TOKENS, EXPERTS).topk(CHOICES)
    x = new(TOKENS, WIDTH, requires_grad=True)
    reading = measure(
        lambda: module.LigerFusedMoEFunction.apply(x, *weights, choices.int(), scores)
    )
    forward = GATE_AND_UP + DOWN
    useful = forward if is_frozen else 2 * forward
    assert reading.passes == (alike(forward), Counts(useful, useful, 2 * forward))


@gpu
def test_ligers_head():
    liger = pytest.importorskip("liger_kernel.transformers")
    new = partial(torch.randn, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(1000, (TOKENS,), device="cuda")
    loss = liger.LigerFusedLinearCrossEntropyLoss()
    reading = measure(loss, new(1000, WIDTH), new(TOKENS, WIDTH), labels)
    assert sum(counts.useful for counts in reading.passes) == 3 * 2 * TOKENS * WIDTH * 1000


class HeadInChunks(torch.autograd.Function):
    """Each row's log-sum-exp. Like TRL's head, it computes the logits again in its backward."""

    @staticmethod
    def forward(ctx, x, weight):
        out = torch.stack([(x @ part.T).logsumexp(1) for part in weight.split(8)]).logsumexp(0)
        ctx.save_for_backward(x, weight, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, out = ctx.saved_tensors
        grads = [(x @ part.T - out[:, None]).exp() * grad[:, None] for part in weight.split(8)]
        grad_x = sum(map(torch.mm, grads, weight.split(8)))
        return grad_x, torch.cat([each.T @ x for each in grads]) if ctx.needs_input_grad[
            1
        ] else None


@pytest.mark.parametrize("is_frozen", [False, True])
def test_logits_that_a_head_computes_again_are_not_useful(is_frozen):
    x, weight = (
        torch.randn(8, 8, requires_grad=True),
        torch.randn(20, 8, requires_grad=not is_frozen),
    )
    with FlopMeter() as meter:
        HeadInChunks.apply(x, weight).sum().backward()
    once = 2 * 8 * 8 * 20
    gradients = once if is_frozen else 2 * once
    assert split(meter, "phase") == {"forward": once, "recompute": once, "backward": gradients}
    assert meter.total() == once + gradients


@pytest.mark.parametrize("sizes", [(12, 8, 8), (8, 8, 16)], ids=str)
def test_gradients_whose_operands_are_copied_into_one_layout_stay_useful(sizes):
    def multiply(left, right):  # As FP8's products need them.
        return left.contiguous() @ right.T.contiguous().T

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return multiply(x, weight.T)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return multiply(grad, weight), multiply(grad.T, x)

    tokens, width, columns = sizes
    x, weight = (torch.ones(rows, width, requires_grad=True) for rows in (tokens, columns))
    assert measure(Linear.apply, x, weight).backward == alike(2 * 2 * tokens * width * columns)


def test_gradients_with_the_form_of_a_forward_product_stay_useful():
    class TwoProducts(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            ctx.save_for_backward(q, k, v, scores := q @ k.T)
            return scores @ v

        @staticmethod
        def backward(ctx, grad):
            q, k, v, scores = ctx.saved_tensors
            grad_scores = grad @ v.T
            return grad_scores @ k, grad_scores.T @ q, scores.T @ grad

    with FlopMeter() as meter:
        TwoProducts.apply(*torch.randn(3, 8, 8, requires_grad=True)).backward(torch.ones(8, 8))
    assert in_phase(meter.to_dict()["region"], "backward") == alike(4 * 2 * 8**3)
