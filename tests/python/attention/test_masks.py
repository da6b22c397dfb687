"""Boolean and additive masks of every shape, layout and structure."""

import itertools
import random

import pytest
import torch

import tilewave
from checks import accuracy_checks, every_kernel
from inputs import Case, poison_free_memory, random_case
from masks import (
    KINDS,
    PATTERNS,
    alibi,
    broadcast_shapes,
    causal,
    laid_out,
    random_mask,
    scattered,
    tiles,
    written_as,
)
from reference import assert_served, forward_and_backward

pytestmark = pytest.mark.gpu

every_element_size = pytest.mark.parametrize("kind", ["bool", "bias", "float32 bias"])


@every_element_size
@pytest.mark.parametrize(("q_len", "kv_len"), [(131, 259), (3, 256)])
def test_every_broadcast_shape(kind, q_len, kv_len):
    case = Case(batch=3, kv_heads=2, group=4, q_len=q_len, kv_len=kv_len)
    tensors = case.tensors()
    with accuracy_checks() as check:
        for shape in broadcast_shapes(case.scores):
            check(case, *tensors, attn_mask=random_mask(shape, kind))


@every_element_size
def test_zero_strides_in_any_dimensions(kind):
    case = Case(batch=3, kv_heads=2, group=2, q_len=131, kv_len=259)
    tensors = case.tensors()
    with accuracy_checks() as check:
        for shape in itertools.product(*((1, size) for size in case.scores)):
            check(case, *tensors, attn_mask=random_mask(shape, kind).expand(case.scores))


@every_element_size
@pytest.mark.parametrize("kv_len", [256, 259])
def test_any_strides_and_alignment(kind, kv_len):
    case = Case(kv_heads=3, q_len=160, kv_len=kv_len)
    tensors = case.tensors()
    mask = written_as(kind, tiles(case.scores, 64))
    layouts = [
        *({"order": order} for order in [(0, 1, 3, 2), (2, 3, 0, 1), (3, 2, 1, 0), (2, 1, 0, 3)]),
        *({"margin": margin} for margin in (1, 2, 4, 16)),
        {"step": 2},
        {"order": (0, 1, 3, 2), "margin": 1, "step": 3},
    ]
    shifted = mask.new_empty(mask.numel() + 1)[1:].view(mask.shape).copy_(mask)
    overlapping = random_mask((160 + kv_len,), kind).as_strided((160, kv_len), (1, 1))
    odd_on_size_1 = mask.as_strided((1, 1, 160, kv_len), (3, 7, kv_len, 1))
    with accuracy_checks() as check:
        for layout in layouts:
            check(layout, *tensors, attn_mask=laid_out(mask, **layout))
        check("shifted by one element", *tensors, attn_mask=shifted)
        check("rows that overlap", *tensors, attn_mask=overlapping)
        check("odd strides on size 1", *tensors, attn_mask=odd_on_size_1)


@every_kernel
def test_lengths_around_tile_edges(dtype, head_dim):
    rng = random.Random(f"mask edges {dtype} {head_dim}")
    lengths = [2, 7, 17, 31, 33, 63, 64, 65, 127, 128, 129, 191, 193, 255, 256, 257, 385]
    with accuracy_checks() as check:
        for q_len, kv_len in zip(lengths, rng.sample(lengths, len(lengths)), strict=True):
            case = random_case(rng, q_len, kv_len, head_dim, dtype)
            tensors = case.tensors()
            mask = random_mask(case.scores, rng.choice(["bool", "-inf", "bias"]), dtype)
            check(case, *tensors, attn_mask=laid_out(mask, margin=rng.randint(0, 1)))


@every_kernel
@pytest.mark.parametrize("pattern", PATTERNS)
def test_structured_masks(dtype, head_dim, pattern):
    case = Case(3, kv_heads=2, group=2, q_len=520, kv_len=645, head_dim=head_dim, dtype=dtype)
    tensors = case.tensors()
    with accuracy_checks() as check:
        for kind in KINDS:
            mask = written_as(kind, PATTERNS[pattern](case.scores), dtype)
            check(kind, *tensors, attn_mask=mask)


@every_kernel
def test_tiles_of_every_class_side_by_side(dtype, head_dim):
    """Empty, whole, boolean and valued tiles in one mask, with more work than multiprocessors."""
    case = Case(3, kv_heads=6, group=2, q_len=640, kv_len=640, head_dim=head_dim, dtype=dtype)
    tensors = case.tensors()
    with accuracy_checks() as check:
        for side in (64, 128):
            values = torch.randn(case.scores, dtype=dtype, device="cuda") * tiles(case.scores, side)
            mask = values + written_as("-inf", tiles(case.scores, side), dtype)
            check(f"tiles of {side}", *tensors, attn_mask=mask)


@every_kernel
def test_mask_that_hides_nothing_or_everything(dtype, head_dim):
    case = Case(q_len=200, kv_len=300, head_dim=head_dim, dtype=dtype)
    tensors = case.tensors()
    everything = torch.ones(case.scores[2:], dtype=torch.bool, device="cuda")
    with accuracy_checks() as check:
        for kind in ("bool", "-inf"):
            check("all visible", *tensors, attn_mask=written_as(kind, everything, dtype))
            results = check("all hidden", *tensors, attn_mask=written_as(kind, ~everything, dtype))
    assert [t.count_nonzero().item() for t in results] == [0] * 4


@every_kernel
def test_keys_that_nobody_sees_get_zero_gradients(dtype, head_dim):
    case = Case(kv_heads=2, group=2, q_len=200, kv_len=900, head_dim=head_dim, dtype=dtype)
    tensors = case.tensors()
    seen = torch.zeros(900, dtype=torch.bool, device="cuda")
    seen[128:200] = seen[511:513] = seen[640:768] = True
    with accuracy_checks() as check:
        all_results = [
            check("by key", *tensors, attn_mask=seen),
            check("dense", *tensors, attn_mask=seen & scattered(case.scores)),
            check("lowest", *tensors, attn_mask=written_as("lowest", seen, dtype)),
        ]
    for _, _, *grads in all_results:
        assert [grad[:, :, ~seen].count_nonzero().item() for grad in grads] == [0, 0]


@every_kernel
@pytest.mark.parametrize(("q_len", "kv_len"), [(200, 8500), (8500, 200)])
def test_more_than_64_tiles_along_a_row_or_column(dtype, head_dim, q_len, kv_len):
    case = Case(1, kv_heads=2, q_len=q_len, kv_len=kv_len, head_dim=head_dim, dtype=dtype)
    tensors = case.tensors()
    far_corner = torch.zeros(q_len, kv_len, dtype=torch.bool, device="cuda")
    far_corner[-150:, -150:] = True
    with accuracy_checks() as check:
        check("tiles of 128", *tensors, attn_mask=tiles(case.scores, 128))
        check("tiles of 64", *tensors, attn_mask=written_as("bias", tiles(case.scores, 64), dtype))
        check("far corner", *tensors, attn_mask=far_corner)


@every_kernel
def test_alibi(dtype, head_dim):
    case = Case(kv_heads=4, group=2, q_len=300, kv_len=900, head_dim=head_dim, dtype=dtype)
    tensors = case.tensors()
    bias = alibi(case.scores, dtype)
    with accuracy_checks() as check:
        check("both ways", *tensors, attn_mask=bias)
        check("causal", *tensors, attn_mask=bias + written_as("-inf", causal(case.scores), dtype))
        check("by key alone", *tensors, attn_mask=alibi(case.scores, torch.float32)[:, -1:])


@every_kernel
def test_mask_together_with_is_causal(dtype, head_dim):
    with accuracy_checks() as check:
        for q_len, kv_len in [(400, 400), (150, 400), (400, 150)]:
            case = Case(q_len=q_len, kv_len=kv_len, head_dim=head_dim, dtype=dtype)
            tensors = case.tensors()
            for mask in (
                PATTERNS["padding"](case.scores).flip(-1),
                written_as("bias", tiles(case.scores, 64), dtype),
            ):
                check(case, *tensors, attn_mask=mask, is_causal=True)


@every_kernel
def test_each_head_of_a_group_has_its_own_mask(dtype, head_dim):
    with accuracy_checks() as check:
        for kv_heads, group in [(1, 8), (2, 3)]:
            case = Case(2, kv_heads, group, q_len=270, kv_len=400, head_dim=head_dim, dtype=dtype)
            tensors = case.tensors()
            visible = tiles(case.scores, 128)
            visible[0, 0] = visible[1, -1] = False
            check(case, *tensors, attn_mask=visible)
            check(case, *tensors, attn_mask=written_as("bias", visible[1], dtype))


@pytest.mark.parametrize("kind", KINDS)
def test_mask_changed_in_place_between_calls(attention, kind):
    case = Case(q_len=300, kv_len=300)
    tensors = case.tensors()
    mask = random_mask(case.scores, kind)
    with accuracy_checks(attention) as check:
        for name in ("documents", "tiles of 128", "left padding"):
            # As a kernel of the user's would write it, with no change of version.
            mask.data.copy_(written_as(kind, PATTERNS[name](case.scores)))
            check(name, *tensors, attn_mask=mask)


@every_kernel
def test_hidden_keys_do_not_change_the_output(dtype, head_dim):
    q, k, v, grad_out = Case(kv_len=400, head_dim=head_dim, dtype=dtype).tensors()
    mask = scattered((400,))
    mask[128:256] = False
    outs = []
    for _ in range(2):
        poison_free_memory()
        attention = tilewave.scaled_dot_product_attention
        outs.append(forward_and_backward(attention, q, k, v, grad_out, attn_mask=mask)[0])
        k[:, :, ~mask] *= -1
        v[:, :, ~mask] *= -1
    torch.testing.assert_close(*outs, rtol=0, atol=0)
    assert_served(forward=2, backward=2)
