"""FlexAttention under enable(), in eager mode and compiled."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import tilewave
from cases import OptionCase
from checks import assert_served, check_all, every_dtype
from fusing import relative_error
from memory import peak_bytes
from tilewave._flex import passes
from tilewave._flex.mask import BlockList, BlockMask
from tilewave._flex.score import scale_and_cap
from tilewave._flex.source import function_of
from waits import while_the_gpu_sleeps

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]
gpu = pytest.mark.gpu
BASE = OptionCase(q_len=333, kv_len=520, gaps=False, lse="used")
WITH_LSE = flex.AuxRequest(lse=True)


@pytest.fixture(params=["eager", "inductor"])
def attend(request):
    is_eager = request.param == "eager"
    with tilewave.enable():
        yield (
            flex.flex_attention if is_eager else torch.compile(flex.flex_attention, fullgraph=True)
        )


def as_attention(attend, block_mask):
    """With the arguments of `tilewave.attention`, whose `mask` is for the reference alone."""

    def function(q, k, v, scale=None, softcap=None, **_):
        def capped(score, *_):
            return softcap * torch.tanh(score / softcap)

        options = {"scale": scale, "enable_gqa": True, "return_aux": WITH_LSE}
        out, aux = attend(q, k, v, capped if softcap else None, block_mask, **options)
        return out, aux.lse

    return function


def check_rule(attend, rule, case=BASE, lists=(None, None), block=128):
    __tracebackhide__ = True
    block_mask = flex.create_block_mask(rule, *lists, *case.lengths, "cuda", block)
    mask = flex.create_mask(rule, *case.scores, "cuda")
    tilewave.stats(reset=True)
    check_all([case], as_attention(attend, block_mask), mask=mask)


def documents(ids):
    return lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (q >= k)


def ids_of(batch, length, mean):
    return (torch.rand(batch, length, device="cuda") < 1 / mean).cumsum(1)


@every_dtype
def test_documents(attend, dtype):
    case = BASE.but(q_len=700, kv_len=700, dtype=dtype)
    check_rule(attend, documents(ids_of(2, 700, 200)), case, lists=(2, None))


@gpu
def test_rules_that_index_twice_convert_and_leave_rows_empty(attend):
    seen = torch.rand(2, 520, device="cuda") < 0.9

    def rule(b, h, q, k):
        return seen[b][k] & ((q - k).abs().float() < 70.5 + 20 * h) & (q % 50 != 0)

    check_rule(attend, rule, lists=(2, 4))


@gpu
def test_a_mask_that_was_made_for_one_head_may_read_the_head(attend):
    def rule(b, h, q, k):
        return (q + k + h + 2 * b) % 5 != 0

    check_rule(attend, rule)


@gpu
@pytest.mark.parametrize("block", [64, 256, (256, 128), 32, (48, 80)], ids=str)
def test_any_size_of_block(block):
    case = BASE.but(q_len=1500, kv_len=1500, kv_heads=1)
    with tilewave.enable():
        rule = documents(ids_of(2, 1500, 400))
        check_rule(flex.flex_attention, rule, case, lists=(2, None), block=block)


@gpu
@pytest.mark.parametrize("block", [128, 32])
def test_the_lists_rule_as_in_pytorchs_compiled_kernel(block):
    """An unlisted block is hidden, and a full one is seen whole, whatever `mask_mod` says."""
    counts = torch.ones(1, 1, 4, dtype=torch.int32, device="cuda")
    columns = torch.arange(4, device="cuda").repeat(1, 1, 4, 1).int()
    lists = counts, columns.roll(-1, 3), counts, columns.roll(-3, 3)
    block_mask = flex.BlockMask.from_kv_blocks(*lists, block, lambda b, h, q, k: k % 2 == 0)
    keys = torch.arange(4 * block, device="cuda")
    mask = ((keys // block == 1) & (keys % 2 == 0)) | (keys // block == 3)
    case = BASE.but(q_len=4 * block, kv_len=4 * block)
    with tilewave.enable():
        check_all([case], as_attention(flex.flex_attention, block_mask), mask=mask[None])


@gpu
def test_no_mask_a_cap_and_a_scale(attend):
    case = BASE.but(softcap=5.0, scale=0.3, head_dim=128, value_dim=64)
    check_all([case], as_attention(attend, None))


@gpu
def test_a_cap_that_changes(attend):
    for cap in 5, 3:
        tilewave.stats(reset=True)
        check_all([BASE.but(softcap=cap)], as_attention(attend, None))
    q, k, v = torch.randn(3, 1, 2, 128, 64, device="cuda")
    for cap in 2.5, 0.5:  # PyTorch cannot trace the gradients for a float that has changed.
        out, _ = as_attention(attend, None)(q, k, v, softcap=cap)
        assert relative_error(out, tilewave.attention(q, k, v, softcap=cap)) < 1e-6
    assert tilewave.stats()["reasons"] == {}


@gpu
def test_an_eager_rule_has_64_bit_places_and_may_return_bytes():
    def rule(b, h, q, k):
        return (q * 1103515245 + k * 12345) % 7 < 3

    block_mask = flex.create_block_mask(rule, None, None, *BASE.lengths, "cuda")
    block_mask.mask_mod = lambda *place: rule(*place).byte()
    mask = flex.create_mask(rule, *BASE.scores, "cuda")
    with tilewave.enable():
        check_all([BASE], as_attention(flex.flex_attention, block_mask), mask=mask)


@gpu
def test_one_query_and_keys_that_the_batch_shares(attend):
    q = torch.randn(3, 4, 1, 64, device="cuda", requires_grad=True)
    k, v = torch.randn(2, 1, 4, 700, 64, device="cuda", requires_grad=True)
    block_mask = flex.create_block_mask(lambda b, h, q, k: k > 100 * b, 3, None, 1, 700, "cuda")
    mask = flex.create_mask(block_mask.mask_mod, 3, 1, 1, 700, "cuda")
    outs = (
        attend(q, k, v, block_mask=block_mask),
        (q @ k.mT / 8).where(mask, -math.inf).softmax(-1) @ v,
    )
    ours, plain = ([out, *torch.autograd.grad(out.square().sum(), (q, k, v))] for out in outs)
    assert max(map(relative_error, ours, plain)) < 1e-5
    assert_served(1, 1, copies=None)


@gpu
def test_a_captured_tensor_and_lists_that_change_between_steps_are_followed(attend):
    case, ids = BASE.but(q_len=2100, kv_len=2100, kv_heads=1), ids_of(2, 2100, 20)
    make = partial(flex.create_block_mask, documents(ids), 2, None, 2100, 2100, "cuda")
    block_mask = make()
    for mean in 20, 2000:
        ids.data.copy_(ids_of(2, 2100, mean))
        for old, new in zip(block_mask.as_tuple(), make().as_tuple(), strict=True):
            if torch.is_tensor(old):
                old.copy_(new)
        tilewave.stats(reset=True)
        mask = flex.create_mask(documents(ids), 2, 1, 2100, 2100, "cuda")
        check_all([case], as_attention(attend, block_mask), mask=mask)


@gpu
def test_new_lengths_and_a_captured_number():
    compiled = torch.compile(flex.flex_attention, dynamic=True, fullgraph=True)

    def within(side):
        return lambda b, h, q, k: (q - k).abs() < side

    with tilewave.enable():
        for length in 300, 450:
            check_rule(compiled, within(length // 3), BASE.but(q_len=length, kv_len=length))


def long_call(attend, length):
    """Causal, in documents of 896 tokens. Its lists are made a row of blocks at a time."""
    rows = torch.arange(length // 128, device="cuda", dtype=torch.int32)[None, None]
    columns = torch.arange(length // 128, device="cuda", dtype=torch.int32)
    partial_blocks = torch.ones_like(rows), (rows[..., None] + 0 * columns)
    full_blocks = rows % 7, (rows - rows % 7)[..., None] + columns
    block_mask = flex.BlockMask.from_kv_blocks(
        *partial_blocks, *full_blocks, mask_mod=lambda b, h, q, k: q >= k
    )
    call = BASE.but(batch=1, kv_heads=1, q_len=length, kv_len=length).call()
    return call, as_attention(attend, block_mask)


@gpu
def test_128k_tokens_in_little_memory(attend):
    call, function = long_call(attend, 2**17)
    results = call.run(function)
    assert peak_bytes(lambda: call.run(function)) < 400 * 2**20  # Its bits alone would take 2 GiB.
    starts = torch.arange(0, 2**17 + 896, 896, device="cuda").clamp(max=2**17)
    tensors = {name: getattr(call, name)[0].transpose(0, 1) for name in ("q", "k", "v", "grad_out")}
    packed = call.but(**tensors, grad_lse=call.grad_lse[0], cu_seqlens_q=starts, causal=True)
    for name, expected in packed.run().items():
        assert relative_error(results[name], packed.batched(expected)) < 1e-2, name


@gpu
def test_only_a_masks_first_call_waits_for_the_gpu(attend):
    call, function = long_call(attend, 4096)
    recomputed = partial(checkpoint, function, use_reentrant=False)
    call.run(recomputed)
    with while_the_gpu_sleeps():
        call.run(recomputed)


@gpu
def test_a_cuda_graph_follows_new_lists():
    ids = ids_of(1, 2100, 20)
    make = partial(flex.create_block_mask, documents(ids), 1, None, 2100, 2100, "cuda")
    block_mask, (q, k, v) = make(), torch.randn(3, 1, 2, 2100, 64, device="cuda")
    compiled, graph = torch.compile(flex.flex_attention), torch.cuda.CUDAGraph()
    with tilewave.enable():
        compiled(q, k, v, block_mask=block_mask)
        with torch.cuda.graph(graph):
            out = compiled(q, k, v, block_mask=block_mask)
    ids.copy_(ids_of(1, 2100, 700))
    for old, new in zip(block_mask.as_tuple(), make().as_tuple(), strict=True):
        if torch.is_tensor(old):
            old.copy_(new)
    graph.replay()
    mask = flex.create_mask(documents(ids), 1, 1, 2100, 2100, "cuda")
    assert relative_error(out, tilewave.attention(q, k, v, mask=mask)) < 1e-6


@gpu
def test_training_in_inductors_cuda_graphs():
    call = BASE.but(q_len=2100, kv_len=2100, kv_heads=1, lse=None).call()
    compiled = torch.compile(flex.flex_attention, mode="reduce-overhead")
    for mean in 2000, 500, 20, 100:
        rule = documents(ids_of(2, 2100, mean))
        block_mask = flex.create_block_mask(rule, 2, None, 2100, 2100, "cuda")
        mask = flex.create_mask(rule, 2, 1, 2100, 2100, "cuda")
        q, k, v = (each.detach().requires_grad_() for each in (call.q, call.k, call.v))
        expected = torch.autograd.grad(tilewave.attention(q, k, v, mask=mask), k, call.grad_out)
        with tilewave.enable():
            torch.compiler.cudagraph_mark_step_begin()
            compiled(q, k, v, block_mask=block_mask, enable_gqa=True).backward(call.grad_out)
        assert relative_error(k.grad, *expected) < 1e-2


@gpu
def test_lists_that_inductors_cuda_graph_makes_are_counted_afresh():
    def make(ids):
        return flex.create_block_mask(documents(ids), 1, None, 1024, 1024, "cuda")

    compiled, places = torch.compile(make, mode="reduce-overhead"), torch.arange(1024).cuda()[None]
    for step in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        made = compiled(places % 2 if step % 2 else places // 100)
        counts = made.kv_num_blocks
        assert BlockList(counts, made.kv_indices).total(is_lasting=True) == counts.sum()


@gpu
def test_a_compiled_function_follows_the_switch_in_both_passes():
    call = BASE.call()
    function = as_attention(torch.compile(flex.flex_attention, fullgraph=True), None)
    stock = call.run(function)
    assert_served(0, 0)
    with tilewave.enable():
        out, _ = function(call.q.detach().requires_grad_(), call.k, call.v)
    out.sum().backward()
    assert_served(1, 1, copies=None)
    assert relative_error(out, stock["out"]) < 1e-2
    call.run(function)
    assert_served(1, 1, copies=None)


@gpu
@pytest.mark.usefixtures("lenient")
def test_another_score_mod_is_handed_back(attend):
    q, k, v = (torch.randn(1, 2, 128, 64, device="cuda", dtype=torch.bfloat16) for _ in "qkv")
    out = attend(q.requires_grad_(), k, v, lambda score, b, h, q, k: score - (q - k).abs() / 8)
    (grad,) = torch.autograd.grad(out, q, v)
    assert tilewave.stats()["reasons"] == {"flex score_mod": 2}
    expected = tilewave.attention(q, k, v, alibi_slopes=torch.full((2,), 1 / 8, device="cuda"))
    assert relative_error(out, expected) < 1e-2
    assert relative_error(grad, *torch.autograd.grad(expected, q, v)) < 2e-2


@gpu
def test_strict_mode_refuses_what_would_be_handed_back(attend):
    q = torch.randn(1, 2, 128, 64, device="cuda")
    with pytest.raises(RuntimeError, match="flex max_scores"):
        attend(q, q, q, return_aux=flex.AuxRequest(max_scores=True))


def test_on_the_cpu_a_call_is_counted_under_enable_alone():
    q = torch.randn(1, 2, 16, 16)
    expected = flex.flex_attention(q, q, q)
    assert tilewave.stats()["reasons"] == {}
    with tilewave.enable():
        assert torch.equal(flex.flex_attention(q, q, q), expected)
    assert tilewave.stats()["reasons"] == {"device cpu": 1}


def test_compiled_code_counts_each_call_that_it_hands_back():
    q, k, v = torch.randn(3, 1, 2, 16, 16)
    compiled = torch.compile(flex.flex_attention)
    with tilewave.enable():
        outs = [compiled(q, k, v) for _ in range(2)]
    assert tilewave.stats()["reasons"] == {"device cpu": 2}
    torch.testing.assert_close(outs[1], flex.flex_attention(q, k, v))


def test_a_rule_is_not_lost_in_a_mask_with_the_default_block():
    q, one = torch.randn(1, 2, 16, 16), torch.ones(1, 1, 1, dtype=torch.int32)
    options = {"BLOCK_SIZE": 2**30, "mask_mod": lambda b, h, q, k: q >= k, "seq_lengths": (16, 16)}
    block_mask = flex.BlockMask.from_kv_blocks(one, one[None] - 1, **options)
    with tilewave.enable():
        flex.flex_attention(q, q, q, block_mask=block_mask)
    assert tilewave.stats()["reasons"] == {"flex mask_mod": 1}


@gpu
@pytest.mark.parametrize("captures", [False, True])
def test_both_passes_share_one_evaluation_of_the_mask(attend, captures):
    ids = torch.arange(256, device="cuda") // 100

    def rule(b, h, q, k):
        return (q >= k) & (ids[q] == ids[k]) if captures else q >= k

    block_mask = flex.create_block_mask(rule, None, None, 256, 256, "cuda")
    q = torch.randn(1, 2, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with mock.patch.object(
        BlockMask, "summary", autospec=True, side_effect=BlockMask.summary
    ) as spy:
        attend(q, q, q, block_mask=block_mask).sum().backward()
    assert spy.call_count == 1


@gpu
@pytest.mark.parametrize("other", ["rule", "captured tensor", "captured number", "columns"])
def test_a_backward_call_on_a_merged_lse_follows_its_own_mask(other):
    """As ring attention calls it. `.data` stands for a kernel that merges unseen by PyTorch."""
    q, k, v, grad_out = torch.randn(4, 1, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
    counts = torch.ones(1, 1, 1, device="cuda", dtype=torch.int32)
    columns = counts[None] - 1

    def before(q, k, shift):
        return k <= q + shift

    def after(q, k, shift):
        return k > q + shift

    def mask(code=before, shift=0, columns=columns):
        def rule(b, h, q, k):
            return code(q, k, shift)

        lists = BlockList(counts, columns)
        return BlockMask(lists, None, (128, 64), rule, (False, False), origin=(code, shift))

    def visible(code=before, shift=0, columns=columns):
        places = torch.arange(128, device="cuda")
        return code(places[:, None], places, shift) & (places // 64 == columns)

    first, second = {
        "rule": ({}, {"code": after}),
        "captured tensor": ({"shift": counts[0, 0] * 0}, {"shift": counts[0, 0] * 40}),
        "captured number": ({}, {"shift": 40}),
        "columns": ({}, {"columns": columns + 1}),
    }[other]
    out, whole = passes.forward(q, k, v, None, 0.125, 0.0)
    _, lse = passes.forward(q, k, v, mask(**first), 0.125, 0.0)
    lse.data.copy_(whole)
    grad_v = passes.backward(q, k, v, out, lse, grad_out, None, mask(**second), 0.125, 0.0)[2]
    weights = (q.double() @ k.double().mT / 8).softmax(dim=-1) * visible(**second)
    assert relative_error(grad_v, weights.mT @ grad_out.double()) < 0.01


@gpu
@pytest.mark.parametrize("is_early", [False, True])
def test_under_hooks_a_captured_tensor_is_refilled_only_after_the_backward_pass(attend, is_early):
    places = torch.arange(256, device="cuda")
    ids = places // 100

    def rule(b, h, q, k):
        return ids[q] == ids[k]

    block_mask = flex.create_block_mask(rule, None, None, 256, 256, "cuda", 256)
    q, k, v = torch.randn(3, 1, 2, 256, 64, device="cuda", dtype=torch.bfloat16)
    v = v.clone().requires_grad_()
    for length in (70, 40):
        ids.copy_(places // length)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
            out = attend(q, k, v, block_mask=block_mask)
        if is_early:
            ids.zero_()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                out.sum().backward()
            return
        logits = (q.double() @ k.double().mT / 8).masked_fill(ids[:, None] != ids, -math.inf)
        expected = logits.softmax(dim=-1).sum(dim=2).unsqueeze(3).expand_as(v)
        assert relative_error(torch.autograd.grad(out.sum(), v)[0], expected) < 0.01


SCORE_MODS = {
    "nothing": (lambda s, q: s, (0.5, 0)),
    "a factor": (lambda s, q: 3 * s / 2, (0.75, 0)),
    "a cap": (lambda s, q: 20 * torch.tanh(s / 20), (0.5, 20)),
    "a cap and a factor": (lambda s, q: (s * 0.25).tanh() * -8, (-1, 8)),
    "two caps": (lambda s, q: s.tanh().tanh(), None),
    "a square": (lambda s, q: s * s, None),
    "a reciprocal": (lambda s, q: 2 / s, None),
    "a rounded quotient": (lambda s, q: s.div(2, rounding_mode="floor"), None),
    "an offset": (lambda s, q: s + 1, None),
    "no gradient": (lambda s, q: s.detach(), None),
    "a place": (lambda s, q: s * q, None),
    "the place alone": (lambda s, q: q * 2, None),
    "zero": (lambda s, q: s * 0, None),
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_which_score_mods_are_known(name):
    function, expected = SCORE_MODS[name]
    graphs = torch.fx.symbolic_trace(function), make_fx(function)(torch.ones(()), torch.ones(()))
    for graph in graphs:
        source = scale_and_cap(graph, 0.5, [])
        assert (source and function_of(source)()) == (expected and pytest.approx(expected))
