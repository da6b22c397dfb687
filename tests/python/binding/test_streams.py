"""Both functions on other threads, streams and devices, and in CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import bases
import tilewave
from accuracy import assert_accurate
from calls import deterministic, forward_and_backward, sdpa_call
from cases import MANY_OPTIONS, MIXED, Case
from checks import assert_counted, assert_served, every_dtype
from masks import PATTERNS

pytestmark = pytest.mark.gpu

PLAIN = Case(enable_gqa=False)
MASKED = {
    "bfloat16": Case(group=2, q_len=400, kv_len=400),
    "head dim 256": Case(q_len=300, kv_len=300, head_dim=256, dtype=torch.float16),
    "float32": Case(group=2, q_len=300, kv_len=500, dtype=torch.float32),
    "decoding": Case(batch=4, group=4, q_len=2, kv_len=5000, head_dim=128),
}
DOCUMENTS = [case.but(mask="documents") for case in MASKED.values()]


@pytest.mark.parametrize("case", [PLAIN, *DOCUMENTS], ids=["plain", *MASKED])
def test_first_cuda_call_of_a_new_thread(attention, case):
    call = case.call()
    call.run(attention)  # So that the thread finds its memory in the cache.
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(call.run, attention).result()
    assert_accurate(results, call)
    assert_served(forward=2, backward=2)


@pytest.mark.parametrize(
    ("cases", "sharers", "mode"),
    [
        ([PLAIN.but(q_len=n, kv_len=n) for n in (300, 700, 1100, 1500)], 1, nullcontext),
        (DOCUMENTS, 2, nullcontext),
        (DOCUMENTS, 2, deterministic),
    ],
    ids=["plain", "masked", "deterministic"],
)
def test_threads_on_streams_of_their_own(attention, cases, sharers, mode):
    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(10):
                results = call.run(attention)
        return results

    calls = [case.call() for case in cases] * sharers
    torch.cuda.synchronize()
    with mode(), ThreadPoolExecutor(len(calls)) as pool:
        all_results = list(pool.map(work, calls))
    torch.cuda.synchronize()
    for results, call in zip(all_results, calls, strict=True):
        assert_accurate(results, call)
    assert_served(forward=10 * len(calls), backward=10 * len(calls))


def test_threads_never_share_random_numbers():
    inputs = Case().tensors()[:3]

    def work(_):
        return tilewave.scaled_dot_product_attention(*inputs, dropout_p=0.5).flatten()

    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(work, range(40)))
    assert len({tuple(out[:256].tolist()) for out in outs}) == 40
    assert_served(forward=40, backward=0)


@bases.on_gpu
def test_call_on_a_side_stream_sees_lengths_written_on_it(base):
    call, stream = base.but(q_len=MIXED, **MANY_OPTIONS).call(), torch.cuda.Stream()
    late = torch.zeros_like(call.options["cu_seqlens_q"])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        late.copy_(call.options["cu_seqlens_q"])
        results = call.but(cu_seqlens_q=late).run()
    stream.synchronize()
    assert_accurate(results, call)
    assert_counted("cuda", 1, 1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one(attention):
    tensors = [t.to("cuda:1") for t in Case().tensors()]
    assert_accurate(forward_and_backward(attention, *tensors), sdpa_call(*tensors))
    assert torch.cuda.current_device() == 0


def capture(call, attention):
    """A graph of both passes, and the tensors that each replay fills."""
    call.run(attention)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run(attention)
    # PyTorch writes the graph's seed on the capturing stream, and no replay waits for that.
    torch.cuda.synchronize()
    return graph, results


def test_cuda_graph_replays_on_new_values(attention):
    call = PLAIN.but(causal=True).call()
    graph, results = capture(call, attention)
    for _ in range(3):
        for tensor in (call.q, call.k, call.v, call.grad_out):
            tensor.normal_()
        graph.replay()
        assert_accurate(results, call)


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("mode", [nullcontext, deterministic])
def test_cuda_graph_replays_on_new_masks(attention, name, mode):
    call = MASKED[name].but(mask="scattered").call()
    with mode():
        graph, results = capture(call, attention)
    for pattern in ("window", "tiles of 128", "padding"):
        print(pattern)
        call.options["attn_mask"].copy_(PATTERNS[pattern](call.scores))
        call.v.normal_().mul_(8 if pattern == "padding" else 1)
        graph.replay()
        assert_accurate(results, call)
    assert_served(forward=2, backward=2)


@bases.every_family_on_gpu
@pytest.mark.parametrize("mode", [nullcontext, deterministic])
def test_cuda_graph_replays_on_new_lengths(base, mode):
    case = base.but(q_len=(125,) * 4, kv_len=(125,) * 4, align="bottom_right", **MANY_OPTIONS)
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


@every_dtype
def test_each_replay_of_a_cuda_graph_drops_other_weights(attention, dtype):
    call = PLAIN.but(kv_len=64, dtype=dtype, dropout_p=0.5).call()
    call.v.copy_(torch.eye(64))  # The output is then the weights.
    graph, results = capture(call, attention)
    patterns = []
    for seed in (7, None, 7):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        patterns.append(results["out"] != 0)
        assert_accurate(results, call.but(kept=patterns[-1]))
    assert (patterns[0] == patterns[1]).float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert torch.equal(patterns[0], patterns[2])
    assert_served(forward=2, backward=2)
