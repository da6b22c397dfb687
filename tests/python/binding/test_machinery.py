"""Both functions with autocast, inference mode, transforms, DTensor and the meter."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.checkpoint import checkpoint

import bases
import tilewave
from accuracy import assert_accurate
from calls import forward_and_backward, sdpa_call
from cases import MANY_OPTIONS, MIXED, Case
from checks import assert_counted, assert_served, check_all, differing, every_half_dtype
from flop_counts import measure
from masks import random_mask
from reference import plain_attention, spelt_out

dense_and_packed = pytest.mark.parametrize("q_len", [200, MIXED], ids=["dense", "packed"])


@every_half_dtype
def test_autocast(attention, dtype):
    tensors = Case(dtype=dtype).tensors()
    inputs = [tensors[0].float(), tensors[1].float(), tensors[2]]
    with torch.autocast("cuda", dtype):
        out, *grads = forward_and_backward(attention, *inputs, tensors[3])
    assert [grad.dtype for grad in grads] == [torch.float32, torch.float32, dtype]
    assert_accurate((out, *(grad.to(dtype) for grad in grads)), sdpa_call(*tensors))
    assert_served(forward=1, backward=1)


@pytest.mark.gpu
def test_autocast_casts_a_bias_and_leaves_a_boolean_mask(attention):
    def under_autocast(q, k, v, attn_mask, **options):
        if attn_mask.is_floating_point():
            attn_mask = attn_mask.float()
        with torch.autocast("cuda", torch.bfloat16):
            return attention(q.float(), k.float(), v, attn_mask, **options)

    learned = Case().call().but(attn_mask=random_mask((200, 200), "bias").requires_grad_())
    check_all([Case(mask="padding"), learned], under_autocast)


@bases.either_device
@dense_and_packed
def test_autocast_casts_all_but_the_sinks(base, q_len):
    def under_autocast(q, k, v, **options):
        with torch.autocast(base.device, torch.bfloat16):
            return tilewave.attention(q.float(), k.float(), v, **options)

    case = base.but(q_len=q_len, deterministic=True, **MANY_OPTIONS)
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


@bases.every_dtype
@dense_and_packed
def test_checkpoint_changes_no_bit(base, q_len):
    case = base.but(q_len=q_len, dropout_p=0.2, deterministic=True, **MANY_OPTIONS)
    results = case.call().run(partial(checkpoint, tilewave.attention, use_reentrant=False))
    if base.device == "cuda":
        assert_counted("cuda", 2, 1)
    assert differing(results, case.call().run()) == []


@bases.either_device
def test_lengths_made_in_inference_mode(base):
    case = base.but(q_len=MIXED, **MANY_OPTIONS)
    call = case.call()
    with torch.inference_mode():
        call.options["cu_seqlens_q"] = case.starts(MIXED)
        out, lse = tilewave.attention(call.q, call.k, call.v, **call.options)
    tilewave.stats(reset=True)
    assert differing({"out": out, "lse": lse}, *check_all([call])) == []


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


@bases.every_dtype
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
        options = spelt.options | {"sinks": sinks[:, None, None].expand_as(spelt.options["sinks"])}
        out, lse = plain_attention(call.batched(q), spelt.k, spelt.v, **options)
        return (out[0].transpose(0, 1), lse[0]) if call.is_packed else (out, lse)

    call = base.but(q_len=q_len, **MANY_OPTIONS).call()
    spelt, sinks = spelt_out(call), call.options["sinks"]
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


@bases.either_device
@pytest.mark.parametrize("name", METERED)
def test_meter_counts_the_visible_pairs(base, name):
    case = base.but(**METERED[name])
    call = case.call()
    inputs = [t.requires_grad_() for t in (call.q, call.k, call.v)]
    reading = measure(tilewave.attention, *inputs, **call.options)
    per_pair = 4 * case.heads * case.head_dim
    useful = per_pair * sum(int(visible.sum()) for visible in case.window_masks())
    conventional = per_pair * sum(visible.numel() for visible in case.window_masks())
    assert reading.forward[:2] == (useful, conventional)
    assert reading.backward[:2] == (2 * useful, 2 * conventional)
    assert not reading.is_upper_bound
    assert_counted(base.device, 1, 1)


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


@pytest.mark.gpu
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
        assert_accurate([t.to_local() for t in results], sdpa_call(*shards, is_causal=True))
    assert_served(forward=len(calls), backward=len(calls), copies=None)
