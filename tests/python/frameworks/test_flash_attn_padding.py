"""`tilewave.flash_attn.bert_padding`: packing a padded batch, and padding it again."""

import pytest
import torch
from torch.testing import assert_close

import tilewave
from checks import either_device
from tilewave import flash_attn
from tilewave.flash_attn import bert_padding as padding

MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
STATES = torch.arange(72.0).view(2, 3, 4, 3).permute(1, 2, 0, 3)


def assert_packed(results, indices, starts, longest, device):
    assert_close(results[0], STATES.flatten(0, 1)[indices].to(device))
    assert_close(results[1], torch.tensor(indices, dtype=torch.int64, device=device))
    assert_close(results[2], torch.tensor(starts, dtype=torch.int32, device=device))
    assert (type(results[3]), results[3]) == (int, longest)


@either_device
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_unpad_input(dtype, device):
    states, mask = STATES.to(device), MASK.to(device, dtype)
    *results, used = padding.unpad_input(states, mask)
    assert_packed(results, [0, 1, 9, 10, 11], [0, 2, 2, 5], 3, device)
    assert_close(used.cpu(), torch.tensor([2, 0, 3], dtype=torch.int32))

    unused = torch.tensor([[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]]).to(mask)
    *results, still_used = padding.unpad_input(states, mask, unused_mask=unused)
    assert_packed(results, [0, 1, 2, 3, 4, 9, 10, 11], [0, 4, 5, 8], 4, device)
    assert_close(still_used, used)


@either_device
def test_concatenated_sequences(device):
    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [3, 0, 1, 0]], device=device)
    results = padding.unpad_input_for_concatenated_sequences(STATES.to(device), lengths)
    assert len(results) == 4
    assert_packed(results, [0, 1, 2, 8, 9, 10, 11], [0, 1, 3, 6, 7], 3, device)


def test_a_batch_of_pads_alone():
    results = padding.unpad_input(STATES, 0 * MASK)
    assert_packed(results, [], [0, 0, 0, 0], 0, "cpu")
    assert_close(padding.pad_input(*results[:2], 3, 4), 0 * STATES)
    results = padding.unpad_input_for_concatenated_sequences(STATES, 0 * MASK)
    assert_packed(results, [], [0], 0, "cpu")


def test_indexing_and_its_gradients():
    rows, indices = torch.randn(3, 2, dtype=torch.float64, requires_grad=True), [2, 0, 2]
    assert_close(padding.index_first_axis(rows, torch.tensor(indices)), rows[indices])
    assert_close(
        padding.index_first_axis_residual(rows, torch.tensor(indices)), (rows[indices], rows)
    )
    spread = padding.index_put_first_axis(rows, torch.tensor([3, 0, 1], dtype=torch.int32), 4)
    assert_close(spread, torch.stack([rows[1], rows[2], 0 * rows[0], rows[0]]))
    assert torch.autograd.gradcheck(
        padding.index_first_axis_residual, (rows, torch.tensor(indices))
    )
    assert torch.autograd.gradcheck(
        padding.index_put_first_axis, (rows, torch.tensor([3, 0, 1]), 4)
    )


@either_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_packed_attention_is_masked_attention(is_compiled, device):
    def attend(qkv, mask):
        tokens, indices, starts, longest, _ = padding.unpad_input(qkv, mask)
        out = flash_attn.flash_attn_varlen_qkvpacked_func(tokens, starts, longest)
        return padding.pad_input(out, indices, *mask.shape)

    qkv, mask = torch.randn(3, 4, 3, 2, 16, device=device, requires_grad=True), MASK.to(device)
    out = (torch.compile(attend, backend="aot_eager") if is_compiled else attend)(qkv, mask)
    visible = (mask[:, None, :, None] * mask[:, None, None]).bool()
    expected = tilewave.attention(*qkv.permute(2, 0, 3, 1, 4), mask=visible).transpose(1, 2)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(each, qkv, out.detach().cos()) for each in (out, expected)))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("unpad_input", (STATES, MASK.T), r"attention_mask must be .* got \[4, 3\] and \[3, 4, "),
        ("unpad_input", (STATES, MASK, MASK[:1]), r"unused_mask must be \[batch, seqlen\]"),
        ("unpad_input", (STATES, MASK.log()), "attention_mask must hold only 0 and 1"),
        ("unpad_input", (STATES, MASK.cumsum(1)), "attention_mask must hold only 0 and 1"),
        ("unpad_input_for_concatenated_sequences", (STATES, 2 * MASK), r"more than seqlen \(4\)"),
        ("unpad_input_for_concatenated_sequences", (STATES, -MASK), "must not be negative"),
        ("unpad_input_for_concatenated_sequences", (STATES, MASK[0]), r"must be \[batch, seqlen"),
        ("pad_input", (STATES[:1], torch.arange(5), 3, 4), "each of the 5 indices needs one row"),
        ("pad_input", (STATES, torch.ones(3).bool(), 3, 1), "indices must be a vector of int32"),
        ("index_first_axis", (STATES, MASK), "indices must be a vector of int32"),
    ],
)
def test_wrong_arguments_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(padding, name)(*arguments)
