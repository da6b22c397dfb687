"""A scalar of the wrong type gets one line that names it, from every public function."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tilewave
from tilewave import distributed, flash_attn

Q, A = torch.ones(1, 2, 4, 8), torch.ones(4, 4)
FLASH = "dropout_p softmax_scale causal window_size softcap deterministic"
CALLS = {
    "attention": (
        partial(tilewave.attention, Q, Q, Q),
        "causal window scale softcap dropout_p deterministic return_lse",
    ),
    "sdpa": (
        partial(tilewave.scaled_dot_product_attention, Q, Q, Q),
        "dropout_p is_causal scale enable_gqa",
    ),
    "gemm": (partial(tilewave.gemm, A, A), "free_sms"),
    "batched gemm": (partial(tilewave.gemm, A[None], A), "free_sms"),
    "flash": (partial(flash_attn.flash_attn_func, Q, Q, Q), FLASH),
    "flash with lse": (partial(flash_attn.flash_attn_func, Q, Q, Q, return_attn_probs=True), FLASH),
}
SCALARS = [(call, name) for call, (_, names) in CALLS.items() for name in names.split()]


def assert_named(call, name, value, error=ValueError):
    with pytest.raises(error, match=rf"^\w+: {name} is .*, but ") as raised:
        call(**{name: value})
    assert len(str(raised.value)) < 140
    assert raised.value.__context__ is None or raised.value.__suppress_context__


@pytest.mark.parametrize("value", ["5", [1, 2, 3], object()], ids=["str", "list", "object"])
@pytest.mark.parametrize(("call", "name"), SCALARS)
def test_a_wrong_type_is_named(call, name, value):
    assert_named(CALLS[call][0], name, (value, 0) if name.startswith("window") else value)


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        ("attention", "window", (2**70, 0)),
        ("attention", "scale", 10**400),
        ("attention", "softcap", torch.ones(2)),
        ("attention", "dropout_p", None),
        ("flash", "window_size", (0, 2**63)),
        ("gemm", "free_sms", 2.5),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_number_that_does_not_convert_is_named(call, name, value):
    assert_named(CALLS[call][0], name, value)


def test_max_seqlen_is_named():
    q, starts = Q[0], torch.tensor([0, 2])
    call = partial(flash_attn.flash_attn_varlen_func, q, q, q, starts, starts, max_seqlen_k=2)
    assert_named(call, "max_seqlen_q", "2")


def test_the_fused_products_name_theirs():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for function, name, value in (
            (distributed.matmul_all_reduce, "bands", 2**70),
            (distributed.matmul_reduce_scatter, "dim", "0"),
            (distributed.all_gather_matmul, "dim", None),
            (distributed.matmul_all_to_all, "input_split_sizes", ["4"]),
        ):
            assert_named(partial(function, A, A), name, value, TypeError)
    finally:
        dist.destroy_process_group()


def test_a_good_call_is_not_checked(monkeypatch):
    monkeypatch.setattr("tilewave._ops.scalars._RULES", None)
    for call, _ in CALLS.values():
        call()


def test_another_error_is_not_blamed_on_a_scalar(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("full")

    monkeypatch.setattr("tilewave._ops.attention._operator", fail)
    with pytest.raises(torch.OutOfMemoryError):
        tilewave.attention(
            Q, Q, Q, causal=1, deterministic=None, scale=torch.tensor(2), window=(2**63 - 1, None)
        )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("call", CALLS)
def test_a_good_call_compiles_into_one_graph(call):
    function = CALLS[call][0]
    compiled = torch.compile(lambda: function(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), function())


NUMBERS = {
    "dropout_p": np.float64(0),
    "scale": np.float64(0.7),
    **dict.fromkeys(("softmax_scale", "softcap"), np.float32(0.7)),
    **dict.fromkeys(("window", "window_size"), (np.int64(1), 0)),
    **dict.fromkeys(("causal", "is_causal", "enable_gqa", "deterministic", "return_lse"), np.True_),
    "free_sms": np.int64(2),
}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("call", "name"), SCALARS)
def test_a_numpy_number_compiles(call, name):
    given, generator = CALLS[call][0], torch.Generator().manual_seed(0)
    tensors = [torch.randn(tensor.shape, generator=generator) for tensor in given.args]
    function = partial(given.func, *tensors, **given.keywords)
    compiled = torch.compile(lambda: function(**{name: NUMBERS[name]}), backend="aot_eager")
    torch.testing.assert_close(compiled(), function(**{name: NUMBERS[name]}))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("call", "name"), [("attention", "window"), ("flash", "window_size")])
def test_a_trace_does_not_round_a_numpy_window(call, name):
    compiled = torch.compile(lambda side: CALLS[call][0](**{name: (side, 0)}), backend="aot_eager")
    with pytest.raises(ValueError, match="each side"):
        compiled(np.float64(1.5))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_trace_keeps_the_error_of_a_wrong_type():
    compiled = torch.compile(
        lambda: flash_attn.flash_attn_func(Q, Q, Q, window_size=(2.0, 0)),
        fullgraph=True,
        backend="eager",
    )
    with pytest.raises(RuntimeError, match="each side must be an int or None"):
        compiled()
