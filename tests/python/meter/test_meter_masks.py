"""Useful attention follows the pairs that a mask lets through, however it is asked for."""

import copy
import ctypes
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import tilewave
from checks import either_device
from flop_counts import fused, measure, visible
from tilewave import FlopMeter
from tilewave._flex import counting
from tilewave._flex.mask import BlockList, BlockMask
from waits import no_waits

pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]
gpu = pytest.mark.gpu
BATCH, HEADS, DIM = 2, 4, 64
sdpa = F.scaled_dot_product_attention


def inputs(q_len, kv_len, device, needs_grad=True):
    options = {"device": device, "requires_grad": needs_grad}
    options["dtype"] = torch.bfloat16 if device == "cuda" else torch.float32
    return [torch.randn(BATCH, HEADS, n, DIM, **options) for n in (q_len, kv_len, kv_len)]


def passes_of(seen, q_len, kv_len):
    """Of a kernel that skips what is hidden."""
    return fused([seen.expand(BATCH, HEADS, q_len, kv_len)], 1, DIM, DIM)


def useful_of(passes):
    return [counts.useful for counts in passes]


def additive(seen, dtype, hidden=-torch.inf):
    return torch.randn(seen.shape, device=seen.device).masked_fill(~seen, hidden).to(dtype)


def documents(length, mean, device):
    ids = (torch.rand(BATCH, length, device=device) < 1 / mean).cumsum(1)
    return ids, (ids[:, :, None] == ids[:, None]).tril()[:, None]


def times_counted(run):
    """Each count of an additive mask compares it with a number once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return sum(event.name == "aten::gt" for event in profile.events())


@either_device
@pytest.mark.parametrize("seed", range(4))
def test_any_mask_with_any_window(device, seed):
    rng = random.Random(seed)
    for _ in range(15):
        lengths = [rng.choice([1, 7, 64, 65, 200, 1100]) for _ in range(2)]
        sizes = [rng.choice([1, size, size]) for size in (BATCH, HEADS, *lengths)]
        seen = torch.rand(sizes, device=device) < rng.choice([0.5, 0.9999, 0.0001])
        left, right = (rng.choice([None, None, 0, 3, 130, 2**40]) for _ in range(2))
        tensors, from_end = inputs(*lengths, device), rng.random() < 0.5
        mask = rng.choice([seen, additive(seen, tensors[0].dtype)])
        align = "bottom_right" if from_end else "top_left"
        reading = measure(
            tilewave.attention, *tensors, mask=mask, window=(left, right), align=align
        )
        expected = passes_of(seen.cpu() & visible(*lengths, left, right, from_end), *lengths)
        case = sizes, lengths, left, right, from_end, mask.dtype
        assert useful_of(reading.passes) == useful_of(expected), case
        if device == "cuda":
            assert reading.passes == expected, case
            # As in compiled code, the operator gets only the kernels' summary of the mask.
            arguments = (
                torch.ops.tilewave._summarise_mask(seen),
                0.0,
                False,
                None,
                left,
                right,
                from_end,
            )
            assert measure(torch.ops.tilewave.attention, *tensors, *arguments).passes == expected, (
                case
            )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_way_to_write_hidden(dtype):
    seen = torch.rand(9, 11) < 0.5
    for hidden in (-torch.inf, torch.finfo(dtype).min, -1e9, -65504, -10000):
        tensors = [each.detach().to(dtype) for each in inputs(9, 11, "cpu")]
        reading = measure(sdpa, *tensors, additive(seen, dtype, hidden))
        assert reading.forward.useful == passes_of(seen, 9, 11)[0].useful, hidden


def test_a_mask_that_is_counted_in_parts():
    seen = torch.rand(1, 1, 4200, 4100) < 0.7
    q, k = torch.ones(1, 1, 4200, 8), torch.ones(1, 1, 4100, 8)
    reading = measure(
        tilewave.attention, q, k, k, mask=seen, window=(3000, 5), align="bottom_right"
    )
    assert reading.forward.useful == 4 * 8 * (seen & visible(4200, 4100, 3000, 5, True)).sum()


@either_device
def test_a_mask_that_layers_share_is_counted_once_and_with_no_wait(device):
    _, seen = documents(96, 20, device)
    (q, k, v), layers = inputs(96, 96, device), 5
    mask = additive(seen, q.dtype)

    def step():
        with no_waits(device):
            sum(sdpa(q, k, v, mask[..., :96]) for _ in range(layers)).sum().backward()
            meter.step()

    with tilewave.enable(), FlopMeter() as meter:
        assert [times_counted(step) for _ in range(2)] == [1, 1]
    assert meter.total() == 2 * layers * sum(useful_of(passes_of(seen, 96, 96)))


@pytest.mark.parametrize("between", ["nothing", "backward", "step", "inference", "numpy"])
def test_a_refilled_mask_is_counted_again(between):
    masks = [torch.rand(12, 12) < share for share in (0.3, 0.8)]
    tensors, expected = inputs(12, 12, "cpu"), 0
    with FlopMeter() as meter, torch.inference_mode(between == "inference"):
        mask = torch.empty(12, 12, dtype=torch.bool)
        for seen in masks:
            if between == "numpy":
                mask.numpy()[:] = seen.numpy()
            elif between in ("backward", "step"):  # As by a kernel that is no operator.
                ctypes.memmove(mask.data_ptr(), seen.data_ptr(), seen.nbytes)
            else:
                mask.copy_(seen)
            out = sdpa(*tensors, mask)
            expected += passes_of(seen, 12, 12)[0].useful * (3 if between == "backward" else 1)
            if between == "backward":
                out.sum().backward()
            elif between == "step":
                meter.step()
    assert meter.total() == expected


# None of these changes the tensor's version.
ALIASES = {
    "data": lambda tensor: tensor.data,
    "DLPack": torch.from_dlpack,
    "copy": copy.copy,
    "storage": lambda tensor: tensor.new_empty(0).set_(tensor.untyped_storage()).view_as(tensor),
}


def check_unseen_writes(attend, write, masks, device):
    """The GPU's answer comes after the call, which then counts all pairs, as a bound."""
    length = masks[0].size(-1)
    exact = [passes_of(seen, length, length)[0].useful for seen in masks]
    with FlopMeter() as meter:
        for index in range(2):
            write(index)
            with no_waits(device):
                attend()
        if device == "cuda":
            exact[1] = 4 * BATCH * HEADS * DIM * length**2
        assert meter.total() == sum(exact[:2])
        assert meter.to_dict()["total_bounds"].get("useful") == {"cuda": "upper"}.get(device)
        for index in (2, 0):
            write(index)
            attend()
    assert meter.total() == sum(exact) + exact[0]


@either_device
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("way", ALIASES)
def test_a_write_that_changes_no_version_is_noticed(device, is_compiled, way):
    masks = [torch.rand(64, 64, device=device) < share for share in (0.3, 0.5, 0.8)]
    tensors, mask = inputs(64, 64, device, needs_grad=False), masks[0].clone()
    attend = torch.compile(lambda *arguments: sdpa(*arguments)) if is_compiled else sdpa
    attend(*tensors, mask)
    alias = ALIASES[way](mask)
    check_unseen_writes(
        partial(attend, *tensors, mask), lambda index: alias.copy_(masks[index]), masks, device
    )


@either_device
@pytest.mark.parametrize(("length", "offset"), [(63, 0), (64, 1), (64, 8)])
def test_such_a_write_is_noticed_in_a_mask_of_any_size_and_alignment(device, length, offset):
    masks = [torch.rand(length, length, device=device) < share for share in (0.3, 0.5, 0.8)]
    mask = masks[0].new_zeros(offset + length**2)[offset:].view(length, length)
    attend = partial(sdpa, *inputs(length, length, device, needs_grad=False), mask)
    with tilewave.enable():
        check_unseen_writes(attend, lambda index: mask.data.copy_(masks[index]), masks, device)


@either_device
def test_such_a_write_to_what_flex_attention_captured_is_noticed(device):
    ids, masks = zip(*(documents(128, mean, device) for mean in (10, 30, 60)), strict=True)
    captured, tensors = ids[0].clone(), inputs(128, 128, device, needs_grad=False)
    rule = RULES["documents"][0](captured)
    block_mask = flex.create_block_mask(rule, BATCH, None, 128, 128, device)
    attend = partial(torch.compile(flex.flex_attention), *tensors, block_mask=block_mask)
    with FlopMeter():
        attend()
    check_unseen_writes(attend, lambda index: captured.data.copy_(ids[index]), masks, device)


@pytest.mark.parametrize(("length", "counts"), [(3000, 2), (8200, 2 * 3)])
def test_only_a_mask_too_large_to_copy_is_counted_at_each_call(length, counts):
    """The larger is past 256 MiB, and each of its counts has two parts."""
    q, mask = (torch.zeros(1, 1, length, n) for n in (8, length))

    def attend():
        for _ in range(2):
            sdpa(q, q, q, mask)
        mask.data[..., 1000:] = -torch.inf
        sdpa(q, q, q, mask)

    with FlopMeter() as meter:
        assert times_counted(attend) == counts
    assert meter.total() == 4 * 8 * length * (2 * length + 1000)
    assert not meter.to_dict()["total_bounds"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_mask_that_a_collective_fills_is_counted_again(is_compiled):
    masks = [torch.rand(12, 12) < share for share in (0.3, 0.8)]
    tensors, mask = inputs(12, 12, "cpu", needs_grad=False), torch.empty(12, 12, dtype=torch.bool)
    attend = torch.compile(lambda *arguments: sdpa(*arguments)) if is_compiled else sdpa
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with FlopMeter() as meter:
            for seen in masks:
                torch.distributed.scatter(mask, [seen])
                attend(*tensors, mask)
    finally:
        torch.distributed.destroy_process_group()
    assert meter.total() == sum(passes_of(seen, 12, 12)[0].useful for seen in masks)
    assert not meter.to_dict()["total_bounds"]


def test_a_selective_checkpoint_does_not_see_the_count():
    def policy(_context, _op, *_, **__):
        return CheckpointPolicy.MUST_SAVE

    seen, contexts = torch.rand(12, 12) < 0.5, partial(create_selective_checkpoint_contexts, policy)
    call = partial(checkpoint, sdpa, use_reentrant=False, context_fn=contexts)
    reading = measure(call, *inputs(12, 12, "cpu"), seen)
    assert useful_of(reading.passes) == useful_of(passes_of(seen, 12, 12))


@gpu
@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_pytorchs_backends_execute_the_hidden_pairs(backend):
    _, seen = documents(200, 50, "cuda")
    with sdpa_kernel(getattr(SDPBackend, backend)):
        reading = measure(sdpa, *inputs(200, 200, "cuda"), seen)
    assert useful_of(reading.passes) == useful_of(passes_of(seen, 200, 200))
    assert reading.forward.executed == reading.forward.conventional


@either_device
@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("is_additive", [False, True])
def test_compiled_code_that_makes_each_layers_mask(device, is_enabled, is_additive):
    @torch.compile(fullgraph=True)
    def layers(q, k, v, places):
        for window in (10, 50, 100):
            seen = (places[:, None] - places).abs() < window
            q = sdpa(q, k, v, seen.log().to(q.dtype) if is_additive else seen)
        return q

    with tilewave.enable() if is_enabled else nullcontext():
        reading = measure(layers, *inputs(150, 150, device), torch.arange(150, device=device))
    each = [passes_of(visible(150, 150, n, n), 150, 150)[0].useful for n in (9, 49, 99)]
    assert useful_of(reading.passes) == [sum(each), 2 * sum(each)]
    assert not reading.is_upper_bound


def test_a_compiled_backward_takes_its_forwards_count():
    attend, tensors = torch.compile(sdpa, backend="aot_eager"), inputs(12, 12, "cpu")
    mask = additive(torch.rand(12, 12) < 0.5, torch.float32)
    measure(attend, *tensors, mask)
    assert times_counted(partial(measure, attend, *tensors, mask)) == 1


RULES = {
    "documents": (
        lambda ids: lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (q >= k),
        (BATCH, None),
    ),
    "by head": (lambda _: lambda b, h, q, k: (q - k).abs() <= 100 * h, (None, HEADS)),
    "all": (lambda _: None, None),
}


@either_device
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("way", ["eager", "compiled", "enabled", "enabled and compiled"])
def test_flex_attention(device, name, way):
    make_rule, lists = RULES[name]
    rule = make_rule(documents(300, 120, device)[0])
    block_mask = rule and flex.create_block_mask(rule, *lists, 300, 300, device)
    seen = flex.create_mask(rule or flex.noop_mask, BATCH, HEADS, 300, 300, device)
    attend = torch.compile(flex.flex_attention) if "compiled" in way else flex.flex_attention
    # On the CPU it has no backward pass.
    tensors = inputs(300, 300, device, needs_grad=device == "cuda")
    with tilewave.enable() if "enabled" in way else nullcontext():
        attend(*tensors, block_mask=block_mask)
        reading = measure(attend, *tensors, block_mask=block_mask)
    expected = passes_of(seen, 300, 300)[: 1 + (device == "cuda")]
    assert useful_of(reading.passes[: len(expected)]) == useful_of(expected)
    assert "compiled" not in way or reading.passes[: len(expected)] == expected
    assert not reading.is_upper_bound


@either_device
@pytest.mark.parametrize("lists", ["sliced", "expanded"])
def test_a_meter_leaves_flex_attentions_result_alone(device, lists):
    whole = flex.create_block_mask(lambda b, h, q, k: q >= k, BATCH, HEADS, 512, 512, device)
    parts = whole.kv_num_blocks, whole.kv_indices, whole.full_kv_num_blocks, whole.full_kv_indices
    if lists == "expanded":
        parts = [each[:1, :1].expand_as(each) for each in parts]
    parts = [each[:, :, 2:] if each.dim() == 3 else each[:, :, 2:].contiguous() for each in parts]
    block_mask = flex.BlockMask.from_kv_blocks(*parts, mask_mod=lambda b, h, q, k: q + 256 >= k)
    tensors = inputs(256, 512, device, needs_grad=False)
    seen = visible(256, 512, right=0, from_end=True)
    with FlopMeter() as meter:
        out = torch.compile(flex.flex_attention)(*tensors, block_mask=block_mask)
    torch.testing.assert_close(out, sdpa(*tensors, seen.to(device)), atol=0.02, rtol=0)
    assert meter.total() == passes_of(seen, 256, 512)[0].useful


@pytest.mark.parametrize("block", [(128, 128), (256, 64), (48, 20), (33, 7)], ids=str)
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (300, 77), (512, 512), (131, 9)])
@pytest.mark.parametrize("at_once", [1, 20_000, 1 << 25])
def test_the_pairs_of_a_block_mask_are_counted_in_runs_of_any_size(
    monkeypatch, block, q_len, kv_len, at_once
):
    monkeypatch.setattr(counting, "_PAIRS_AT_ONCE", at_once)

    def rule(batch, _head, query, key):
        return (query + batch >= key) & (key % 5 != 3) | (query > 255)

    lists = flex.create_block_mask(rule, 2, None, q_len, kv_len, "cpu", BLOCK_SIZE=block).as_tuple()
    mask = BlockMask(BlockList(*lists[2:4]), BlockList(*lists[4:6]), block, rule, [True, False])
    q, k = torch.empty(2, 3, q_len, 1), torch.empty(2, 3, kv_len, 1)
    expected = flex.create_mask(rule, 2, 3, q_len, kv_len, "cpu").sum()
    assert counting._visible_pairs(mask, q, k, follows_lists=True) == expected


def test_unfused_flex_attention_is_counted_as_it_runs_without_the_lists():
    counts, columns = (
        torch.ones(1, 1, 2, dtype=torch.int32),
        torch.arange(2).repeat(1, 1, 2, 1).int(),
    )
    block_mask = flex.BlockMask.from_kv_blocks(counts, columns)
    tensors = inputs(256, 256, "cpu", needs_grad=False)
    forward = measure(flex.flex_attention, *tensors, block_mask=block_mask).forward
    assert forward.useful == forward.conventional


@either_device
def test_compiled_flex_attention_counts_a_mask_once_and_follows_what_it_captured(device):
    ids, _ = documents(128, 30, device)
    rule = RULES["documents"][0](ids)
    block_mask = flex.create_block_mask(rule, BATCH, None, 128, 128, device)
    attend = partial(torch.compile(flex.flex_attention), block_mask=block_mask)
    tensors, expected = inputs(128, 128, device, needs_grad=False), 0
    with FlopMeter():
        attend(*tensors)
    with FlopMeter() as meter:
        for _ in range(2):
            ids.copy_(documents(128, 30, device)[0])
            with torch.profiler.profile(acc_events=True) as profile, no_waits(device):
                for _ in range(3):
                    attend(*tensors)
            assert sum(event.name == "aten::stack" for event in profile.events()) == 1
            expected += (
                3 * passes_of(flex.create_mask(rule, BATCH, 1, 128, 128, device), 128, 128)[0][0]
            )
    assert meter.total() == expected


@either_device
@pytest.mark.parametrize("recipe", ["window", "documents"])
def test_a_model_has_one_useful_count_on_every_implementation(device, recipe):
    length, window, lengths = 256, 40, (100, 6, 150)
    config = transformers.MistralConfig(
        vocab_size=64,
        hidden_size=HEADS * DIM,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        sliding_window=window if recipe == "window" else None,
    )
    batch = {"input_ids": torch.randint(64, (1, length), device=device), "use_cache": False}
    pairs = int(visible(length, length, window - 1, 0).sum())
    if recipe == "documents":
        batch["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None].to(device)
        pairs = sum(n * (n + 1) // 2 for n in lengths)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    ways = [("sdpa", False), ("sdpa", True), ("tilewave", False)]
    for name, is_enabled in ways + [("flash_attention_2", True)] * (device == "cuda"):
        with tilewave.enable() if is_enabled else nullcontext():
            model = transformers.AutoModel.from_config(
                config, attn_implementation=name, dtype=dtype
            )
            reading = measure(lambda model=model: model.to(device)(**batch).last_hidden_state)
        assert reading.by_op["attention"].useful == 2 * 3 * 4 * HEADS * DIM * pairs, name


@gpu
@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("kind", ["mask", "lengths"])
def test_each_replay_of_a_graph_counts_its_own_pairs(kind, is_enabled):
    from torch.nn.attention.varlen import varlen_attn

    length, stream, graph = 512, torch.cuda.Stream(), torch.cuda.CUDAGraph()
    tensors = inputs(length, length, "cuda")
    mask = torch.ones(length, length, dtype=torch.bool, device="cuda")
    starts = torch.tensor([0, 1, length], dtype=torch.int32, device="cuda")

    def step():
        for _ in range(2):
            if kind == "mask":
                out = sdpa(*tensors, mask)
            else:
                rows = (each[0].transpose(0, 1) for each in tensors)
                out = varlen_attn(*rows, starts, starts, length, length)
            torch.autograd.grad(out.sum(), tensors)

    stream.wait_stream(torch.cuda.current_stream())
    with tilewave.enable() if is_enabled else nullcontext(), FlopMeter():
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            step()
    graph.replay()  # It has its log with no meter too.
    cuts = (100, 256, 511)
    with FlopMeter() as meter:
        for cut in cuts:
            is_first = torch.arange(length, device="cuda") < cut
            mask.copy_(is_first[:, None] == is_first)
            starts[1] = cut
            with no_waits("cuda"):
                graph.replay()
                meter.step()
    pairs = sum(cut**2 + (length - cut) ** 2 for cut in cuts) * (BATCH if kind == "mask" else 1)
    assert (meter.total(), meter.to_dict()["bounds"]) == (2 * 3 * 4 * HEADS * DIM * pairs, {})


@gpu
@pytest.mark.parametrize("is_enabled", [False, True])
def test_reduce_overhead_follows_the_mask(is_enabled):
    attend = torch.compile(lambda *arguments: sdpa(*arguments).sum(), mode="reduce-overhead")
    tensors, expected = inputs(256, 256, "cuda"), 0
    with tilewave.enable() if is_enabled else nullcontext(), FlopMeter() as meter:
        for mean in range(20, 120, 20):
            _, seen = documents(256, mean, "cuda")
            torch.autograd.grad(attend(*tensors, seen), tensors)
            meter.step()
            expected += sum(useful_of(passes_of(seen, 256, 256)))
    assert (meter.total(), meter.to_dict()["total_bounds"]) == (expected, {})
