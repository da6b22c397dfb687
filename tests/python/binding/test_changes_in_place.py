"""What PyTorch lets a program overwrite between the two passes, tilewave lets it overwrite too."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import tilewave
from accuracy import assert_accurate
from calls import sdpa_call
from cases import Case
from checks import assert_served, either_device, every_kernel
from masks import broadcast_shapes, documents, laid_out, random_mask, scattered, tiles
from reference import plain_sdpa

HOOKS = {
    "no hooks": nullcontext,
    "identity hooks": partial(saved_tensors_hooks, lambda t: t, lambda t: t),
    "save_on_cpu": save_on_cpu,
}
REFILLS = {
    "in place": lambda mask: mask.logical_not_(),
    "through data": lambda mask: mask.data.copy_(mask.logical_not()),
}
every_hook = pytest.mark.parametrize("hooks", HOOKS)


def check_refilled(attend, tensors, mask, refill, hooks=nullcontext):
    __tracebackhide__ = True
    inputs, original = [t.detach().requires_grad_() for t in tensors[:3]], mask.clone()
    with hooks():
        out = attend(*inputs, attn_mask=mask, enable_gqa=True)
    refill(mask)
    results = out, *torch.autograd.grad(out, inputs, tensors[3])
    assert_accurate(results, sdpa_call(*tensors, attn_mask=original))


@every_hook
@either_device
@pytest.mark.parametrize("refill", REFILLS)
@pytest.mark.parametrize("options", [None, {}, {"softcap": 30.0}], ids=str)
def test_gradient_goes_to_the_key_that_the_forward_saw(attention, device, hooks, refill, options):
    q, k, v = (
        torch.zeros(1, 1, length, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
        for length in (1, 2, 2)
    )
    mask = torch.tensor([[True, False]], device=device)
    with HOOKS[hooks]():
        if options is None:
            out = attention(q, k, v, mask)
        else:
            out = tilewave.attention(q, k, v, mask=mask, **options)
    REFILLS[refill](mask)
    out.sum().backward()
    assert v.grad[0, 0, :, 0].tolist() == [1, 0]


@every_kernel
def test_refilled_mask_in_every_kernel(attention, dtype, head_dim):
    case = Case(group=2, q_len=333, kv_len=270, head_dim=head_dim, dtype=dtype)
    for hooks in HOOKS.values():
        mask = tiles(case.scores, 64).clone()
        check_refilled(attention, case.tensors(), mask, REFILLS["through data"], hooks)
    assert_served(forward=3, backward=3)


@pytest.mark.gpu
@pytest.mark.parametrize(("q_len", "kv_len"), [(150, 200), (40, 700), (200, 50)])
def test_refilled_mask_of_every_shape_and_layout(q_len, kv_len):
    case = Case(q_len=q_len, kv_len=kv_len)
    masks = [scattered(shape) for shape in broadcast_shapes(case.scores) if len(shape) == 4]
    masks += [laid_out(scattered(case.scores), order=(3, 0, 2, 1), margin=1)]
    for mask in masks:
        if mask.size(-1) > 1:
            attend = tilewave.scaled_dot_product_attention
            check_refilled(attend, case.tensors(), mask, REFILLS["in place"])


@pytest.mark.gpu
def test_refilled_mask_with_huge_logits():
    """Such rows are summed again, by code of their own."""
    case = Case(q_len=130, kv_len=200)
    q, k, v, grad_out = case.tensors()
    q[..., 0], k[..., 0] = 256, 256
    mask = scattered(case.scores)
    additive = torch.zeros(case.scores, dtype=q.dtype, device="cuda").where(mask, -torch.inf)
    out, expected = (
        tilewave.attention(q, k, v.requires_grad_(), mask=each) for each in (mask, additive)
    )
    mask.logical_not_()
    assert torch.equal(*(torch.autograd.grad(t, v, grad_out)[0] for t in (out, expected)))


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_refilled_mask_of_a_compiled_call(attention, backend):
    case = Case(group=2)
    compiled = torch.compile(lambda *a, **k: attention(*a, **k), backend=backend, fullgraph=True)
    mask = documents(case.scores).clone()
    check_refilled(compiled, case.tensors(), mask, REFILLS["through data"])


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("shape", [(2, 4, 150, 70), (1, 1, 150, 70), (2, 1, 1, 70)], ids=str)
def test_second_derivative_after_a_refill(shape):
    def penalty_gradient(attend, q, k, v, mask):
        out = attend(q.requires_grad_(), k, v, attn_mask=mask)
        if attend is not plain_sdpa:
            mask.logical_not_()
        (grad,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), q)[0]

    tensors, mask = Case(q_len=150, kv_len=70, dtype=torch.float32).tensors()[:3], scattered(shape)
    exact = penalty_gradient(plain_sdpa, *(t.double() for t in tensors), mask)
    result = penalty_gradient(tilewave.scaled_dot_product_attention, *tensors, mask)
    assert (result - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.gpu
def test_layers_keep_less_of_a_mask_than_pytorch_does():
    def kept_bytes(attend, mask):
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        out = attend(q, q, q, mask)
        kept = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
        del out
        return kept

    q = Case(q_len=1000).tensors()[0].requires_grad_()
    functions = (
        tilewave.scaled_dot_product_attention,
        torch.nn.functional.scaled_dot_product_attention,
    )
    for shape in [(2, 1, 1000, 1000), (2, 1, 1, 1000), (1000, 1000)]:
        mask = scattered(shape)
        ours, pytorchs = (kept_bytes(each, mask) - kept_bytes(each, None) for each in functions)
        assert ours <= pytorchs
    # The two parts of each row's lse.
    assert kept_bytes(functions[0], None) == q.nbytes + 8 * q.shape[:3].numel()


def unfused_call(kind):
    """q, k, v and the output's gradient, for a call that PyTorch runs unfused."""
    if kind == "float32 with grouped heads":
        return Case(group=2, dtype=torch.float32).tensors()
    q, k, v, grad_out = Case().tensors()
    if kind == "broadcast batch":
        return q, k[:1], v[:1], grad_out
    if kind == "last stride":
        return q.mT.contiguous().mT, k, v, grad_out
    fold = {"rank 3": lambda t: t[0], "rank 5": lambda t: t.unflatten(1, (2, 2))}[kind]
    return [fold(t) for t in (q, k, v, grad_out)]


@pytest.mark.gpu
@every_hook
@pytest.mark.parametrize(
    "kind", ["rank 3", "rank 5", "broadcast batch", "float32 with grouped heads", "last stride"]
)
def test_output_and_additive_mask_may_change_where_pytorch_is_unfused(attention, kind, hooks):
    tensors = unfused_call(kind)
    inputs = [t.detach().requires_grad_() for t in tensors[:3]]
    mask = random_mask((200, 200), "bias", inputs[0].dtype)
    original = mask.clone()
    with HOOKS[hooks]():
        out = attention(*inputs, attn_mask=mask, enable_gqa=True)
    result = out.detach().clone()
    out += 3
    out.data.neg_()
    mask.zero_()
    results = result, *torch.autograd.grad(out, inputs, tensors[3])
    assert_accurate(results, sdpa_call(*tensors, attn_mask=original))
    assert_served(forward=1, backward=1, copies=None)


def refillable_call(kind):
    """The call as a function of q, and the buffer that it reads."""
    case = Case(q_len=64, kv_len=64)
    q, k, v, _ = case.tensors()
    if kind == "the mask":
        mask = random_mask((64, 64), "bias", q.dtype)
        return partial(tilewave.attention, k=k, v=v, mask=mask), q, mask
    starts = torch.tensor([0, 20, 64], dtype=torch.int32, device="cuda")
    q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    return partial(tilewave.attention, k=k, v=v, **lengths), q, starts


@pytest.mark.gpu
@every_hook
@pytest.mark.parametrize("kind", ["the mask", "cu_seqlens_q"])
def test_a_refilled_bias_or_length_is_never_read_by_the_backward_pass(kind, hooks):
    attend, q, buffer = refillable_call(kind)
    expected = torch.autograd.grad(attend(q.requires_grad_()).square().sum(), q)
    with HOOKS[hooks]():
        loss = attend(q).square().sum()
    buffer[1] += 9 * torch.rand_like(buffer[1], dtype=torch.float32).add(1).to(buffer.dtype)
    if hooks != "no hooks":
        torch.testing.assert_close(torch.autograd.grad(loss, q), expected)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["the mask", "cu_seqlens_q"])
def test_a_checkpointed_function_may_fill_the_buffer_itself(kind):
    attend, q, buffer = refillable_call(kind)
    values = buffer.clone()

    def block(q):
        buffer.copy_(values)
        out = attend(q)
        buffer.zero_()
        return out.square().sum()

    expected = torch.autograd.grad(attend(q.requires_grad_()).square().sum(), q)
    loss = checkpoint(block, q, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(loss, q), expected)
