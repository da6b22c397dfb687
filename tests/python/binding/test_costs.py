"""Memory, and time on the host, beside PyTorch's FlashAttention-2."""

import gc
import statistics
import time
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

import tilewave
from checks import deterministic
from inputs import HEAD_DIMS, Case
from masks import documents, padding, random_mask, written_as
from reference import assert_served, forward_and_backward

pytestmark = pytest.mark.gpu


def peak_bytes(function, case, is_causal=True, **options):
    tensors = case.tensors()
    # Autograd's thread may still hold the last backward's gradients, until it starts another.
    torch.ones((), device="cuda", requires_grad=True).neg().backward()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    forward_and_backward(function, *tensors, is_causal=is_causal, enable_gqa=True, **options)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("group", [1, 4, 8])
@pytest.mark.parametrize("length", [197, 2200, 4096])
def test_memory_peaks_no_higher_than_flash_attention_2(head_dim, group, length):
    case = Case(group=group, q_len=length, kv_len=length, head_dim=head_dim)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = peak_bytes(pytorch_attention, case)
    ours = peak_bytes(tilewave.scaled_dot_product_attention, case)
    assert ours <= theirs


def test_memory_grows_linearly_with_length():
    short, long = (
        peak_bytes(tilewave.scaled_dot_product_attention, Case(q_len=length, kv_len=length))
        for length in (2048, 16384)
    )
    assert long <= 8 * short * 1.01


def with_feature(feature, length):
    """A case, and the options of a call on it."""
    case = Case(
        kv_heads=2,
        group=2,
        q_len=length,
        kv_len=length,
        dtype=torch.float32 if feature == "float32" else torch.bfloat16,
    )
    options = {"is_causal": False}
    if feature == "padding":
        options["attn_mask"] = padding(case.scores)
    elif feature == "expanded padding":
        options["attn_mask"] = written_as("-inf", padding(case.scores)).expand(case.scores)
    elif feature == "documents":
        options["attn_mask"] = documents(case.scores)
    elif feature == "learned key bias":
        options["attn_mask"] = random_mask((4, 1, length), "bias").requires_grad_()
    elif feature == "dropout":
        options["dropout_p"] = 0.1
    return case, options


@pytest.mark.parametrize(
    "feature",
    ["padding", "expanded padding", "learned key bias", "dropout", "float32", "deterministic"],
)
def test_no_feature_allocates_queries_by_keys(attention, feature):
    peaks = []
    for length in (4096, 16384):
        case, options = with_feature(feature, length)
        with deterministic() if feature == "deterministic" else nullcontext():
            peaks.append(peak_bytes(attention, case, **options))
    # The tenth is for what is kept per tile. One bit for each score of one head would exceed it.
    assert peaks[1] <= 4 * peaks[0] * 1.1, peaks
    assert_served(forward=2, backward=2)


@pytest.mark.parametrize(
    ("kind", "learned"), [("bool", False), ("lowest", False), ("bias", False), ("bias", True)]
)
@pytest.mark.parametrize("length", [4096, 4099])
def test_dense_mask_is_neither_copied_nor_expanded(attention, kind, learned, length):
    case = Case(q_len=length, kv_len=length)
    mask = random_mask((length, length), kind).requires_grad_(learned)
    extra = peak_bytes(attention, case, False, attn_mask=mask) - peak_bytes(attention, case, False)
    # A summary may take a few bits for each element. A gradient is summed in float32, then rounded.
    assert extra / mask.numel() <= 0.5 + learned * (4 + mask.element_size())
    assert_served(forward=2, backward=2)


def test_very_many_tiny_sequences_do_not_fill_the_card():
    case = Case(batch=10000, kv_heads=16, q_len=1, kv_len=3, head_dim=128)
    assert peak_bytes(tilewave.scaled_dot_product_attention, case, is_causal=False) < 8 * 2**30
    assert_served(forward=1, backward=1)


@pytest.mark.parametrize("feature", ["none", "documents", "learned key bias", "dropout", "float32"])
def test_new_length_never_waits_for_the_device(attention, feature):
    case, options = with_feature(feature, 999)
    forward_and_backward(attention, *case.tensors(), enable_gqa=True, **options)
    case, options = with_feature(feature, 777)
    tensors = case.tensors()
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)  # Clock cycles: about a quarter of a second.
    slept = torch.cuda.Event()
    slept.record()
    forward_and_backward(attention, *tensors, enable_gqa=True, **options)
    assert not slept.query()
    assert_served(forward=2, backward=2)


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
    for length in range(4901, 3000, -97):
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
    ours, theirs = [], []
    for _ in range(7):
        ours.append(host_microseconds(attention, inputs))
        with tilewave.disable(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            theirs.append(host_microseconds(pytorch_attention, inputs))
    assert min(ours) <= min(theirs)
