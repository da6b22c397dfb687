"""torch's flash registry and newer `varlen_attn`s. With no GPU, the count of a call that is handed
back for its device shows that it reached tilewave, and that all its other arguments were taken."""

import inspect
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention as registry
from torch.nn.attention import varlen

import tilewave

aten = torch.ops.aten
STARTS = torch.tensor([0, 200, 256, 256], dtype=torch.int32)
LENGTHS = STARTS, STARTS, 256, 256


def tensors(head_dim=64, value_dim=64):
    shapes = (4, head_dim), (2, head_dim), (2, value_dim)
    return [torch.zeros(256, *shape, dtype=torch.bfloat16) for shape in shapes]


def reasons_of(call):
    """PyTorch has no kernel for the CPU."""
    tilewave.stats(reset=True)
    with pytest.raises(NotImplementedError, match="CPU"):
        call()
    return tilewave.stats()["reasons"]


def flash_forward():
    return aten._flash_attention_forward(*tensors(), *LENGTHS, 0.0, True, False)


@pytest.fixture
def other_kernels():
    """An implementation in the registry. Gives the list of the calls that reach it."""
    calls = []

    def forward(*args, **kwargs):
        calls.append(1)
        raise NotImplementedError("Not on the CPU")

    def register():
        library = torch.library.Library("aten", "IMPL")
        library.impl("_flash_attention_forward", forward, "CPU")
        return SimpleNamespace(remove=library._destroy)

    registry.register_flash_attention_impl("other", register_fn=register)
    yield calls
    registry.restore_flash_attention_impl(_raise_warn=False)


def test_in_any_order_tilewave_comes_first_and_the_active_kernel_second(other_kernels):
    actions = {
        "enable": tilewave.enable,
        "disable": tilewave.disable,
        "activate": lambda: registry.activate_flash_attention_impl("other"),
        "restore": lambda: registry.restore_flash_attention_impl(_raise_warn=False),
    }
    is_enabled = is_active = False
    for name in itertools.chain(*itertools.permutations(actions)):
        actions[name]()
        is_enabled = {"enable": True, "disable": False}.get(name, is_enabled)
        is_active = {"activate": True, "restore": False}.get(name, is_active)
        other_kernels.clear()
        assert reasons_of(flash_forward) == ({"device cpu": 1} if is_enabled else {})
        assert len(other_kernels) == is_active


def test_fa3_needs_no_package_under_enable_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    with tilewave.enable():
        registry.activate_flash_attention_impl("FA3")
        assert registry.current_flash_attention_impl() == "FA3"
        assert reasons_of(flash_forward) == {"device cpu": 1}
    registry.restore_flash_attention_impl()
    assert registry.current_flash_attention_impl() is None
    with pytest.raises(ImportError):
        registry.activate_flash_attention_impl("FA3")


# As torchtitan 0.4.0 calls it.
TITAN_CALLS = {
    "llama": ({}, {"window_size": (-1, 0)}),
    "flux": ({}, {"window_size": (-1, -1)}),
    "a window": ({}, {"window_size": (127, 0)}),
    "batch-invariant": ({}, {"window_size": (-1, 0), "num_splits": 1}),
    "deepseek": ({"head_dim": 192, "value_dim": 128}, {"window_size": (-1, 0), "scale": 0.1}),
}


@pytest.mark.skipif(
    "backend" not in inspect.signature(varlen._varlen_attn._init_fn).parameters,
    reason="this torch's varlen_attn has only the flash operators",
)
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("name", TITAN_CALLS)
def test_the_operators_of_a_newer_varlen_attn_are_ours(name, backend, monkeypatch):
    sizes, options = TITAN_CALLS[name]
    chosen = getattr(registry.SDPBackend, backend).value
    monkeypatch.setattr(varlen, "_select_backend", lambda *args, **kwargs: chosen)
    q, k, v = tensors(**sizes)
    out, lse = q.new_zeros(256, 4, v.size(2)), torch.zeros(4, 256)
    state, window = torch.zeros(2, dtype=torch.uint64), list(options["window_size"])

    def forward():
        varlen.varlen_attn(q, k, v, *LENGTHS, enable_gqa=True, **options)

    def backward():
        last = window == [-1, 0], state, options.get("scale"), window, chosen
        torch.ops.torch_attn._varlen_attn_backward(out, q, k, v, out, lse, *LENGTHS, *last)

    with tilewave.enable():
        assert reasons_of(forward) == reasons_of(backward) == {"device cpu": 1}
