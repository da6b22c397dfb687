"""A checkpoint ends its recomputation by raising in the last save. No node may outlive that."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import tilewave
from layer_forms import MLPS, NORMS, WIDTH, Layer
from tilewave._library import ops

pytestmark = pytest.mark.kernels


def assert_frees_the_recomputation(function, x):
    """A node that is left over holds the graph behind it, and so what that has saved."""
    storages = []

    class Holding(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.held = torch.empty(1)
            storages.append(StorageWeakRef(context.held.untyped_storage()))
            return x.clone()

        backward = staticmethod(lambda context, grad: grad)

    checkpoint(lambda x: function(Holding.apply(x)), x, use_reentrant=False).sum().backward()
    assert [each.expired() for each in storages] == [True, True]


@pytest.mark.parametrize("form", [*NORMS.values(), *MLPS.values()], ids=[*NORMS, *MLPS])
def test_a_fused_layer(device, form):
    layer = Layer(form, projections=form in MLPS.values()).to(device, torch.bfloat16)
    x = torch.randn(3, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)
    with tilewave.fuse(layer):
        assert_frees_the_recomputation(layer, x)


def test_a_loss_that_saves_a_copy(device):
    x = torch.randn(3, 16, device=device, requires_grad=True)
    labels = torch.arange(3, device=device)
    assert_frees_the_recomputation(lambda x: ops._cross_entropy(x, labels, 2, -100, True)[0], x)


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", ["operator", "function", "enabled"])
def test_attention(device, way):
    attend = {
        "operator": lambda q: ops.attention(q, q, q, None, 0.0, False, None, None, None, False)[0],
        "function": lambda q: tilewave.attention(q, q, q),
        "enabled": lambda q: F.scaled_dot_product_attention(q, q, q),
    }[way]
    if (device, way) == ("cpu", "operator"):
        pytest.skip("the kernels' operator has none for the CPU")
    q = torch.randn(1, 2, 9, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    with tilewave.enable() if way == "enabled" else nullcontext():
        assert_frees_the_recomputation(attend, q)
