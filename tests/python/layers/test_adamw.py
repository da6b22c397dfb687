"""Fused AdamW under enable(), against PyTorch's own kernel. No result may differ at all."""

import copy
import itertools
import math

import pytest
import torch

import tilewave
from checks import every_dtype
from tilewave._library import ops

ARRAYS = ("param", "grad", "exp_avg", "exp_avg_sq")
CHUNK = 4096  # The elements of one block.
DEFAULTS = {
    "lr": 1e-3,
    "beta1": 0.9,
    "beta2": 0.999,
    "weight_decay": 0.1,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
}


def scalar(value):
    return torch.tensor(value, dtype=torch.float32, device="cuda")


class State:
    """Each row of `memory` holds one array of every tensor, with live values in the gaps too."""

    def __init__(self, sizes, dtype=torch.bfloat16, shifts=(0, 0, 0, 0)):
        self.sizes, self.shifts = sizes, shifts
        self.starts = list(itertools.accumulate((n // 8 * 8 + 24 for n in sizes), initial=8))
        memory = torch.randn(4, self.starts.pop(), device="cuda") * 0.05
        memory[3].square_()
        self.memory = memory.to(dtype)
        self.steps = torch.randint(1, 50, (len(sizes),), device="cuda").float()

    def lists(self):
        """The operator's positional arguments."""
        places = list(zip(self.starts, self.sizes, strict=True))
        arrays = [
            [row.narrow(0, start + shift, size) for start, size in places]
            for row, shift in zip(self.memory, self.shifts, strict=True)
        ]
        return [*arrays, [], list(self.steps)]

    def step(self, change=None, **options):
        lists = self.lists()
        if change:
            change(lists)
        torch._fused_adamw_(*lists, **DEFAULTS | options)


def assert_same(ours, theirs, note=""):
    """Bit for bit, but for the payloads of NaN."""
    __tracebackhide__ = True
    for name, mine, expected in zip(ARRAYS, ours, theirs, strict=True):
        bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[mine.itemsize]
        ulps = (mine.view(bits).long() - expected.view(bits).long()).abs()
        ulps[mine.isnan() & expected.isnan()] = 0
        assert not ulps.any(), (
            f"{name} {note}: {ulps.count_nonzero()} of {ulps.numel()} differ, most at "
            f"{ulps.argmax()}, by {ulps.max()} in the last place"
        )


def assert_calls(served, handed_back=0):
    __tracebackhide__ = True
    assert tilewave.stats(reset=True)["optimizer"] == {"served": served, "handed_back": handed_back}


def check(state, change=None, served=1, **options):
    """Steps a copy of `state` on each kernel, and returns our copy's memory."""
    __tracebackhide__ = True
    ours, theirs = copy.deepcopy(state), copy.deepcopy(state)
    theirs.step(change, **options)
    with tilewave.enable():
        ours.step(change, **options)
    assert_calls(served, 1 - served)
    assert_same(ours.memory, theirs.memory, options)
    return ours.memory


@every_dtype
def test_any_length_and_alignment(dtype):
    sizes = [1, 2, 7, 128, 0, 257, 2049, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK, 100_003]
    one_shifted = [(1, 0, 0, 0), (0, 2, 0, 0), (0, 0, 4, 0), (0, 0, 0, 7)]
    for shifts in [(0, 0, 0, 0), (3, 3, 3, 3), (1, 2, 3, 4), *one_shifted]:
        state = State(sizes, dtype, shifts)
        assert not torch.equal(check(state), state.memory)
        check(state, grad_scale=scalar(3))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [256, 257, 900])
def test_many_tensors_each_at_its_own_step(count):
    check(State(torch.randint(1, 3 * CHUNK, (count,)).tolist()))


@every_dtype
def test_options(dtype):
    state = State([16 * CHUNK + 5] * 5, dtype)
    state.steps[:] = scalar([1, 2, 10, 1000, 1e6])
    for options in (
        {"maximize": True},
        {"weight_decay": 0.0},
        {"lr": 0.0},
        {"lr": 0.5},
        {"lr": scalar(3e-2)},
        {"lr": torch.tensor(3e-2, dtype=torch.float64)},
        {"beta1": 0.0, "beta2": 0.0},
        {"beta1": 0.95, "beta2": 0.95, "eps": 1e-15},
        {"eps": 0.0},
        {"grad_scale": scalar(1024), "found_inf": scalar(0), "maximize": True},
    ):
        check(state, **options)
    assert_same(check(state, grad_scale=scalar(2), found_inf=scalar(1)), state.memory)


@every_dtype
def test_terms_that_cancel(dtype):
    state = State([256 * CHUNK + 100], dtype)
    param, grad, exp_avg, _ = state.memory
    # The parameter is the rounded length of its own step.
    param.zero_()
    param.copy_(-check(state, lr=0.1)[0])
    stepped = check(state, lr=0.1, weight_decay=0.0)[0]
    assert stepped.abs().median() < param.abs().median() / 100
    check(state, lr=0.1, weight_decay=0.01)
    # 0.9 exp_avg + 0.1 grad is 0, or nearly.
    grad.copy_(-9 * exp_avg)
    assert check(state)[2].abs().median() < exp_avg.abs().median() / 100


@every_dtype
def test_any_bits(dtype):
    state = State([256 * CHUNK, 8 * CHUNK - 1], dtype)
    state.memory.view(torch.int16).random_(-(2**15), 2**15)
    state.memory[3, ::2].abs_()
    limits = torch.finfo(dtype)
    magnitudes = [0, limits.tiny * limits.eps, limits.tiny, 1, limits.max, math.inf, math.nan]
    values = scalar([*magnitudes, *(-x for x in magnitudes)])
    combinations = torch.cartesian_prod(*[values] * 4).T
    state.memory[:, 8 : 8 + combinations.shape[1]] = combinations
    for options in ({}, {"weight_decay": 0.0, "eps": 0.0}, {"grad_scale": scalar(0.3)}):
        check(state, **options)
    state.steps.zero_()
    check(state)


@pytest.mark.gpu
def test_dense_layouts_other_than_contiguous():
    def transpose(lists):
        for arrays in lists[:4]:
            arrays[0] = arrays[0].view(64, 1, 128).transpose(0, 2)
        lists[1][0] = lists[1][0].as_strided((128, 1, 64), (1, 7, 128))

    check(State([64 * 128]), transpose)


@pytest.mark.gpu
def test_a_tensor_of_over_two_billion_elements():
    period = CHUNK + 3
    small = State([period])
    *arrays, _, steps = small.lists()
    large = [array.repeat(2**31 // period + 3, 1) for (array,) in arrays]
    small.step()
    with tilewave.enable():
        torch._fused_adamw_(*([array] for array in large), [], steps, **DEFAULTS)
    assert_calls(served=1)
    same = [bool((big == array).all()) for big, (array,) in zip(large, arrays, strict=True)]
    del large
    torch.cuda.empty_cache()
    assert same == [True] * 4


@pytest.mark.gpu
def test_a_cuda_graph_reads_steps_and_lr_at_each_replay():
    ours, lr = State([CHUNK + 9] * 300), scalar(0)
    check(ours, lr=lr)  # Loads the kernel.
    theirs, graph = copy.deepcopy(ours), torch.cuda.CUDAGraph()
    with tilewave.enable(), torch.cuda.graph(graph):
        ours.steps += 1
        ours.step(lr=lr)
    for rate in (1e-2, 3e-3):
        lr.fill_(rate)
        graph.replay()
        theirs.steps += 1
        theirs.step(lr=lr)
    assert_calls(served=1)
    assert_same(ours.memory, theirs.memory)


def train(make_optimizer, dtype, scaler=None):
    """Four steps, of which the second has an infinite gradient if there is a scaler."""
    torch.manual_seed(0)
    param = torch.randn(3, CHUNK - 1, device="cuda", dtype=dtype, requires_grad=True)
    optimizer = make_optimizer([param], lr=1e-2, eps=1e-4, fused=True)
    for step in range(4):
        optimizer.zero_grad()
        loss = (param * torch.randn_like(param)).float().sum()
        if scaler:
            scaler.scale(loss * (math.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
    state = optimizer.state[param]
    assert state["step"] == (3 if scaler else 4)
    return param.detach(), param.grad, state["exp_avg"], state["exp_avg_sq"]


def decoupled_adam(params, **options):
    return torch.optim.Adam(params, weight_decay=0.1, decoupled_weight_decay=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, decoupled_adam])
def test_pytorchs_optimizers_reach_it(make_optimizer):
    expected = train(make_optimizer, torch.bfloat16)
    with tilewave.enable():
        assert_same(train(make_optimizer, torch.bfloat16), expected)
    assert_calls(served=4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_grad_scaler(dtype):
    def scaled():
        return train(torch.optim.AdamW, dtype, torch.amp.GradScaler("cuda", init_scale=64))

    expected = scaled()
    with tilewave.enable():
        assert_same(scaled(), expected)
    assert_calls(served=4)


@pytest.mark.gpu
def test_a_step_in_a_gradient_hook_follows_the_present_setting():
    state, weight = State([100]), scalar(1).requires_grad_()
    weight.register_post_accumulate_grad_hook(lambda _weight: state.step())
    loss = 2 * weight
    with tilewave.enable():
        loss.backward()
        loss = 2 * weight
    assert_calls(served=1)
    loss.backward()
    assert_calls(served=0)


@pytest.mark.gpu
def test_it_can_be_turned_off_alone():
    ops._set_serves_optimizer(False)
    try:
        with tilewave.enable():
            State([100]).step()
            assert ops._is_enabled()
    finally:
        ops._set_serves_optimizer(True)
    assert_calls(served=0)


@pytest.mark.gpu
def test_it_is_served_under_a_meter():
    with tilewave.FlopMeter():
        check(State([100]))


@pytest.mark.gpu
def test_other_calls_are_handed_back_even_in_strict_mode(monkeypatch):
    def with_maxima(lists):
        lists[4] = [torch.ones_like(array) for array in lists[3]]

    def share_a_gradient(lists):
        lists[1][1] = lists[1][0]

    monkeypatch.setenv("TILEWAVE_STRICT", "1")
    check(State([100], torch.float64), served=0)
    check(State([100]), with_maxima, served=0, amsgrad=True)
    check(State([100, 100]), share_a_gradient, served=0)
    check(State([100]), served=0, eps=1e-40)


@pytest.mark.gpu
def test_pytorch_raises_its_own_errors():
    def assert_refused(change=None, **options):
        with pytest.raises(RuntimeError) as theirs:
            State([64]).step(change, **options)
        with tilewave.enable(), pytest.raises(RuntimeError) as ours:
            State([64]).step(change, **options)
        assert str(ours.value).splitlines()[0] == str(theirs.value).splitlines()[0]
        assert_calls(served=0, handed_back=1)

    def transpose_the_gradient(lists):
        for arrays in lists[:4]:
            arrays[0] = arrays[0].view(8, 8)
        lists[1][0] = lists[1][0].T

    def leave_gaps(lists):
        for arrays in lists[:4]:
            arrays[0] = arrays[0][::2]

    def shorten_the_gradient(lists):
        lists[1][0] = lists[1][0][:32]

    def widen_the_gradient(lists):
        lists[1][0] = lists[1][0].float()

    for change in (transpose_the_gradient, leave_gaps, shorten_the_gradient, widen_the_gradient):
        assert_refused(change)
    assert_refused(lr=scalar(1e-3).double())
    assert_refused(grad_scale=scalar(2).double())


def test_steps_on_the_cpu_are_not_counted():
    param = torch.ones(8, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    with tilewave.enable():
        torch.optim.AdamW([param], lr=0.5, weight_decay=0, fused=True).step()
    assert param.tolist() == [0.5] * 8
    assert_calls(served=0)
