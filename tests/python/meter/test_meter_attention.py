"""The FLOPs of attention on every backend, against the true entries of an explicit mask."""

import itertools
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewave
from flop_counts import Counts, alike, cpu_and_meta, cpu_stubs, fused, measure, visible

aten = torch.ops.aten
LENGTHS = [(9, 9), (5, 12), (12, 5), (1, 7), (7, 1)]
TOP_LEFT, BOTTOM_RIGHT = {"right": 0}, {"right": 0, "from_end": True}
ALL_THREE = (True, True, True)


def assert_model_counts(reading, expected, case=None):
    __tracebackhide__ = True
    assert [counts[:2] for counts in reading.passes] == [counts[:2] for counts in expected], case


def inputs(shapes, device, needs=ALL_THREE, dtype=torch.float32):
    return [
        torch.randn(shape, dtype=dtype, device=device, requires_grad=need)
        for shape, need in zip(shapes, needs, strict=True)
    ]


def shapes_of(q_len, kv_len, key_dim=8, value_dim=8, leading=((2, 4),) * 3):
    ends = (q_len, key_dim), (kv_len, key_dim), (kv_len, value_dim)
    return [(*sizes, *end) for sizes, end in zip(leading, ends, strict=True)]


@pytest.fixture(params=["pytorch", "pytorch enabled", "tilewave", "tilewave enabled"])
def function(request):
    with tilewave.enable() if "enabled" in request.param else nullcontext():
        yield (tilewave if "tilewave" in request.param else F).scaled_dot_product_attention


@pytest.fixture(params=["cpu", "cpu math", "cpu dropout", "meta"])
def check(request, function):
    """Checks the useful and conventional counts of a call on one backend."""
    device, _, variant = request.param.partition(" ")

    def check(shapes, needs=ALL_THREE, mask=None, **options):
        __tracebackhide__ = True
        q, k, v = inputs(shapes, device, needs)
        rows = F.scaled_dot_product_attention(*inputs(shapes, "cpu"), **options).shape[:-2]
        pairs = visible(q.shape[-2], k.shape[-2], **TOP_LEFT if options.get("is_causal") else {})
        if mask is not None and mask.dtype == torch.bool and device != "meta":
            pairs &= mask
        forward, backward = fused([pairs], rows.numel(), q.shape[-1], v.shape[-1])
        mask = None if mask is None else mask.detach().to(device).requires_grad_(mask.requires_grad)
        with sdpa_kernel(SDPBackend.MATH) if variant == "math" else nullcontext():
            reading = measure(function, q, k, v, mask, 0.5 * (variant == "dropout"), **options)
        learns = any(needs) or (mask is not None and mask.requires_grad)
        expected = forward, backward if learns else Counts()
        assert_model_counts(reading, expected, (shapes, needs, options))
        assert reading.is_upper_bound == (mask is not None and device == "meta")
        assert set(reading.by_op) <= {"attention"}

    return check


def test_causal_or_not_at_unequal_lengths(check):
    check(shapes_of(5, 12))
    for lengths in LENGTHS:
        check(shapes_of(*lengths), is_causal=True)


def test_grouped_heads_value_dims_and_ranks(check):
    check(shapes_of(6, 9, leading=[(2, 6), (2, 2), (2, 2)]), is_causal=True, enable_gqa=True)
    check(shapes_of(6, 9, 8, 5, [(2, 6), (2, 1), (2, 3)]), enable_gqa=True)
    for leading in [(), (3,), (2, 3), (2, 3, 2)]:
        check(shapes_of(7, 9, 5, 11, [leading] * 3), is_causal=True)


def test_broadcast_batches(check):
    for leading in [
        [(3, 2), (1, 2), (1, 2)],
        [(1, 2), (3, 2), (3, 2)],
        [(3, 1), (1, 2), (1, 2)],
        [(3, 2), (), ()],
        [(), (3, 2), (2,)],
        [(1, 2), (1, 2), (3, 2)],
    ]:
        check(shapes_of(7, 9, leading=leading), is_causal=True)


def test_the_backward_is_twice_the_forward_whichever_inputs_need_it(check):
    for needs in itertools.product([False, True], repeat=3):
        check(shapes_of(7, 9), needs, is_causal=True)


def test_a_mask_hides_useful_work_unless_it_is_on_meta(check):
    check(shapes_of(7, 9), mask=visible(7, 9, 2, 0))
    check(shapes_of(7, 9), mask=torch.randn(2, 1, 1, 9))
    check(shapes_of(7, 9), (False,) * 3, mask=torch.randn(7, 9, requires_grad=True))


def test_cpu_flash_executes_visible_pairs_and_the_scores_twice(function):
    for lengths in LENGTHS:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            reading = measure(function, *inputs(shapes_of(*lengths), "cpu"), is_causal=True)
        assert reading.passes == fused([visible(*lengths, **TOP_LEFT)], 2 * 4, 8, 8)


@cpu_and_meta
def test_math_executes_every_pair_of_the_products_that_it_needs(device):
    scores, mixing = (2 * 2 * 4 * 7 * 9 * dim for dim in (5, 11))
    for q, k, v in itertools.product([False, True], repeat=3):
        tensors = inputs(shapes_of(7, 9, 5, 11), device, (q, k, v))
        with sdpa_kernel(SDPBackend.MATH):
            reading = measure(F.scaled_dot_product_attention, *tensors, is_causal=True)
        assert reading.forward.executed == scores + mixing
        assert reading.backward.executed == (q + k) * scores + ((q or k) + v) * mixing


# An operator, the arguments between its inputs and `is_causal`, and where its diagonal lies.
OPERATORS = {
    "flash": (aten._scaled_dot_product_flash_attention, (0.0,), BOTTOM_RIGHT),
    "efficient": (aten._scaled_dot_product_efficient_attention, (None, True, 0.0), TOP_LEFT),
    "cudnn": (aten._scaled_dot_product_cudnn_attention, (None, True, 0.0), TOP_LEFT),
    "tilewave": (partial(torch.ops.tilewave.attention, scale=None), (None, 0.0), TOP_LEFT),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_fused_operators_on_meta(name):
    operator, arguments, diagonal = OPERATORS[name]
    value_dim = 16 if name == "flash" else 24
    leading = [(2, 6), *[(2, 6 if name == "efficient" else 2)] * 2]
    for lengths, causal in itertools.product(LENGTHS, [False, True]):
        tensors = inputs(shapes_of(*lengths, 16, value_dim, leading), "meta", dtype=torch.bfloat16)
        reading = measure(operator, *tensors, *arguments, causal)
        mask = visible(*lengths, **diagonal if causal else {})
        assert reading.passes == fused([mask], 2 * 6, 16, value_dim), (lengths, causal)
        assert not reading.is_upper_bound


@pytest.mark.parametrize("name", ["efficient", "cudnn", "tilewave"])
def test_a_fused_operators_mask_on_meta_is_flagged(name):
    operator, arguments, _ = OPERATORS[name]
    q, k, v = inputs(shapes_of(7, 16), "meta", dtype=torch.bfloat16)
    reading = measure(operator, q, k, v, q.new_empty(2, 4, 7, 16), *arguments[1:], True)
    assert reading.passes == fused([visible(7, 16, **TOP_LEFT)], 2 * 4, 8, 8)
    assert reading.is_upper_bound


def stub_forward(q, k, v, *_, rest, **__):
    """`rest` spells the other results: t for a tensor, i for an int."""
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    return out, *(torch.empty(0) if kind == "t" else 1 for kind in rest)


def stub_backward(grad, q, k, v, *_, rest="", **__):
    return q.clone(), k.clone(), v.clone(), *(torch.empty(0) for _ in rest)


@pytest.fixture
def _inner_operators_on_the_cpu():
    with cpu_stubs(
        _flash_attention_forward=partial(stub_forward, rest="tttt"),
        _flash_attention_backward=stub_backward,
        _efficient_attention_forward=partial(stub_forward, rest="tttii"),
        _efficient_attention_backward=partial(stub_backward, rest="t"),
        _cudnn_attention_forward=partial(stub_forward, rest="tttiittt"),
        _cudnn_attention_backward=stub_backward,
    ):
        yield


def flash(q, k, v, starts, longest, causal, left=None, right=None, **options):
    window = {"window_size_left": left, "window_size_right": right}
    return aten._flash_attention_forward(
        q, k, v, *starts, *longest, 0.0, causal, False, **window, **options
    )


def efficient(q, k, v, starts, longest, mask_type, **options):
    out, lse, *state, _, _ = aten._efficient_attention_forward(
        q, k, v, None, *starts, *longest, 0.0, mask_type, True, **options
    )
    if "window_size" in options:  # Autograd would leave the window out of the backward.
        saved = q, k, v, None, out, *starts, *longest, lse, 0.0, *state, mask_type, False
        out = q.clone()
        out.register_hook(
            lambda grad: aten._efficient_attention_backward(grad, *saved, **options)[0]
        )
    return out


def cudnn(q, k, v, starts, longest, causal):
    return aten._cudnn_attention_forward(q, k, v, None, *starts, *longest, True, 0.0, causal)


# A call, its options, and the mask that they describe.
INNER = {
    "flash": (flash, {"causal": False}, {}),
    "flash causal": (flash, {"causal": True}, BOTTOM_RIGHT),
    "flash unlimited window": (flash, {"causal": False, "left": -1, "right": -1}, {}),
    "flash causal window": (flash, {"causal": True, "left": 3}, BOTTOM_RIGHT | {"left": 3}),
    **{
        f"flash window {window}": (flash, {"causal": False, **window}, window | {"from_end": True})
        for window in [{"left": 2, "right": 1}, {"left": 0, "right": 0}, {"left": 2}, {"right": 3}]
    },
    "efficient": (efficient, {"mask_type": 0}, {}),
    "efficient top left": (efficient, {"mask_type": 1}, TOP_LEFT),
    "efficient bottom right": (efficient, {"mask_type": 2}, BOTTOM_RIGHT),
    # This window's size includes the diagonal.
    "efficient top window": (efficient, {"mask_type": 1, "window_size": 3}, TOP_LEFT | {"left": 2}),
    "efficient bottom window": (
        efficient,
        {"mask_type": 2, "window_size": 3},
        BOTTOM_RIGHT | {"left": 2},
    ),
    "cudnn": (cudnn, {"causal": False}, {}),
    "cudnn causal": (cudnn, {"causal": True}, TOP_LEFT),
}


@pytest.mark.usefixtures("_inner_operators_on_the_cpu")
@pytest.mark.parametrize("name", INNER)
def test_inner_operators(name):
    call, options, window = INNER[name]
    # PyTorch has no meta kernel for the inner cuDNN operator, or for efficient's backward window.
    on_meta = call is not cudnn and "window_size" not in options
    for lengths, device in itertools.product(LENGTHS, ["cpu", "meta"][: 1 + on_meta]):
        tensors = inputs(shapes_of(*lengths), device)
        if call is not cudnn:
            tensors = [t.transpose(1, 2) for t in tensors]
        reading = measure(call, *tensors, (None, None), lengths, **options)
        assert reading.passes == fused([visible(*lengths, **window)], 2 * 4, 8, 8), lengths


def packed(lengths, device, leading=(), needs=ALL_THREE, dtype=torch.float32):
    """Inputs with 4 heads of 8, the start of each sequence, and the longest lengths."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    shapes = [(*leading, sum(each), 4, 8) for each in (q_lens, kv_lens, kv_lens)]
    starts = [
        torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32, device=device)
        for each in (q_lens, kv_lens)
    ]
    return *inputs(shapes, device, needs, dtype), starts, (max(q_lens), max(kv_lens))


@pytest.mark.usefixtures("_inner_operators_on_the_cpu")
@pytest.mark.parametrize("name", INNER)
def test_packed_sequences_count_their_own_lengths(name):
    call, options, window = INNER[name]
    rng = random.Random(name)
    lengths = [(0, 3), (4, 0), *((rng.randint(1, 20), rng.randint(1, 20)) for _ in range(6))]
    reading = measure(call, *packed(lengths, "cpu", [1] * (call is efficient)), **options)
    assert reading.passes == fused([visible(*each, **window) for each in lengths], 4, 8, 8)
    assert not reading.is_upper_bound


@pytest.mark.usefixtures("_inner_operators_on_the_cpu")
@pytest.mark.parametrize(
    ("name", "argument"), [("flash causal", "seqused_k"), ("efficient bottom right", "seqlen_k")]
)
def test_keys_past_the_used_length_do_not_count(name, argument):
    call, options, window = INNER[name]
    arguments = packed([(3, 16), (1, 16), (5, 16)], "cpu", [1] * (call is efficient), [False] * 3)
    used = {argument: torch.tensor([7, 16, 5], dtype=torch.int32)}
    masks = [visible(*each, **window) for each in [(3, 7), (1, 16), (5, 5)]]
    assert measure(call, *arguments, **options, **used).forward == fused(masks, 4, 8, 8)[0]


@pytest.mark.parametrize("name", ["flash", "flash causal", "efficient top left"])
def test_packed_sequences_on_meta_are_a_flagged_upper_bound(name):
    call, options, window = INNER[name]
    reading = measure(call, *packed(LENGTHS, "meta", [1] * (call is efficient)), **options)
    exact = fused([visible(*each, **window) for each in LENGTHS], 4, 8, 8)
    padded = fused([visible(12, 12)] * len(LENGTHS), 4, 8, 8)
    for least, counts, most in zip(exact, reading.passes, padded, strict=True):
        assert all(low <= n <= high for low, n, high in zip(least, counts, most, strict=True))
    assert reading.is_upper_bound


@pytest.mark.parametrize("bottom_right", [False, True])
@pytest.mark.parametrize("window", [(None, None), (None, 0), (2, 1), (0, 0), (3, None)], ids=str)
def test_unread_lengths_count_as_one_sequence_of_all_tokens(window, bottom_right):
    def counts(lengths):
        return fused([visible(*each, *window, bottom_right) for each in lengths], 4, 8, 8)

    for lengths in (LENGTHS, [(1, 5), (9, 0)], [(0, 9), (5, 1), (2, 2)]):
        *tensors, starts, _ = packed(lengths, "meta", dtype=torch.bfloat16)
        q, k, v = (t.transpose(0, 1)[None] for t in tensors)
        options = {"window_size_left": window[0], "window_size_right": window[1]}
        options |= {
            "bottom_right": bottom_right,
            "cu_seqlens_q": starts[0],
            "cu_seqlens_k": starts[1],
        }
        reading = measure(torch.ops.tilewave.attention, q, k, v, None, 0.0, False, None, **options)
        assert reading.passes == counts([(q.size(2), k.size(2))])
        assert reading.forward.useful >= counts(lengths)[0].useful
        assert reading.is_upper_bound


BATCH, TOKENS, WIDTH, HEADS, INNER_WIDTH = 3, 7, 16, 2, 24
PROJECTION = 2 * BATCH * TOKENS * WIDTH * WIDTH
ATTENTION = fused([visible(TOKENS, TOKENS)] * BATCH, HEADS, WIDTH // HEADS, WIDTH // HEADS)[0][0]
every_device = pytest.mark.parametrize(
    "device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@every_device
@pytest.mark.parametrize("kind", ["with weights", "without weights", "encoder layer"])
def test_pytorchs_layers_in_training_and_on_the_fast_path(kind, device):
    options = {"batch_first": True, "device": device}
    x = torch.randn(BATCH, TOKENS, WIDTH, device=device)
    forward = 4 * PROJECTION + ATTENTION
    if kind == "encoder layer":
        layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, INNER_WIDTH, **options)
        call = partial(layer, x)
        forward += 2 * 2 * BATCH * TOKENS * WIDTH * INNER_WIDTH
    else:
        layer = torch.nn.MultiheadAttention(WIDTH, HEADS, **options)
        call = partial(layer, x, x, x, need_weights=kind == "with weights")
    backward = 2 * forward - 3 * PROJECTION  # The input needs no gradient.
    assert_model_counts(measure(call), (alike(forward), alike(backward)))
    layer.eval()
    with torch.inference_mode():
        assert measure(call).passes == (alike(forward), Counts())


def test_a_mask_on_the_fast_path_is_flagged():
    layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, INNER_WIDTH, batch_first=True).eval()
    is_future = ~visible(TOKENS, TOKENS, **TOP_LEFT)
    x = torch.randn(BATCH, TOKENS, WIDTH)
    assert not measure(layer, x, is_future).is_upper_bound
    with torch.inference_mode():
        assert measure(layer, x, is_future).is_upper_bound


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]
)
def test_pytorchs_backends_on_cuda(backend):
    tensors = inputs(shapes_of(192, 192, 64, 64), "cuda", dtype=torch.bfloat16)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        reading = measure(F.scaled_dot_product_attention, *tensors, is_causal=True)
    expected = fused([visible(192, 192, **TOP_LEFT)], 2 * 4, 64, 64)
    assert_model_counts(reading, expected)
    assert backend == "MATH" or reading.passes == expected


@pytest.mark.gpu
def test_flash_attentions_padding_of_the_head_dim_is_not_useful():
    tensors = inputs(shapes_of(50, 50, 36, 36), "cuda", dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        reading = measure(F.scaled_dot_product_attention, *tensors)
    assert_model_counts(reading, fused([visible(50, 50)], 2 * 4, 36, 36))


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(64, 64), (128, 64), (36, 36)], ids=str)
def test_tilewaves_kernels(attention, dims):
    shapes = shapes_of(150, 200, *dims, [(2, 6), (2, 2), (2, 2)])
    tensors = inputs(shapes, "cuda", dtype=torch.bfloat16)
    reading = measure(attention, *tensors, is_causal=True, enable_gqa=True)
    expected = fused([visible(150, 200, **TOP_LEFT)], 2 * 6, *dims)
    assert tilewave.stats()["served"] == {"forward": 1, "backward": 1}
    assert_model_counts(reading, expected)
    assert dims[0] % 8 or reading.passes == expected


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    ("size", "window"), [((-1, -1), {}), ((-1, 0), TOP_LEFT), ((8, 0), TOP_LEFT | {"left": 8})]
)
def test_varlen_attn(size, window):
    from torch.nn.attention.varlen import varlen_attn

    lengths = [(length, length) for length in (70, 1, 33, 140)]
    q, k, v, starts, longest = packed(lengths, "cuda", dtype=torch.bfloat16)
    reading = measure(varlen_attn, q, k, v, *starts, *longest, window_size=size)
    assert reading.passes == fused([visible(*each, **window) for each in lengths], 4, 8, 8)
