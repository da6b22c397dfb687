"""The masks of the feature workloads."""

from collections.abc import Callable

import torch
from torch import Tensor

# Whether a query sees a key, from index tensors that broadcast: (batch entry, head, query, key).
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_DOCUMENT_ENDS_PERCENT = (5, 17, 20, 45, 52, 70, 93, 100)


def row_lengths(batch: int, length: int) -> Tensor:
    """The tokens in each row of a padded batch: from a quarter of its length to all."""
    return torch.linspace(length / 4, length, batch).int()


def _causal_and_padding(batch: int, length: int, device: torch.device) -> Rule:
    lengths = row_lengths(batch, length).to(device)
    return lambda entry, _head, query, key: (key <= query) & (key < lengths[entry])


def _causal_documents(_batch: int, length: int, device: torch.device) -> Rule:
    ends = torch.tensor([length * percent // 100 for percent in _DOCUMENT_ENDS_PERCENT])
    document = torch.bucketize(torch.arange(length), ends, right=True, out_int32=True).to(device)
    return lambda _entry, _head, query, key: (key <= query) & (document[query] == document[key])


# Each makes a rule from (batch, length, device). FlexAttention takes the rule, and the others the
# tensor that it gives.
BOOLEAN_RULES = {"causal_and_padding": _causal_and_padding, "causal_documents": _causal_documents}


def dense_mask(
    name: str, batch: int, length: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A contiguous mask of shape (batch, 1, length, length), boolean or additive in `dtype`."""
    shape = (batch, 1, length, length)
    if name == "additive_padding":
        mask = torch.zeros(shape, dtype=dtype, device=device)
        mask[-1, :, :, length // 2 :] = torch.finfo(dtype).min
        return mask
    if name in ("right_padding", "left_padding"):
        tokens = torch.linspace(length / 2, length, batch).int().to(device).view(-1, 1, 1, 1)
        is_token = torch.arange(length, device=device) < tokens
        is_token = is_token.flip(-1) if name == "left_padding" else is_token
        mask = torch.zeros(shape, dtype=dtype, device=device)
        return mask.masked_fill(~is_token.expand(shape).tril(), torch.finfo(dtype).min)
    indices = torch.meshgrid([torch.arange(size, device=device) for size in shape], indexing="ij")
    return BOOLEAN_RULES[name](batch, length, device)(*indices).contiguous()
