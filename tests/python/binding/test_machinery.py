"""Masks, dropout, float32 and decoding in checkpoints, graphs, threads and DTensor."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewave
from checks import accuracy_checks, deterministic, every_dtype, kept_weights
from inputs import Case
from masks import PATTERNS, documents, padding, random_mask
from reference import assert_accurate, assert_served, forward_and_backward

pytestmark = pytest.mark.gpu


class DropoutCall:
    """A call with dropout and a learned bias, which must be the next to use the generator."""

    def __init__(self, dtype=torch.bfloat16):
        *inputs, self.grad_out = Case(kv_len=192, dtype=dtype).tensors()
        inputs.append(random_mask((1, 4, 200, 192), "bias", dtype))
        self.inputs = [t.requires_grad_() for t in inputs]
        self.kept, _ = kept_weights(*inputs[:3], 0.25)
        self.arguments = (*self.inputs, 0.25)
        tilewave.stats(reset=True)

    def assert_accurate(self, out, grads=None):
        __tracebackhide__ = True
        *qkv, bias = self.inputs
        results = (out, *(grads or [t.grad for t in self.inputs]))
        options = {"attn_mask": bias, "dropout_p": 0.25, "kept": self.kept}
        assert_accurate(results, *qkv, self.grad_out, **options)


@every_dtype
def test_backward_after_disable_drops_the_same_weights(dtype):
    call = DropoutCall(dtype)
    tilewave.enable()
    out = pytorch_attention(*call.arguments)
    tilewave.disable()
    torch.manual_seed(123)
    out.backward(call.grad_out)
    call.assert_accurate(out)
    assert_served(forward=1, backward=1)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_recomputes_the_same_dropout(attention, use_reentrant):
    call = DropoutCall()
    out = checkpoint(attention, *call.arguments, use_reentrant=use_reentrant)
    torch.rand(5, device="cuda")  # The generator has moved on by the time of the backward.
    out.backward(call.grad_out)
    call.assert_accurate(out)
    assert_served(forward=2, backward=1)


@pytest.mark.parametrize("is_saved", [False, True])
def test_selective_checkpointing_may_save_or_recompute_dropout(is_saved):
    saved = torch.ops.tilewave.attention.default if is_saved else torch.ops.aten.mm.default
    call = DropoutCall()
    out = checkpoint(
        tilewave.scaled_dot_product_attention,
        *call.arguments,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, [saved]),
    )
    out.backward(call.grad_out)
    call.assert_accurate(out)
    assert_served(forward=1 if is_saved else 2, backward=1)


def test_selective_checkpointing_of_a_masked_call(attention):
    case = Case()
    tensors, mask = case.tensors(), documents(case.scores)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    checkpointed = partial(checkpoint, attention, use_reentrant=False, context_fn=contexts)
    results = forward_and_backward(checkpointed, *tensors, attn_mask=mask)
    assert_accurate(results, *tensors, attn_mask=mask)
    assert_served(forward=2, backward=1, copies=None)


@every_dtype
def test_backward_twice_from_tensors_saved_on_the_cpu(attention, dtype):
    call = DropoutCall(dtype)
    with torch.autograd.graph.save_on_cpu():
        out = attention(*call.arguments)
    for _ in range(2):
        grads = torch.autograd.grad(out, call.inputs, call.grad_out, retain_graph=True)
        call.assert_accurate(out, grads)
    assert_served(forward=1, backward=2)


def test_saved_tensors_that_come_back_transposed(attention):
    call = DropoutCall()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().mT.contiguous().mT if t.dim() > 1 else t, lambda t: t
    ):
        out = attention(*call.arguments)
    out.backward(call.grad_out)
    call.assert_accurate(out)
    assert_served(forward=1, backward=1, copies=None)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(attention):
    *inputs, grad_out = Case(group=2, head_dim=36).tensors()
    out = attention(*(t.requires_grad_() for t in inputs), enable_gqa=True)
    grad_outs = torch.stack([grad_out, torch.randn_like(grad_out)])
    grad = partial(torch.autograd.grad, out, inputs, retain_graph=True)
    for grads in (grad(grad_outs, is_grads_batched=True), torch.vmap(grad)(grad_outs)):
        assert_accurate((out, *(g[1] for g in grads)), *inputs, grad_outs[1])
    assert_served(forward=1, backward=4, copies=None)


def test_autocast_casts_a_bias_and_leaves_a_boolean_mask(attention):
    def under_autocast(q, k, v, attn_mask, **options):
        if attn_mask.is_floating_point():
            attn_mask = attn_mask.float()
        with torch.autocast("cuda", torch.bfloat16):
            return attention(q.float(), k.float(), v, attn_mask, **options)

    case = Case()
    with accuracy_checks(under_autocast) as check:
        check(case, *case.tensors(), attn_mask=padding(case.scores))
        check(case, *case.tensors(), attn_mask=random_mask((200, 200), "bias").requires_grad_())


MASKED_CASES = {
    "bfloat16": Case(group=2, q_len=400, kv_len=400),
    "head dim 256": Case(q_len=300, kv_len=300, head_dim=256, dtype=torch.float16),
    "float32": Case(group=2, q_len=300, kv_len=500, dtype=torch.float32),
    "decoding": Case(batch=4, group=4, q_len=2, kv_len=5000, head_dim=128),
}


@pytest.mark.parametrize("name", MASKED_CASES)
def test_first_cuda_call_of_a_new_thread(attention, name):
    case = MASKED_CASES[name]
    tensors, mask = case.tensors(), documents(case.scores)
    run = partial(forward_and_backward, attention, *tensors, attn_mask=mask, enable_gqa=True)
    run()  # So that the thread finds its memory in the cache.
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(run).result()
    assert_accurate(results, *tensors, attn_mask=mask)
    assert_served(forward=2, backward=2)


@pytest.mark.parametrize("mode", [nullcontext, deterministic])
def test_threads_on_streams_of_their_own(attention, mode):
    def work(job):
        tensors, mask = job
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(10):
                results = forward_and_backward(attention, *tensors, attn_mask=mask, enable_gqa=True)
        return results

    jobs = [(case.tensors(), documents(case.scores)) for case in MASKED_CASES.values()] * 2
    torch.cuda.synchronize()
    with mode(), ThreadPoolExecutor(len(jobs)) as pool:
        all_results = list(pool.map(work, jobs))
    torch.cuda.synchronize()
    for results, (tensors, mask) in zip(all_results, jobs, strict=True):
        assert_accurate(results, *tensors, attn_mask=mask)
    assert_served(forward=80, backward=80)


def test_threads_never_share_random_numbers():
    inputs = Case().tensors()[:3]

    def work(_):
        return tilewave.scaled_dot_product_attention(*inputs, dropout_p=0.5).flatten()

    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(work, range(40)))
    assert len({tuple(out[:256].tolist()) for out in outs}) == 40
    assert_served(forward=40, backward=0)


def capture(run):
    """A graph of `run`, and the tensors that each replay fills."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    # PyTorch writes the graph's seed on the capturing stream, and no replay waits for that.
    torch.cuda.synchronize()
    return graph, results


@pytest.mark.parametrize("name", MASKED_CASES)
@pytest.mark.parametrize("mode", [nullcontext, deterministic])
def test_cuda_graph_replays_on_new_masks(attention, name, mode):
    case = MASKED_CASES[name]
    tensors, mask = case.tensors(), random_mask(case.scores)
    with mode():
        graph, results = capture(
            partial(forward_and_backward, attention, *tensors, attn_mask=mask, enable_gqa=True)
        )
    for pattern in ("window", "tiles of 128", "padding"):
        print(pattern)
        mask.copy_(PATTERNS[pattern](case.scores))
        tensors[2].normal_().mul_(8 if pattern == "padding" else 1)
        graph.replay()
        assert_accurate(results, *tensors, attn_mask=mask)
    assert_served(forward=2, backward=2)


@every_dtype
def test_each_replay_of_a_cuda_graph_drops_other_weights(attention, dtype):
    tensors = Case(kv_len=64, dtype=dtype).tensors()
    tensors[2].copy_(torch.eye(64))  # The output is then the weights.
    graph, results = capture(partial(forward_and_backward, attention, *tensors, dropout_p=0.5))
    patterns = []
    for seed in (7, None, 7):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        patterns.append(results[0] != 0)
        assert_accurate(results, *tensors, dropout_p=0.5, kept=patterns[-1])
    assert (patterns[0] == patterns[1]).float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert torch.equal(patterns[0], patterns[2])
    assert_served(forward=2, backward=2)


@pytest.fixture
def mesh():
    """The first of two ranks. The second is imaginary, since sharded heads need no exchange."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield init_device_mesh("cuda", (2,))
    finally:
        torch.distributed.destroy_process_group()


def test_dtensor_with_sharded_heads(mesh):
    from torch.distributed.tensor import DTensor, Shard

    calls = [
        (pytorch_attention, Case(group=2)),
        (pytorch_attention, Case(dtype=torch.float32)),
        (tilewave.scaled_dot_product_attention, Case()),
    ]
    for attention, case in calls:
        shards = case.tensors()
        tensors = [DTensor.from_local(shard, mesh, [Shard(1)]) for shard in shards]
        with tilewave.enable():
            results = forward_and_backward(
                attention, *tensors, is_causal=True, enable_gqa=case.group > 1
            )
        assert [t.placements for t in results] == [(Shard(1),)] * 4, case
        assert_accurate([t.to_local() for t in results], *shards, is_causal=True)
    assert_served(forward=len(calls), backward=len(calls), copies=None)
