"""The fallback where the caller refills its tensors, and under compiled autograd and vmap."""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from torch._inductor.compile_fx import partition_fn
from torch._inductor.decomposition import select_decomp_table
from torch.autograd.graph import saved_tensors_hooks

import tilewave

pytestmark = pytest.mark.usefixtures("lenient", "fresh_compiler")

# A device, and a head dim at which the call falls back there.
either_device = pytest.mark.parametrize(
    ("device", "dim"), [("cpu", 8), pytest.param("cuda", 520, marks=pytest.mark.gpu)]
)

# Each option's value, and what it is refilled with.
REFILLS = {
    "a boolean mask": ("mask", lambda: torch.rand(16, 16) < 0.7),
    "an additive mask": ("mask", lambda: torch.randn(16, 16)),
    "sinks": ("sinks", lambda: torch.randn(2)),
    "lengths": ("cu_seqlens_q", lambda: torch.tensor([0, int(torch.randint(1000, ())) % 16, 16])),
}


def as_inductor_would_partition(function):
    """Inductor's passes, which drop a plain copy, without its generated code."""
    backend = aot_autograd(
        fw_compiler=nop, partition_fn=partition_fn, decompositions=select_decomp_table()
    )
    return torch.compile(function, backend=backend, fullgraph=True)


@either_device
@pytest.mark.parametrize("kind", REFILLS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_option_may_be_refilled_before_the_backward(device, dim, kind, is_compiled):
    name, draw = REFILLS[kind]
    value, other = draw().to(device), draw().to(device)
    assert not torch.equal(value, other)
    q = torch.randn((16, 2, dim) if kind == "lengths" else (1, 2, 16, dim), device=device)

    def attend(q, value):
        return tilewave.attention(q, q, q, softcap=3.0, **{name: value})

    expected = torch.autograd.grad(attend(q.requires_grad_(), value).square().sum(), q)
    with saved_tensors_hooks(lambda t: t, lambda t: t):
        out = (as_inductor_would_partition(attend) if is_compiled else attend)(q, value)
    value.data.copy_(other)
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), q), expected)


@either_device
def test_compiled_autograd_runs_the_backward_of_a_fused_call(device, dim):
    inputs = [torch.randn(1, 2, 16, dim, device=device, requires_grad=True) for _ in range(3)]
    expected = torch.autograd.grad(tilewave.attention(*inputs).square().sum(), inputs)
    loss = tilewave.attention(*inputs).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    torch.testing.assert_close(tuple(t.grad for t in inputs), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("function", [tilewave.attention, tilewave.scaled_dot_product_attention])
def test_vmap_over_other_tensors_than_those_of_the_call(device, function):
    # Its odd head dim is copied, by an autograd function that cannot run under a transform.
    q = torch.randn(1, 2, 16, 12, device=device, dtype=torch.bfloat16, requires_grad=True)

    def sample(dropout_p, zero):
        return function(q, q, q, dropout_p=dropout_p) + zero

    def samples(dropout_p, **options):
        return torch.vmap(partial(sample, dropout_p), **options)(q.new_zeros(2))

    assert torch.equal(samples(0.0)[1], sample(0.0, 0))
    assert not torch.equal(*samples(0.5, randomness="different"))
    assert torch.equal(*samples(0.5, randomness="same"))
    with pytest.raises(RuntimeError, match="randomness"):
        samples(0.5)
