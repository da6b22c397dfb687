"""`tilewave.attention` with determinism, graphs, autocast, checkpoints and the meter; its costs."""

import dataclasses
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilewave
from checks import deterministic
from flop_counts import measure
from option_cases import (
    MIXED,
    either_device,
    every_dtype,
    every_family_on_gpu,
    every_kernel_on_gpu,
    on_gpu,
)
from option_checks import assert_counted, differing, option_checks, run_on_nan
from option_reference import Definition, assert_accurate

ALL = {"window": (90, 5), "softcap": 5.0, "sinks": torch.float32, "lse": "used"}
dense_and_packed = pytest.mark.parametrize("q_len", [200, MIXED], ids=["dense", "packed"])


@every_kernel_on_gpu
@pytest.mark.parametrize("q_len", [1500, (700, 0, 33, 1400, 129)], ids=["dense", "packed"])
def test_deterministic_gradients_are_identical(base, q_len):
    base = base.but(q_len=q_len, group=4, sinks=torch.float32, lse="used")
    for case in (base, base.but(causal=True, softcap=5.0), base.but(window=(400, 130))):
        first, *others = (run_on_nan(case.but(deterministic=True).call()) for _ in range(3))
        with deterministic():
            others.append(case.call().run())
        assert [differing(first, other) for other in others] == [[]] * 3, case
    assert_counted("cuda", 12, 12)


@every_family_on_gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"q_len": 200},
        {"q_len": 1, "kv_len": 3000},
        {},
        {"index_dtype": torch.int64},
        {"lengths_on_cpu": True},
    ],
    ids=["dense", "decoding", "packed", "int64", "lengths on the CPU"],
)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_host_never_waits(base, changes):
    case = base.but(**{"q_len": MIXED} | ALL | changes, dropout_p=0.1, deterministic=True)
    call = case.call()
    call.run()
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)  # Clock cycles: about a quarter of a second.
    slept = torch.cuda.Event()
    slept.record()
    # The debug mode names the culprit, but sees only the waits that go through PyTorch.
    torch.cuda.set_sync_debug_mode("error")
    try:
        call.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not slept.query()
    assert_counted("cuda", 2, 2)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@on_gpu
@pytest.mark.parametrize("is_watched", [False, True], ids=["eager", "dispatch mode"])
def test_host_never_waits_for_pinned_lengths_and_may_rewrite_them(base, is_watched):
    call = base.but(q_len=MIXED, lengths_on_cpu=True).call()
    starts, operators = call.options["cu_seqlens_q"].pin_memory(), Operators()
    attend = partial(tilewave.attention, call.q, call.k, call.v, cu_seqlens_q=starts)
    with Operators():  # The first use of a mode imports for seconds.
        expected = attend()
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)
    slept = torch.cuda.Event()
    slept.record()
    with operators if is_watched else nullcontext():
        out = attend(cu_seqlens_k=starts)
    starts.zero_()
    assert not slept.query()
    assert torch.equal(out, expected)
    assert operators.names.count("_upload_starts") == is_watched
    assert_counted("cuda", 2, 0)


def test_uploaded_lengths_are_a_checked_copy():
    upload, starts = torch.ops.tilewave._upload_starts.default, torch.tensor([0, 3, 9]).int()
    torch.library.opcheck(upload, (starts, 9, None, starts.device))
    assert upload(starts, 9, 9, starts.device).data_ptr() != starts.data_ptr()
    with pytest.raises(ValueError, match=r"cu_seqlens_k\[2\] is 9"):
        upload(starts, 9, 8, starts.device)


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap", "vmap of grad", "functionalize"])
@pytest.mark.parametrize("lengths", ["closed over", "made inside", "an argument"])
def test_packed_call_under_torch_func(transform, lengths):
    def packed(x, given):
        made = {"closed over": starts[0], "made inside": starts[0] + 0, "an argument": given}
        return tilewave.attention(x, x, x, causal=True, cu_seqlens_q=made[lengths]).sin().sum()

    def apart(x, given):
        pieces = [piece.transpose(0, 1)[None] for piece in x.split([3, 7])]
        return sum(tilewave.attention(p, p, p, causal=True).sin().sum() for p in pieces)

    x, starts = torch.randn(2, 10, 2, 8).double(), torch.tensor([[0, 3, 10]] * 2)
    run = {
        "grad": lambda f: torch.func.grad(f)(x[0], starts[0]),
        "jvp": lambda f: torch.func.jvp(lambda y: f(y, starts[0]), (x[0],), (x[1],)),
        "vmap": lambda f: torch.func.vmap(f)(x, starts),
        "vmap of grad": lambda f: torch.func.vmap(torch.func.grad(f))(x, starts),
        "functionalize": lambda f: torch.func.functionalize(f)(x[0], starts[0]),
    }[transform]
    torch.testing.assert_close(run(packed), run(apart))


def peak_bytes(case):
    call = case.call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call.run()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@every_family_on_gpu
@pytest.mark.parametrize("is_deterministic", [False, True], ids=["any order", "deterministic"])
def test_memory_follows_the_real_tokens(base, is_deterministic):
    base = base.but(causal=True, deterministic=is_deterministic)
    whole = peak_bytes(base.but(batch=1, q_len=8192))
    # Padded to the longest, these would be 32 times as many tokens. A workspace may pad to a tile.
    assert peak_bytes(base.but(q_len=(4096, *[64] * 64))) <= 2 * whole
    assert peak_bytes(base.but(batch=1, q_len=8192, **ALL)) <= 1.1 * whole
    assert_counted("cuda", 3, 3)


@every_family_on_gpu
@pytest.mark.parametrize("mode", [nullcontext, deterministic])
def test_cuda_graph_replays_on_new_lengths(base, mode):
    case = base.but(q_len=(125,) * 4, kv_len=(125,) * 4, align="bottom_right", **ALL)
    call = case.call()
    graph, warm_up = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with mode():
        with torch.cuda.stream(warm_up):
            call.run()
        with torch.cuda.graph(graph):
            results = call.run()
    assert_counted("cuda", 2, 2)
    lengths = [
        ((70, 300, 1, 129), (200, 100, 100, 100)),
        ((0, 500, 0, 0), (0, 500, 0, 0)),
        ((33, 0, 140, 64), (10, 20, 150, 0)),
    ]
    for q_len, kv_len in lengths:
        call.options["cu_seqlens_q"].copy_(case.starts(q_len))
        call.options["cu_seqlens_k"].copy_(case.starts(kv_len))
        call.options["sinks"].detach().add_(0.25)
        for result in results.values():
            result.fill_(torch.nan)
        graph.replay()
        assert_accurate(results, call)


@either_device
@dense_and_packed
def test_autocast_casts_all_but_the_sinks(base, q_len):
    def under_autocast(q, k, v, **options):
        with torch.autocast(base.device, torch.bfloat16):
            return tilewave.attention(q.float(), k.float(), v, **options)

    case = base.but(q_len=q_len, deterministic=True, **ALL)
    call = case.call()
    call.options["sinks"].detach().add_(0.003)  # Lost in 16 bits.
    if not case.is_packed:
        call.options["mask"] = torch.randn(200, 200, device=base.device)
    results = call.run(under_autocast)
    if not case.is_packed:
        call.options["mask"] = call.options["mask"].bfloat16()
    assert results["out"].dtype == torch.bfloat16
    assert differing(results, call.run()) == []
    assert_counted(base.device, 2, 2)


@every_dtype
@dense_and_packed
def test_checkpoint_changes_no_bit(base, q_len):
    case = base.but(q_len=q_len, dropout_p=0.2, deterministic=True, **ALL)
    results = case.call().run(partial(checkpoint, tilewave.attention, use_reentrant=False))
    if base.device == "cuda":
        assert_counted("cuda", 2, 1)
    assert differing(results, case.call().run()) == []


@either_device
def test_lengths_made_in_inference_mode(base):
    case = base.but(q_len=MIXED, **ALL)
    call = case.call()
    with torch.inference_mode():
        call.options["cu_seqlens_q"] = case.starts(MIXED)
        out, lse = tilewave.attention(call.q, call.k, call.v, **call.options)
    tilewave.stats(reset=True)
    with option_checks(base) as check:
        assert differing({"out": out, "lse": lse}, check(case, call)) == []


@every_dtype
@dense_and_packed
@pytest.mark.usefixtures("lenient")
def test_second_derivatives(base, q_len):
    def penalty_gradients(function, q, sinks):
        q, sinks = q.detach().requires_grad_(), sinks.detach().requires_grad_()
        out, lse = function(q, sinks)
        loss = (out * call.grad_out).sum() + (lse * call.grad_lse).sum()
        grads = torch.autograd.grad(loss, (q, sinks), create_graph=True)
        return torch.autograd.grad(sum(grad.double().square().sum() for grad in grads), (q, sinks))

    def ours(q, sinks):
        return tilewave.attention(q, call.k, call.v, **call.options | {"sinks": sinks})

    def plain(q, sinks):
        q, sinks = call.batched(q), sinks[:, None, None].expand_as(inputs["sinks"])
        logits = definition.logits(q, inputs["k"], sinks)
        out = logits.softmax(dim=-1)[..., :-1] @ inputs["v"].repeat_interleave(base.group, dim=1)
        lse = logits.logsumexp(dim=-1)
        return (out[0].transpose(0, 1), lse[0]) if call.is_packed else (out, lse)

    call = base.but(q_len=q_len, **ALL).call()
    definition, sinks = Definition(call), call.options["sinks"]
    inputs = definition.inputs(torch.float64)
    expected = penalty_gradients(plain, call.q.double(), sinks.double())
    for result, exact in zip(penalty_gradients(ours, call.q, sinks), expected, strict=True):
        assert (result - exact).norm() < 0.02 * exact.norm()
    reason = "second derivative" if base.device == "cuda" else "device cpu"
    assert set(tilewave.stats()["reasons"]) == {reason}


METERED = {
    "window": {"window": (40, 7)},
    "bottom right": {"q_len": 70, "kv_len": 200, "causal": True, "align": "bottom_right"},
    "cap and sinks": {"causal": True, "softcap": 5.0, "sinks": torch.float32},
    "packed": {"q_len": MIXED, "outside": (3, 50)},
    "packed window": {
        "q_len": (70, 0, 129),
        "kv_len": (130, 9, 64),
        "window": (40, 0),
        "align": "bottom_right",
    },
}


@either_device
@pytest.mark.parametrize("name", METERED)
def test_meter_counts_the_visible_pairs(base, name):
    case = base.but(**METERED[name])
    call = case.call()
    inputs = [t.requires_grad_() for t in (call.q, call.k, call.v)]
    reading = measure(tilewave.attention, *inputs, **call.options)
    per_pair = 4 * case.heads * case.head_dim
    useful = per_pair * sum(int(visible.sum()) for visible in case.bands())
    conventional = per_pair * sum(visible.numel() for visible in case.bands())
    assert reading.forward[:2] == (useful, conventional)
    assert reading.backward[:2] == (2 * useful, 2 * conventional)
    assert not reading.is_upper_bound
    assert_counted(base.device, 1, 1)


@on_gpu
def test_call_on_a_side_stream_sees_lengths_written_on_it(base):
    case = base.but(q_len=MIXED, **ALL)
    call, stream = case.call(), torch.cuda.Stream()
    late = torch.zeros_like(call.options["cu_seqlens_q"])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        late.copy_(call.options["cu_seqlens_q"])
        results = dataclasses.replace(call, options=call.options | {"cu_seqlens_q": late}).run()
    stream.synchronize()
    assert_accurate(results, call)
    assert_counted("cuda", 1, 1)
