"""Attention under autograd: checkpoints, saved tensors, and which gradients are asked for."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilewave
from accuracy import assert_accurate
from calls import kept_weights, sdpa_call
from cases import Case
from checks import assert_served, check_all, every_dtype
from inputs import ALL_DTYPES
from masks import random_mask

pytestmark = pytest.mark.gpu


class Step:
    """A call whose arguments are given by position, and need gradients.

    With `dropout` it also has a learned bias, and must be the next to use the generator.
    """

    def __init__(self, dtype=torch.bfloat16, dropout=False):
        self.call = call = Case(kv_len=192 if dropout else 200, dtype=dtype).call()
        self.inputs = self.arguments = [t.requires_grad_() for t in (call.q, call.k, call.v)]
        if dropout:
            self.inputs.append(random_mask((1, 4, 200, 192), "bias", dtype).requires_grad_())
            self.arguments = [*self.inputs, 0.25]
            call = call.but(attn_mask=self.inputs[3], dropout_p=0.25)
            self.call = call.but(kept=kept_weights(call)[0])
            tilewave.stats(reset=True)

    def backward(self, out):
        """Fails unless `out` and the gradients that it leaves are accurate."""
        __tracebackhide__ = True
        out.backward(self.call.grad_out)
        assert_accurate((out, *(t.grad for t in self.inputs)), self.call)

    def grad(self, out, **options):
        __tracebackhide__ = True
        grads = torch.autograd.grad(out, self.inputs, self.call.grad_out, **options)
        assert_accurate((out, *grads), self.call)


def switched(is_on):
    return tilewave.enable() if is_on else tilewave.disable()


def saving(operator):
    """Selective checkpointing."""
    contexts = partial(create_selective_checkpoint_contexts, [operator.default])
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


def test_backward_after_the_block_is_ours():
    step = Step()
    with tilewave.enable():
        out = pytorch_attention(*step.arguments)
    step.grad(out)
    assert_served(forward=1, backward=1)


@every_dtype
def test_backward_after_disable_drops_the_same_weights(dtype):
    step = Step(dtype, dropout=True)
    tilewave.enable()
    out = pytorch_attention(*step.arguments)
    tilewave.disable()
    torch.manual_seed(123)
    step.backward(out)
    assert_served(forward=1, backward=1)


@pytest.mark.parametrize(("use_reentrant", "depth"), [(False, 1), (True, 1), (True, 2)])
@pytest.mark.parametrize("enabled", [False, True])
def test_recomputation_follows_the_original_forward(use_reentrant, depth, enabled):
    step, function = Step(), pytorch_attention
    for _ in range(depth):
        function = partial(checkpoint, function, use_reentrant=use_reentrant)
    with switched(enabled):
        out = function(*step.arguments)
    with switched(not enabled):
        step.backward(out)
    assert_served(forward=(depth + 1) * enabled, backward=1 * enabled)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_recomputes_the_same_dropout(attention, use_reentrant):
    step = Step(dropout=True)
    out = checkpoint(attention, *step.arguments, use_reentrant=use_reentrant)
    torch.rand(5, device="cuda")  # The generator has moved on by the time of the backward.
    step.backward(out)
    assert_served(forward=2, backward=1)


def test_selective_checkpointing():
    step = Step()
    with tilewave.enable():
        out = saving(torch.ops.aten.mm)(pytorch_attention, *step.arguments)
    step.grad(out)
    assert_served(forward=2, backward=1)


@pytest.mark.parametrize("is_saved", [False, True])
def test_selective_checkpointing_may_save_or_recompute_dropout(is_saved):
    step = Step(dropout=True)
    checkpointed = saving(torch.ops.tilewave.attention if is_saved else torch.ops.aten.mm)
    step.backward(checkpointed(tilewave.scaled_dot_product_attention, *step.arguments))
    assert_served(forward=1 if is_saved else 2, backward=1)


def test_selective_checkpointing_of_a_masked_call(attention):
    call = Case(mask="documents", enable_gqa=False).call()
    assert_accurate(call.run(partial(saving(torch.ops.aten.mm), attention)), call)
    assert_served(forward=2, backward=1, copies=None)


def transposing():
    return saved_tensors_hooks(
        lambda t: t.detach().mT.contiguous().mT if t.dim() > 1 else t, lambda t: t
    )


@pytest.mark.parametrize(
    ("hooks", "dtype", "dropout", "copies"),
    [
        *((each, torch.bfloat16, False, None) for each in (nullcontext, save_on_cpu, transposing)),
        *((save_on_cpu, dtype, True, 0) for dtype in ALL_DTYPES),
        (transposing, torch.bfloat16, True, None),
    ],
)
def test_backward_twice_however_tensors_are_saved(attention, hooks, dtype, dropout, copies):
    step = Step(dtype, dropout)
    with hooks():
        out = attention(*step.arguments)
    step.grad(out, retain_graph=True)
    step.backward(out)
    assert_served(forward=1, backward=2, copies=copies)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_alone(attention, mode):
    step = Step()
    with mode():
        out = attention(*step.arguments)
    assert not out.requires_grad
    assert_accurate([out], step.call)
    assert_served(forward=1, backward=0)


def test_only_some_inputs_need_a_gradient(attention):
    step = Step()
    step.call.k.requires_grad_(False)
    step.backward(attention(*step.arguments))
    assert [t.grad is not None for t in step.inputs] == [True, False, True]


def test_one_key_head_is_broadcast_without_enable_gqa(attention):
    check_all([Case(kv_heads=1, group=4, enable_gqa=False)], attention)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(attention):
    *inputs, grad_out = Case(group=2, head_dim=36).tensors()
    out = attention(*(t.requires_grad_() for t in inputs), enable_gqa=True)
    grad_outs = torch.stack([grad_out, torch.randn_like(grad_out)])
    grad = partial(torch.autograd.grad, out, inputs, retain_graph=True)
    for grads in (grad(grad_outs, is_grads_batched=True), torch.vmap(grad)(grad_outs)):
        assert_accurate((out, *(g[1] for g in grads)), sdpa_call(*inputs, grad_outs[1]))
    assert_served(forward=1, backward=4, copies=None)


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
