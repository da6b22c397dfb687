"""The kernels inside PyTorch's machinery: autograd, autocast, threads, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewave
from inputs import DTYPES, Case
from reference import assert_accurate, assert_served, forward_and_backward

pytestmark = pytest.mark.gpu


def leaves():
    *inputs, grad_out = Case().tensors()
    return [t.requires_grad_() for t in inputs], grad_out


def test_backward_after_the_block_is_ours():
    inputs, grad_out = leaves()
    with tilewave.enable():
        out = pytorch_attention(*inputs)
    assert_accurate((out, *torch.autograd.grad(out, inputs, grad_out)), *inputs, grad_out)
    assert_served(forward=1, backward=1)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_recomputation_follows_the_original_forward(use_reentrant, enabled):
    inputs, grad_out = leaves()
    with tilewave.enable() if enabled else tilewave.disable():
        out = checkpoint(pytorch_attention, *inputs, use_reentrant=use_reentrant)
    with tilewave.disable() if enabled else tilewave.enable():
        out.backward(grad_out)
    assert_accurate((out, *(t.grad for t in inputs)), *inputs, grad_out)
    assert_served(forward=2 * enabled, backward=1 * enabled)


@pytest.mark.parametrize("enabled", [False, True])
def test_nested_recomputation_follows_the_original_forward(enabled):
    inputs, grad_out = leaves()
    reentrant = partial(checkpoint, use_reentrant=True)
    with tilewave.enable() if enabled else tilewave.disable():
        out = reentrant(partial(reentrant, pytorch_attention), *inputs)
    with tilewave.disable() if enabled else tilewave.enable():
        out.backward(grad_out)
    assert_accurate((out, *(t.grad for t in inputs)), *inputs, grad_out)
    assert_served(forward=3 * enabled, backward=1 * enabled)


def test_selective_checkpointing():
    inputs, grad_out = leaves()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with tilewave.enable():
        out = checkpoint(pytorch_attention, *inputs, use_reentrant=False, context_fn=contexts)
    assert_accurate((out, *torch.autograd.grad(out, inputs, grad_out)), *inputs, grad_out)
    assert_served(forward=2, backward=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_autocast(attention, dtype):
    tensors = Case(dtype=dtype).tensors()
    inputs = [tensors[0].float(), tensors[1].float(), tensors[2]]
    with torch.autocast("cuda", dtype):
        out, *grads = forward_and_backward(attention, *inputs, tensors[3])
    assert [grad.dtype for grad in grads] == [torch.float32, torch.float32, dtype]
    assert_accurate((out, *(grad.to(dtype) for grad in grads)), *tensors)
    assert_served(forward=1, backward=1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_alone(attention, mode):
    inputs, grad_out = leaves()
    with mode():
        out = attention(*inputs)
    assert not out.requires_grad
    assert_accurate([out], *inputs, grad_out)
    assert_served(forward=1, backward=0)


def test_only_some_inputs_need_a_gradient(attention):
    (q, k, v), grad_out = leaves()
    out = attention(q, k.requires_grad_(False), v)
    out.backward(grad_out)
    assert k.grad is None
    assert_accurate((out, q.grad, None, v.grad), q, k, v, grad_out)


def test_one_key_head_is_broadcast_without_enable_gqa(attention):
    tensors = Case(kv_heads=1, group=4).tensors()
    assert_accurate(forward_and_backward(attention, *tensors), *tensors)
    assert_served(forward=1, backward=1)


def test_backward_twice(attention):
    inputs, grad_out = leaves()
    out = attention(*inputs)
    for _ in range(2):
        grads = torch.autograd.grad(out, inputs, grad_out, retain_graph=True)
        assert_accurate((out, *grads), *inputs, grad_out)


@pytest.mark.parametrize(
    "hooks",
    [
        torch.autograd.graph.save_on_cpu,
        partial(
            torch.autograd.graph.saved_tensors_hooks, lambda t: t.mT.contiguous().mT, lambda t: t
        ),
    ],
    ids=["on the CPU", "transposed"],
)
def test_saved_tensors_may_come_back_in_another_layout(attention, hooks):
    tensors = Case().tensors()
    with hooks():
        results = forward_and_backward(attention, *tensors)
    assert_accurate(results, *tensors)


def test_first_cuda_call_of_a_new_thread(attention):
    tensors = Case().tensors()
    forward_and_backward(attention, *tensors)  # So that the thread finds its memory in the cache.
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(forward_and_backward, attention, *tensors).result()
    assert_accurate(results, *tensors)
    assert_served(forward=2, backward=2)


def test_threads_on_streams_of_their_own(attention):
    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [forward_and_backward(attention, *tensors) for _ in range(10)][-1]

    jobs = [Case(q_len=length, kv_len=length).tensors() for length in (300, 700, 1100, 1500)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(jobs)) as pool:
        all_results = list(pool.map(work, jobs))
    torch.cuda.synchronize()
    for results, tensors in zip(all_results, jobs, strict=True):
        assert_accurate(results, *tensors)
    assert_served(forward=40, backward=40)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one(attention):
    tensors = [t.to("cuda:1") for t in Case().tensors()]
    assert_accurate(forward_and_backward(attention, *tensors), *tensors)
    assert torch.cuda.current_device() == 0


def test_cuda_graph_replays_on_new_values(attention):
    tensors = Case().tensors()
    forward_and_backward(attention, *tensors, is_causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = forward_and_backward(attention, *tensors, is_causal=True)
    for _ in range(3):
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        assert_accurate(results, *tensors, is_causal=True)


def test_unchanged_llama_gets_the_loss_and_gradients_of_float32():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_implementation="sdpa",
    )
    model = LlamaForCausalLM(config).to("cuda")
    tokens = torch.randint(256, (3, 211), device="cuda")

    def step(in_bfloat16):
        with torch.autocast("cuda", torch.bfloat16, enabled=in_bfloat16):
            loss = model(tokens, labels=tokens).loss
        grads = torch.autograd.grad(loss, list(model.parameters()))
        return loss.item(), torch.cat([grad.flatten() for grad in grads])

    exact_loss, exact_grads = step(in_bfloat16=False)
    _, stock_grads = step(in_bfloat16=True)
    with tilewave.enable():
        loss, grads = step(in_bfloat16=True)
    assert_served(forward=3, backward=3)
    assert loss == pytest.approx(exact_loss, rel=1e-3)
    assert (grads - exact_grads).norm() <= 2 * (stock_grads - exact_grads).norm()
