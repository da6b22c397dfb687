"""Finds the products that a graph from Inductor runs without PyTorch's dispatcher, in its code."""

import re
from collections.abc import Iterator

_KERNEL = re.compile(r"^(\w+) = async_compile\.(\w+)\(", re.MULTILINE)
_PRODUCT = re.compile(r"\btl\.dot|micro_gemm|brgemm")
_FLEX_LISTS = re.compile("kv_num_blks|kv_num_blocks", re.IGNORECASE)
# Under `cpp_wrapper` an operator's kernel is called directly.
_DIRECT_CALL = re.compile(r"aoti_torch_(?:cpu|cuda)_(\w*(?:mm|linear|convolution|attention)\w*)\(")


def uncounted_kernels(source: str) -> list[str]:
    return sorted({f"Inductor's {name}" for name in _find(source)})


def _find(source: str) -> Iterator[str]:
    counts_flex = "_flex_on_pytorch" in source
    _, *fields = _KERNEL.split(source)
    for name, language, code in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        body = "".join(code.split("'''")[1:2])
        is_product = language in ("cuda", "cutlass", "cutedsl") or _PRODUCT.search(body)
        if is_product and not (counts_flex and _FLEX_LISTS.search(body)):
            yield re.sub(r"_\d+$", "", name)
    yield from (f"direct call of {name}" for name in _DIRECT_CALL.findall(source))
