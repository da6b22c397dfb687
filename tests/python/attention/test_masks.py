"""Boolean and additive masks of every shape, layout and structure."""

import itertools
import random

import pytest
import torch

from cases import Case
from checks import accuracy_checks, assert_served, check_masks, every_kernel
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
from random_cases import random_case

pytestmark = pytest.mark.gpu

every_element_size = pytest.mark.parametrize("kind", ["bool", "bias", "float32 bias"])


@every_element_size
@pytest.mark.parametrize(("q_len", "kv_len"), [(131, 259), (3, 256)])
def test_every_broadcast_shape(kind, q_len, kv_len):
    call = Case(batch=3, kv_heads=2, group=4, q_len=q_len, kv_len=kv_len).call()
    check_masks(call, (random_mask(shape, kind) for shape in broadcast_shapes(call.scores)))


@every_element_size
def test_zero_strides_in_any_dimensions(kind):
    call = Case(batch=3, kv_heads=2, group=2, q_len=131, kv_len=259).call()
    shapes = itertools.product(*((1, size) for size in call.scores))
    check_masks(call, (random_mask(shape, kind).expand(call.scores) for shape in shapes))


@every_element_size
@pytest.mark.parametrize("kv_len", [256, 259])
def test_any_strides_and_alignment(kind, kv_len):
    call = Case(kv_heads=3, q_len=160, kv_len=kv_len).call()
    mask = written_as(kind, tiles(call.scores, 64))
    layouts = [
        *({"order": order} for order in [(0, 1, 3, 2), (2, 3, 0, 1), (3, 2, 1, 0), (2, 1, 0, 3)]),
        *({"margin": margin} for margin in (1, 2, 4, 16)),
        {"step": 2},
        {"order": (0, 1, 3, 2), "margin": 1, "step": 3},
    ]
    shifted = mask.new_empty(mask.numel() + 1)[1:].view(mask.shape).copy_(mask)
    overlapping = random_mask((160 + kv_len,), kind).as_strided((160, kv_len), (1, 1))
    odd_on_size_1 = mask.as_strided((1, 1, 160, kv_len), (3, 7, kv_len, 1))
    copies = [laid_out(mask, **layout) for layout in layouts]
    check_masks(call, [*copies, shifted, overlapping, odd_on_size_1])


@every_kernel
def test_lengths_around_tile_edges(dtype, head_dim):
    rng = random.Random(f"mask edges {dtype} {head_dim}")
    lengths = [2, 7, 17, 31, 33, 63, 64, 65, 127, 128, 129, 191, 193, 255, 256, 257, 385]
    with accuracy_checks() as check:
        for q_len, kv_len in zip(lengths, rng.sample(lengths, len(lengths)), strict=True):
            call = random_case(rng, q_len, kv_len, head_dim, dtype).call()
            mask = random_mask(call.scores, rng.choice(["bool", "-inf", "bias"]), dtype)
            check(call, attn_mask=laid_out(mask, margin=rng.randint(0, 1)))


@every_kernel
@pytest.mark.parametrize("pattern", PATTERNS)
def test_structured_masks(dtype, head_dim, pattern):
    call = Case(3, 2, group=2, q_len=520, kv_len=645, head_dim=head_dim, dtype=dtype).call()
    check_masks(call, (written_as(kind, PATTERNS[pattern](call.scores), dtype) for kind in KINDS))


@every_kernel
def test_tiles_of_every_class_side_by_side(dtype, head_dim):
    """Empty, whole, boolean and valued tiles in one mask, with more work than multiprocessors."""
    call = Case(3, 6, group=2, q_len=640, kv_len=640, head_dim=head_dim, dtype=dtype).call()
    with accuracy_checks() as check:
        for side in (64, 128):
            values = torch.randn(call.scores, dtype=dtype, device="cuda") * tiles(call.scores, side)
            mask = values + written_as("-inf", tiles(call.scores, side), dtype)
            check(call, f"tiles of {side}", attn_mask=mask)


@every_kernel
def test_mask_that_hides_nothing_or_everything(dtype, head_dim):
    call = Case(q_len=200, kv_len=300, head_dim=head_dim, dtype=dtype).call()
    everything = torch.ones(call.scores[2:], dtype=torch.bool, device="cuda")
    pairs = itertools.product(("bool", "-inf"), (everything, ~everything))
    *_, results = check_masks(call, (written_as(*pair, dtype) for pair in pairs))
    assert [t.count_nonzero().item() for t in results.values()] == [0] * 4


@every_kernel
def test_keys_that_nobody_sees_get_zero_gradients(dtype, head_dim):
    call = Case(kv_heads=2, group=2, q_len=200, kv_len=900, head_dim=head_dim, dtype=dtype).call()
    seen = torch.zeros(900, dtype=torch.bool, device="cuda")
    seen[128:200] = seen[511:513] = seen[640:768] = True
    masks = seen, seen & scattered(call.scores), written_as("lowest", seen, dtype)
    for results in check_masks(call, masks):
        grads = results["grad_k"], results["grad_v"]
        assert [grad[:, :, ~seen].count_nonzero().item() for grad in grads] == [0, 0]


@every_kernel
@pytest.mark.parametrize(("q_len", "kv_len"), [(200, 8500), (8500, 200)])
def test_more_than_64_tiles_along_a_row_or_column(dtype, head_dim, q_len, kv_len):
    call = Case(1, kv_heads=2, q_len=q_len, kv_len=kv_len, head_dim=head_dim, dtype=dtype).call()
    far_corner = torch.zeros(q_len, kv_len, dtype=torch.bool, device="cuda")
    far_corner[-150:, -150:] = True
    in_tiles = tiles(call.scores, 128), written_as("bias", tiles(call.scores, 64), dtype)
    check_masks(call, [*in_tiles, far_corner])


@every_kernel
def test_alibi(dtype, head_dim):
    call = Case(kv_heads=4, group=2, q_len=300, kv_len=900, head_dim=head_dim, dtype=dtype).call()
    bias = alibi(call.scores, dtype)
    by_key_alone = alibi(call.scores, torch.float32)[:, -1:]
    check_masks(call, [bias, bias + written_as("-inf", causal(call.scores), dtype), by_key_alone])


@every_kernel
def test_mask_together_with_is_causal(dtype, head_dim):
    with accuracy_checks() as check:
        for q_len, kv_len in [(400, 400), (150, 400), (400, 150)]:
            call = Case(q_len=q_len, kv_len=kv_len, head_dim=head_dim, dtype=dtype).call()
            check(call, attn_mask=PATTERNS["padding"](call.scores).flip(-1), is_causal=True)
            check(call, attn_mask=written_as("bias", tiles(call.scores, 64), dtype), is_causal=True)


@every_kernel
def test_each_head_of_a_group_has_its_own_mask(dtype, head_dim):
    with accuracy_checks() as check:
        for kv_heads, group in [(1, 8), (2, 3)]:
            call = Case(2, kv_heads, group, 270, 400, head_dim, dtype=dtype).call()
            visible = tiles(call.scores, 128)
            visible[0, 0] = visible[1, -1] = False
            check(call, attn_mask=visible)
            check(call, attn_mask=written_as("bias", visible[1], dtype))


@pytest.mark.parametrize("kind", KINDS)
def test_mask_changed_in_place_between_calls(attention, kind):
    call = Case(q_len=300, kv_len=300).call()
    mask = random_mask(call.scores, kind)
    with accuracy_checks(attention) as check:
        for name in ("documents", "tiles of 128", "left padding"):
            # As a kernel of the user's would write it, with no change of version.
            mask.data.copy_(written_as(kind, PATTERNS[name](call.scores)))
            check(call, name, attn_mask=mask)


@every_kernel
def test_hidden_keys_do_not_change_the_output(dtype, head_dim):
    call = Case(kv_len=400, head_dim=head_dim, dtype=dtype, enable_gqa=False).call()
    mask = scattered((400,))
    mask[128:256] = False
    before = call.but(attn_mask=mask).run_on_nan()["out"]
    call.k[:, :, ~mask] *= -1
    call.v[:, :, ~mask] *= -1
    assert torch.equal(call.but(attn_mask=mask).run_on_nan()["out"], before)
    assert_served(forward=2, backward=2)
