"""FlashAttention-2's functions on tilewave's kernels: changing the import is the whole port.

Tensors have their tokens before their heads. `causal` and `window_size` are aligned to the bottom
right. A side of `window_size` has no limit if it is negative, or at least the number of keys.
`return_attn_probs=True` gives `(out, lse, placeholder)`, where `lse` is +inf for a query that sees
no key. `bert_padding` has the helpers that pack and pad a batch.

`block_table`, and `return_attn_probs` with dropout, raise `NotImplementedError`.
"""

from tilewave.flash_attn import bert_padding
from tilewave.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]
