"""Compiled layers share the count of a mask wherever it is certain to be the same mask."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import tilewave
from checks import either_device
from tilewave import FlopMeter
from waits import no_waits

pytestmark = pytest.mark.usefixtures("fresh_compiler")
HEADS, LENGTH, DIM = 2, 100, 64
sdpa = F.scaled_dot_product_attention
either_setting = pytest.mark.parametrize("setting", [nullcontext, tilewave.enable])


def query(device, length=LENGTH, needs_grad=False):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return torch.randn(1, HEADS, length, DIM, device=device, dtype=dtype, requires_grad=needs_grad)


def some_mask(device, share=0.5, length=LENGTH):
    return (torch.rand(length, length, device=device) < share).fill_diagonal_(True)


def work_of(*masks):
    """Of a forward call with each."""
    return 4 * HEADS * DIM * sum(int(mask.sum()) for mask in masks)


def attend(q, *masks):
    for mask in masks:
        q = sdpa(q, q, q, mask)
    return q


def sums_flags(event):
    """A count of a mask's entries adds them up in rows of 64 words."""
    return event.name == "aten::sum" and event.input_shapes[0][1:] == [64]


def metered(step, device, is_count=sums_flags):
    """The useful work of a step after the first, and how many times it counted a mask."""
    with FlopMeter():
        step()
    profile = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True, record_shapes=True
    )
    with FlopMeter() as meter, profile, no_waits(device):
        step()
    assert not meter.to_dict()["total_bounds"]
    counts = [is_count(each) or each.name == "tilewave::_count_pairs" for each in profile.events()]
    return meter.total(), sum(counts)


@either_device
@either_setting
@pytest.mark.parametrize("unit", ["model", "block"])
@pytest.mark.parametrize("layers", ["aaaa", "abab", "abcd"])
def test_compiled_layers_count_each_mask_once(device, setting, unit, layers):
    by_letter = {letter: some_mask(device, (ord(letter) - 96) / 5) for letter in layers}
    masks, q = [by_letter[letter] for letter in layers], query(device, needs_grad=True)
    compiled = torch.compile(attend, fullgraph=True)

    def step():
        out = q
        for some in [masks] if unit == "model" else zip(masks):
            out = compiled(out, *some)
        out.sum().backward()

    with setting():
        assert metered(step, device) == (3 * work_of(*masks), len(by_letter))


@either_device
@either_setting
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_sliding_and_full_masks_that_the_model_makes(device, setting, mode):
    def masks_of(ids):
        places = torch.arange(len(ids), device=device)
        full = (ids.sort().values[:, None] == ids.sort().values) & (places[:, None] >= places)
        return 2 * [full & (places[:, None] - places < 9), full]

    model = torch.compile(lambda q, ids: attend(q, *masks_of(ids)), fullgraph=True)
    with setting(), mode():
        q, ids = query(device), torch.randint(3, (LENGTH,), device=device)
        assert metered(partial(model, q, ids), device) == (work_of(*masks_of(ids)), 2)


@either_device
def test_a_graph_from_the_cache_on_disk(device):
    q, mask = query(device), some_mask(device)
    for _ in range(2):
        torch.compiler.reset()
        step = partial(torch.compile(attend), q, mask, mask)
        assert metered(step, device) == (work_of(mask, mask), 1)


@either_device
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_an_input_that_is_refilled_between_calls(device, mode):
    masks, block = [some_mask(device, share) for share in (0.2, 0.8)], torch.compile(attend)
    with mode():
        q, mask = query(device), some_mask(device)

        def step():
            for each in masks:
                block(q, mask.copy_(each), mask)

        assert metered(step, device) == (2 * work_of(*masks), 2)


@either_device
@pytest.mark.parametrize("through_data", [False, True])
def test_a_mask_that_the_graph_changes(device, through_data):
    @torch.compile(fullgraph=True)
    def block(q, mask):
        q = attend(q, mask)
        (mask.data if through_data else mask)[:, 1:].logical_not_()
        return attend(q, mask)

    q, mask, reader = query(device), some_mask(device, 0.2), torch.compile(attend)
    flipped = torch.cat([mask[:, :1], ~mask[:, 1:]], 1)
    expected = 3 * work_of(mask, flipped)
    work, _ = metered(lambda: [reader(block(q, mask), mask) for _ in range(2)], device)
    assert work == expected


@either_device
@pytest.mark.parametrize("buffers", [1, 20])
def test_a_graph_that_writes_to_other_inputs_keeps_the_count_for_its_backward(device, buffers):
    @torch.compile(fullgraph=True)
    def model(q, mask, statistics):
        for each in statistics:
            each.add_(1)
        return attend(q, mask, mask).sum()

    q, mask = query(device, needs_grad=True), some_mask(device)
    statistics = [torch.zeros(4, device=device) for _ in range(buffers)]
    assert metered(lambda: model(q, mask, statistics).backward(), device) == (6 * work_of(mask), 1)


@either_device
def test_random_masks(device):
    @torch.compile(fullgraph=True)
    def block(q):
        masks = [torch.rand(LENGTH, LENGTH, device=device) < 0.5 for _ in range(2)]
        return attend(q, *masks), masks

    q, made = query(device), []
    work, counts = metered(lambda: made.append(block(q)[1] + block(q)[1]), device)
    assert (work, counts) == (work_of(*made[-1]), 4)


@either_device
@either_setting
def test_dynamic_shapes_and_numbers(device, setting):
    def band(length, window):
        places = torch.arange(length, device=device)
        return (places[:, None] - places).abs() < window

    block = torch.compile(lambda q, window: attend(q, band(q.size(2), window)), dynamic=True)
    cases = [(80, 5), (80, 7), (96, 5), (80, 5), (96, 5)]
    calls = [(query(device, length), window) for length, window in cases]
    with setting():
        reading = metered(lambda: [block(*each) for each in calls], device)
    assert reading == (work_of(*(band(*each) for each in cases)), 3)


def test_a_value_with_no_elements_orders_nothing():
    @torch.compile
    def model(q, one, other):
        return attend(q + attend(q, one)[:, :, :0].sum(), other, one)

    q, one, other = query("cpu"), some_mask("cpu", 0.2), some_mask("cpu", 0.8)
    work, _ = metered(partial(model, q, one, other), "cpu")
    assert work == work_of(one, other, one)


@either_device
def test_calls_in_no_certain_order_share_only_a_single_mask(device):
    branches = torch.compile(lambda q, *masks: [attend(q + n, m) for n, m in enumerate(masks)])
    q, one, other = query(device), some_mask(device, 0.2), some_mask(device, 0.8)
    for masks, counts in (((one, other, one), 3), ((one, one, one), 1)):
        assert metered(partial(branches, q, *masks), device) == (work_of(*masks), counts)


@either_device
def test_a_compiled_checkpoint(device):
    @torch.compile(fullgraph=True)
    def model(q, *masks):
        for mask in masks:
            q = checkpoint(attend, q, mask, use_reentrant=False)
        return q.sum()

    q, mask = query(device, needs_grad=True), some_mask(device)
    work, counts = metered(lambda: model(q, *[mask] * 4).backward(), device)
    assert work == 12 * work_of(mask)
    assert counts <= 2  # The recomputation may start from a converted mask that was saved.


def test_a_custom_operator_that_attends_takes_no_layers_count():
    hidden = some_mask("cpu", 0.1)
    bias = hidden.float().log()

    @torch.library.custom_op("meter_test::attend_within", mutates_args=())
    def within(q: torch.Tensor) -> torch.Tensor:
        op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return op(q, q, q, attn_mask=bias)[0].contiguous()

    within.register_fake(lambda q: q.new_empty(q.shape))
    model = torch.compile(lambda q, mask: attend(within(attend(q, mask)), mask), fullgraph=True)
    mask = some_mask("cpu")
    with FlopMeter() as meter:
        model(query("cpu"), mask)
    assert meter.total() == work_of(mask, hidden, mask)


@pytest.mark.parametrize("is_compiled_within", [False, True])
def test_a_custom_operator_that_gets_a_refilled_buffer(is_compiled_within):
    block = torch.compile(attend) if is_compiled_within else attend

    @torch.library.custom_op("meter_test::attend_to_buffer", mutates_args=())
    def within(q: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return block(q, mask).contiguous()

    @torch.compile(fullgraph=True)
    def model(q, places):
        for window in (10, 50, 90):  # Each mask has to wait for the layer before.
            q = within(q, (places[:, None] - places).abs() < window + q[0, 0, :, :1].isnan())
        return q

    within.register_fake(lambda q, _: q.new_empty(q.shape))
    places = torch.arange(LENGTH)
    with FlopMeter() as meter:
        model(query("cpu"), places)
    assert meter.total() == work_of(*((places[:, None] - places).abs() < n for n in (10, 50, 90)))


@either_device
@either_setting
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("maker", ["model", "caller"])
def test_flex_attention_in_a_compiled_model(device, setting, maker):
    ids = torch.arange(256, device=device) // 50
    rules = [lambda b, h, q, k: ids[q] == ids[k], lambda b, h, q, k: ids[q] >= ids[k]]

    def block_masks():
        return [flex.create_block_mask(rule, None, None, 256, 256, device) for rule in rules]

    @torch.compile(fullgraph=True)
    def model(q, k, v, given):
        for mask in 2 * (given or block_masks()):
            q = flex.flex_attention(q, k, v, block_mask=mask)
        return q

    tensors = [query(device, 256) for _ in range(3)]
    step = partial(model, *tensors, block_masks() if maker == "caller" else None)
    with setting():
        reading = metered(step, device, is_count=lambda event: event.name == "aten::stack")
    assert reading == (2 * work_of(ids[:, None] == ids, ids[:, None] >= ids), 2)


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
def test_reduce_overhead_with_flex_attention():
    q, seen = query("cuda", 128), some_mask("cuda", length=128)
    block_mask = flex.create_block_mask(lambda b, h, i, j: seen[i, j], None, None, 128, 128)
    model = torch.compile(
        lambda q: flex.flex_attention(q, q, q, block_mask=block_mask).sum(), mode="reduce-overhead"
    )
    with FlopMeter() as meter:
        for _ in range(4):
            model(q)
            meter.step()
    assert (meter.total(), meter.to_dict()["total_bounds"]) == (4 * work_of(seen), {})


@pytest.mark.gpu
@either_setting
def test_reduce_overhead_with_shared_masks(setting):
    model = torch.compile(lambda *arguments: attend(*arguments).sum(), mode="reduce-overhead")
    q, expected = query("cuda", needs_grad=True), 0
    one, other = some_mask("cuda"), some_mask("cuda")
    with setting(), FlopMeter() as meter:
        for share in (0.1, 0.2, 0.3, 0.4, 0.6):
            one.copy_(some_mask("cuda", share))
            other.copy_(some_mask("cuda", 1 - share))
            torch.autograd.grad(model(q, one, other, one, other), q)
            meter.step()
            expected += 6 * work_of(one, other)
    assert (meter.total(), meter.to_dict()["total_bounds"]) == (expected, {})
