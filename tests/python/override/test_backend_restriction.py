"""Under enable(), a call is served whatever sdpa_kernel() has pinned, unless it is MATH alone."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.utils._python_dispatch import TorchDispatchMode

import tilewave
from accuracy import assert_accurate
from calls import forward_and_backward, sdpa_call
from cases import Case
from checks import accuracy_checks, assert_served, check_all
from masks import padding, random_mask

pytestmark = pytest.mark.gpu

PINS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
    "cudnn or flash": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
    "math or flash": [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION],
}


def pinned(attention, backends):
    def call(*inputs, **options):
        with sdpa_kernel(backends, set_priority=True):
            return attention(*inputs, **options)

    return call


@pytest.mark.parametrize("pin", PINS)
def test_calls_that_the_pinned_backend_refuses_are_served(attention, pin):
    bias = random_mask((4, 200, 200), "bias").requires_grad_()
    with accuracy_checks(pinned(attention, PINS[pin]), copies=None) as check:
        check(Case(dtype=torch.float32), "float32")
        check(Case(group=4, dtype=torch.float32), "float32, grouped", is_causal=True)
        check(Case(group=2).call(), attn_mask=padding(Case().scores), dropout_p=0.1)
        check(Case(), "learned bias", attn_mask=bias)
        check(Case(q_len=50), "causal, not square", is_causal=True)
        check(Case(head_dim=36, value_dim=100), "odd dims")
        check(sdpa_call(*(t[0] for t in Case().tensors())), "3-D")


def test_float32_is_served_in_a_graph_traced_under_a_pin_that_refuses_it():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda q, k, v: pytorch_attention(q, k, v), backend="aot_eager", fullgraph=True
    )
    tensors = Case(q_len=192, dtype=torch.float32).tensors()
    with tilewave.enable(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        results = forward_and_backward(compiled, *tensors)
    assert_accurate(results, sdpa_call(*tensors))
    assert_served(forward=1, backward=1)


class Pause(TorchDispatchMode):
    """Holds a call at its first operator."""

    def __init__(self):
        super().__init__()
        self.reached, self.resume = Event(), Event()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.reached.set()
        assert self.resume.wait(30)
        return operator(*args, **(kwargs or {}))


def test_pin_comes_back_when_the_last_of_two_overlapping_traced_calls_ends():
    def attend(pause):
        with pause:
            return pytorch_attention(*inputs)

    def lifted():
        return (
            torch.backends.cuda.math_sdp_enabled(),
            torch.backends.cuda.mem_efficient_sdp_enabled(),
        )

    inputs = Case(dtype=torch.float32).tensors()[:3]
    pauses, calls, seen = [Pause(), Pause()], [], []
    with tilewave.enable(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION), ThreadPoolExecutor(2) as pool:
        for pause in pauses:
            calls.append(pool.submit(attend, pause))
            assert pause.reached.wait(30)
        for pause, call in zip(pauses, calls, strict=True):
            pause.resume.set()
            call.result()
            seen.append(lifted())
    assert seen == [(True, True), (False, False)]
    assert_served(forward=2, backward=0)


def test_math_alone_is_pytorchs():
    tensors = Case(dtype=torch.float32).tensors()
    math_attention = pinned(pytorch_attention, [SDPBackend.MATH])
    options = {"attn_mask": padding(Case().scores)}
    expected = forward_and_backward(math_attention, *tensors, **options)
    with tilewave.enable():
        results = forward_and_backward(math_attention, *tensors, **options)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert_served(forward=0, backward=0)


def test_direct_function_ignores_a_pin_to_math():
    attention = pinned(tilewave.scaled_dot_product_attention, [SDPBackend.MATH])
    check_all([Case(mask="padding")], attention)
