"""enable(), disable() and stats(). A CPU call is counted exactly when it reaches tilewave."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils.checkpoint import checkpoint

import tilewave
from checks import NO_PRODUCTS


def attend(x):
    return pytorch_attention(x, x, x)


def calls_seen():
    return tilewave.stats(reset=True)["handed_back"]["forward"]


def is_on():
    attend(torch.ones(1, 1, 2, 8))
    return calls_seen() == 1


def switched(enabled):
    return tilewave.enable() if enabled else tilewave.disable()


def leaf():
    return torch.randn(1, 1, 2, 8, requires_grad=True)


class Identity(torch.autograd.Function):
    """Takes a node's number even under no_grad, as every custom function does."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad


class AttendsInBackward(torch.autograd.Function):
    """Asks for the setting in its backward, as the nodes of PyTorch's fused CUDA operators do."""

    @staticmethod
    def forward(context, x):
        attend(x)
        return x.clone()

    @staticmethod
    def backward(context, grad):
        attend(grad)
        return grad


@pytest.fixture(params=["same thread", "another thread"])
def backward(request):
    """A backward pass runs on the caller's thread for the CPU, and on another for a GPU."""
    with ThreadPoolExecutor(1) as pool:
        if request.param == "same thread":
            yield lambda out: out.sum().backward()
        else:
            yield lambda out: pool.submit(out.sum().backward).result()


def test_plain_calls_take_effect_at_once():
    assert not is_on()
    tilewave.enable()
    assert is_on()
    tilewave.enable()
    tilewave.disable()
    assert not is_on()


def test_blocks_restore_the_previous_setting():
    with tilewave.enable():
        with tilewave.enable():
            assert is_on()
        with tilewave.disable():
            assert not is_on()
        assert is_on()
    assert not is_on()


def test_block_that_raises_restores_it_too():
    with pytest.raises(KeyError), tilewave.enable():
        raise KeyError
    assert not is_on()


def test_block_undoes_the_plain_calls_inside_it():
    with tilewave.disable():
        tilewave.enable()
        kept = tilewave.enable()
    assert not is_on()
    with kept:
        assert is_on()
    assert not is_on()


def test_plain_calls_leave_nothing_behind():
    settings = [weakref.ref(switched(enabled)) for enabled in (True, False, True)]
    assert [setting() for setting in settings] == [None] * 3
    assert is_on()


@pytest.mark.parametrize(("first", "second"), list(product([False, True], repeat=2)))
@pytest.mark.parametrize("enters_late", [False, True])
def test_newest_of_overlapping_blocks_applies(first, second, enters_late):
    with ThreadPoolExecutor(1) as other:
        with switched(first):
            block = other.submit(switched, second).result()
            if not enters_late:
                other.submit(block.__enter__).result()
        if enters_late:
            other.submit(block.__enter__).result()
        assert is_on() == second
        other.submit(block.__exit__, None, None, None).result()
    assert not is_on()


@pytest.mark.parametrize("enabled", [False, True])
def test_decorator_switches_each_call_and_nothing_else(enabled):
    with switched(not enabled):

        @switched(enabled)
        def settings(depth):
            return [*(settings(depth=depth - 1) if depth else []), is_on()]

        assert is_on() != enabled
        assert settings(1) == settings(1) == [enabled, enabled]
        assert is_on() != enabled
    assert settings.__name__ == "settings"


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("form", ["with", "decorator"])
def test_block_in_a_compiled_function_is_undone(form, enabled):
    probe = torch.compiler.disable(is_on)

    def body(x):
        return x + 1, probe()

    def with_block(x):
        with switched(enabled):
            return body(x * 2)

    torch.compiler.reset()
    function = with_block if form == "with" else switched(enabled)(body)
    compiled = torch.compile(function, backend="eager")
    with switched(not enabled):
        for _ in range(2):
            assert compiled(torch.ones(2))[1] == enabled
            assert is_on() != enabled


def test_stats_in_a_compiled_function_are_read_once_per_call():
    @torch.compile(backend="eager")
    def step(x):
        return x + 1, tilewave.stats(reset=True)

    for calls in (1, 2):
        with tilewave.enable():
            for _ in range(calls):
                attend(leaf())
        assert step(torch.ones(2))[1]["handed_back"]["forward"] == calls
        assert calls_seen() == 0


def test_setting_holds_for_every_thread():
    with tilewave.enable(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_on).result()


def test_setting_holds_in_inference_mode():
    with tilewave.enable(), torch.inference_mode():
        assert is_on()


def test_overrides_can_be_installed_again():
    with tilewave.enable():
        torch.ops.tilewave._install_overrides()
        assert is_on()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_each_recomputation_follows_its_own_forward(use_reentrant):
    x = leaf()
    for setting in (tilewave.enable, tilewave.disable, tilewave.enable, tilewave.disable):
        with setting():
            x = checkpoint(attend, x, use_reentrant=use_reentrant)
    assert calls_seen() == 2
    for setting in (tilewave.enable, tilewave.disable):
        with setting():
            x.sum().backward(retain_graph=True)
        assert calls_seen() == 2


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("settings", [[True], [False], [True, False, True]], ids=str)
def test_recomputation_follows_a_forward_on_a_worker_thread(backward, settings, use_reentrant):
    def block(x):
        return attend(Identity.apply(x)).square()

    x = leaf()
    with ThreadPoolExecutor(1) as worker:
        for enabled in settings:
            with switched(enabled):
                x = worker.submit(checkpoint, block, x, use_reentrant=use_reentrant).result()
    assert calls_seen() == sum(settings)
    with switched(not settings[-1]):
        backward(x)
    assert calls_seen() == sum(settings)


def switch_elsewhere(enabled):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(switched, enabled).result()


@pytest.mark.parametrize("enabled", [False, True])
def test_a_reentrant_checkpoint_keeps_its_setting_when_another_thread_toggles(backward, enabled):
    """Or its recomputation would drop other weights than its forward pass did."""

    def block(x):
        x = attend(Identity.apply(x))
        if not torch.is_grad_enabled():
            switch_elsewhere(not enabled)
        return attend(Identity.apply(x))

    with switched(enabled):
        first = checkpoint(block, leaf(), use_reentrant=True)
        assert calls_seen() == 2 * enabled
        second = checkpoint(attend, leaf(), use_reentrant=True)
        assert calls_seen() == (not enabled)
        backward(first)
        assert calls_seen() == 2 * enabled
        backward(second)
        assert calls_seen() == (not enabled)


@pytest.mark.parametrize("enabled", [False, True])
def test_another_thread_may_toggle_between_two_kinds_of_checkpoint(backward, enabled):
    with switched(enabled):
        first = checkpoint(lambda x: attend(x).square(), leaf(), use_reentrant=False)
        switch_elsewhere(not enabled)
        second = checkpoint(attend, leaf(), use_reentrant=True)
        assert calls_seen() == 1
        backward(first)
        assert calls_seen() == enabled
        backward(second)
        assert calls_seen() == (not enabled)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_on_the_worker_does_not_change_its_earlier_forward(mode):
    with ThreadPoolExecutor(1) as worker:
        with tilewave.enable():
            out = worker.submit(checkpoint, attend, leaf(), use_reentrant=False).result()
        worker.submit(mode()(attend), leaf()).result()
    out.sum().backward()
    assert calls_seen() == 2


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_function_may_enable_by_itself(use_reentrant):
    def block(x):
        with tilewave.enable():
            x = attend(x)
        return attend(x).square()

    checkpoint(block, leaf(), use_reentrant=use_reentrant).sum().backward()
    assert calls_seen() == 2
    assert not is_on()


@pytest.mark.parametrize("enabled", [False, True])
def test_backward_of_a_recomputed_node_follows_the_original_forward(backward, enabled):
    with switched(enabled):
        out = checkpoint(AttendsInBackward.apply, leaf(), use_reentrant=True)
    with switched(not enabled):
        backward(out)
    assert calls_seen() == 3 * enabled


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize(
    "reentrant", [*product([False, True], repeat=2), *product([False, True], repeat=3)], ids=str
)
def test_nested_checkpoints_follow_the_original_forward(backward, reentrant, enabled):
    calls = []

    def block(x):
        calls.append(None)
        # Other nodes on both sides: the one that recomputes need not be next to the attention.
        return attend(Identity.apply(x)).square()

    for use_reentrant in reentrant:
        block = partial(checkpoint, block, use_reentrant=use_reentrant)
    with switched(enabled):
        out = block(leaf())
    with switched(not enabled):
        backward(out)
    assert len(calls) > 1
    assert calls_seen() == len(calls) * enabled


@pytest.mark.parametrize("enabled", [False, True])
def test_recomputed_nodes_follow_a_toggle_inside_the_function(backward, enabled):
    def block(x):
        x = AttendsInBackward.apply(x)
        with switched(not enabled):
            return AttendsInBackward.apply(AttendsInBackward.apply(x))

    with switched(enabled):
        out = checkpoint(block, leaf(), use_reentrant=True)
    with switched(not enabled):
        backward(out)
    assert calls_seen() == (3 if enabled else 6)


def test_captured_tensor_keeps_the_setting_of_its_own_forward(backward):
    with tilewave.enable():
        captured = AttendsInBackward.apply(leaf())
    backward(checkpoint(lambda x: attend(x) + captured, leaf(), use_reentrant=True))
    assert calls_seen() == 2


def test_failed_recomputation_leaves_nothing_behind():
    def fails_when_recomputed(x):
        x = attend(x)
        if torch.is_grad_enabled():
            raise KeyError
        return x

    with tilewave.enable():
        out = checkpoint(fails_when_recomputed, leaf(), use_reentrant=True)
    with pytest.raises(KeyError):
        out.sum().backward()
    assert calls_seen() == 2
    AttendsInBackward.apply(leaf()).sum().backward()
    assert calls_seen() == 0


def test_stats_is_a_plain_snapshot_and_reset_clears_it():
    empty = tilewave.stats()
    x = torch.ones(1, 1, 2, 8)
    tilewave.scaled_dot_product_attention(x, x, x)
    counted = {
        "served": {"forward": 0, "backward": 0},
        "handed_back": {"forward": 1, "backward": 0},
        "reasons": {"device cpu": 1},
        "copies": 0,
        **NO_PRODUCTS,
    }
    assert tilewave.stats() == counted
    assert tilewave.stats(reset=True) == counted
    assert tilewave.stats() == empty != counted
    assert {type(value) for value in empty.values()} == {dict, int}
