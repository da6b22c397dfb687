"""Memory, waits for the device, and time on the host."""

import statistics
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import bases
import tilewave
from calls import forward_and_backward
from cases import MANY_OPTIONS, MIXED, Case
from checks import assert_counted, assert_served
from masks import padding, random_mask, written_as
from memory import peak_bytes
from waits import Operators, no_waits, while_the_gpu_sleeps

pytestmark = pytest.mark.gpu


def peak_of(call, function=None):
    return peak_bytes(partial(call.run, function))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("group", [1, 4, 8])
@pytest.mark.parametrize("length", [197, 2200, 4096])
def test_memory_peaks_no_higher_than_flash_attention_2(head_dim, group, length):
    call = Case(group=group, q_len=length, kv_len=length, head_dim=head_dim, causal=True).call()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = peak_of(call, pytorch_attention)
    assert peak_of(call) <= theirs


def test_memory_grows_linearly_with_length():
    short, long = (peak_of(Case(q_len=n, kv_len=n, causal=True).call()) for n in (2048, 16384))
    assert long <= 8 * short * 1.01


FEATURES = {
    "none": {},
    "padding": {"mask": "padding"},
    "documents": {"mask": "documents"},
    "dropout": {"dropout_p": 0.1},
    "float32": {"dtype": torch.float32},
    "deterministic": {"deterministic": True},
}


def with_feature(feature, length):
    case = Case(kv_heads=2, group=2, q_len=length, kv_len=length)
    if feature == "expanded padding":
        mask = written_as("-inf", padding(case.scores)).expand(case.scores)
    elif feature == "learned key bias":
        mask = random_mask((4, 1, length), "bias").requires_grad_()
    else:
        return case.but(**FEATURES[feature]).call()
    return case.call().but(attn_mask=mask)


@pytest.mark.parametrize(
    "feature",
    ["padding", "expanded padding", "learned key bias", "dropout", "float32", "deterministic"],
)
def test_no_feature_allocates_queries_by_keys(attention, feature):
    peaks = [peak_of(with_feature(feature, length), attention) for length in (4096, 16384)]
    # The tenth is for what is kept per tile. One bit for each score of one head would exceed it.
    assert peaks[1] <= 4 * peaks[0] * 1.1, peaks
    assert_served(forward=2, backward=2)


@pytest.mark.parametrize(
    ("kind", "learned"), [("bool", False), ("lowest", False), ("bias", False), ("bias", True)]
)
@pytest.mark.parametrize("length", [4096, 4099])
def test_dense_mask_is_neither_copied_nor_expanded(attention, kind, learned, length):
    mask = random_mask((length, length), kind).requires_grad_(learned)
    call = Case(q_len=length, kv_len=length).call()
    extra = peak_of(call.but(attn_mask=mask), attention) - peak_of(call, attention)
    # A summary may take a few bits for each element. A gradient is summed in float32, then rounded.
    assert extra / mask.numel() <= 0.5 + learned * (4 + mask.element_size())
    assert_served(forward=2, backward=2)


@pytest.mark.parametrize("kind", ["bool", "lowest", "bias"])
@pytest.mark.parametrize("head_dim", [64, 80, 128])
def test_with_a_mask_memory_peaks_no_higher_than_pytorchs(kind, head_dim):
    case = Case(kv_heads=8, q_len=4096, kv_len=4096, head_dim=head_dim, gaps=False)
    call = case.call().but(attn_mask=random_mask((2, 1, 4096, 4096), kind))
    assert peak_of(call) <= peak_of(call, pytorch_attention)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("bool", torch.float16),
        ("bool", torch.float32),
        ("bias", torch.bfloat16),
        ("bias", torch.float16),
    ],
    ids=str,
)
def test_in_other_dtypes_too_memory_peaks_no_higher_than_pytorchs(kind, dtype):
    case = Case(kv_heads=8, q_len=4096, kv_len=4096, dtype=dtype, gaps=False)
    call = case.call().but(attn_mask=random_mask((2, 1, 4096, 4096), kind, torch.float32))
    assert peak_of(call) <= peak_of(call, pytorch_attention)


@pytest.mark.parametrize("head_dim", [32, 64, 80, 128])
def test_float32_keeps_split_copies_of_two_inputs_alone(head_dim):
    case = Case(kv_heads=8, q_len=4096, kv_len=4096, head_dim=head_dim, dtype=torch.float32)
    call = case.but(gaps=False).call()
    # The output, three gradients, the two copies, and a few floats for each row.
    assert peak_of(call) <= call.q.numel() * 4 * (6 + 9 / head_dim)


def test_very_many_tiny_sequences_do_not_fill_the_card():
    case = Case(batch=10000, kv_heads=16, q_len=1, kv_len=3, head_dim=128)
    assert peak_of(case.call()) < 8 * 2**30
    assert_served(forward=1, backward=1)


@bases.every_family_on_gpu
@pytest.mark.parametrize("is_deterministic", [False, True], ids=["any order", "deterministic"])
def test_memory_follows_the_real_tokens(base, is_deterministic):
    base = base.but(causal=True, deterministic=is_deterministic)
    whole = peak_bytes(base.but(batch=1, q_len=8192).call().run)
    # Padded to the longest, these would be 32 times as many tokens. A workspace may pad to a tile.
    assert peak_bytes(base.but(q_len=(4096, *[64] * 64)).call().run) <= 2 * whole
    assert peak_bytes(base.but(batch=1, q_len=8192, **MANY_OPTIONS).call().run) <= 1.1 * whole
    assert_counted("cuda", 3, 3)


@pytest.mark.parametrize("feature", ["none", "documents", "learned key bias", "dropout", "float32"])
def test_new_length_never_waits_for_the_device(attention, feature):
    with_feature(feature, 999).run(attention)
    call = with_feature(feature, 777)
    with while_the_gpu_sleeps():
        call.run(attention)
    assert_served(forward=2, backward=2)


@bases.every_family_on_gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"q_len": 200},
        {"q_len": 1, "kv_len": 3000},
        {},
        {"index_dtype": torch.int64},
        {"lengths_on_cpu": True},
    ],
    ids=["dense", "decoding", "packed", "int64", "lengths on the CPU"],
)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_host_never_waits(base, changes):
    case = base.but(**{"q_len": MIXED} | MANY_OPTIONS | changes, dropout_p=0.1, deterministic=True)
    call = case.call()
    call.run()
    # The second names the culprit, but sees only the waits that go through PyTorch.
    with while_the_gpu_sleeps(), no_waits("cuda"):
        call.run()
    assert_counted("cuda", 2, 2)


@bases.on_gpu
@pytest.mark.parametrize("is_watched", [False, True], ids=["eager", "dispatch mode"])
def test_host_never_waits_for_pinned_lengths_and_may_rewrite_them(base, is_watched):
    call = base.but(q_len=MIXED, lengths_on_cpu=True).call()
    starts, operators = call.options["cu_seqlens_q"].pin_memory(), Operators()
    attend = partial(tilewave.attention, call.q, call.k, call.v, cu_seqlens_q=starts)
    with Operators():  # The first use of a mode imports for seconds.
        expected = attend()
    with while_the_gpu_sleeps():
        with operators if is_watched else nullcontext():
            out = attend(cu_seqlens_k=starts)
        starts.zero_()
    assert torch.equal(out, expected)
    assert operators.names.count("_upload_starts") == is_watched
    assert_counted("cuda", 2, 0)


def test_new_length_costs_what_a_repeated_one_does():
    def seconds(tensors):
        torch.cuda.synchronize()
        start = time.perf_counter()
        forward_and_backward(tilewave.scaled_dot_product_attention, *tensors, is_causal=True)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    longest = Case(kv_heads=32, q_len=5000, kv_len=5000, head_dim=128).tensors()
    seconds(longest)
    ratios = []
    for length in range(4901, 3000, -19):
        tensors = [t[:, :, :length] for t in longest]
        ratios.append(seconds(tensors) / seconds(tensors))
    assert statistics.median(ratios) <= 1.05, ratios


def host_microseconds(function, inputs, calls=100):
    """The median, since a launch can block while another process has the device."""
    torch.cuda.synchronize()
    seconds = []
    for _ in range(calls):
        start = time.perf_counter()
        function(*inputs, is_causal=True)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


@pytest.mark.parametrize("requires_grad", [False, True])
def test_warm_forward_takes_less_host_time_than_flash_attention_2(attention, requires_grad):
    inputs = [t.requires_grad_(requires_grad) for t in Case().tensors()[:3]]
    ratios = []
    for _ in range(21):  # A host changes its pace, so each turn is compared with the next.
        ours = host_microseconds(attention, inputs)
        with tilewave.disable(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            ratios.append(ours / host_microseconds(pytorch_attention, inputs))
    assert statistics.median(ratios) < 1, ratios
