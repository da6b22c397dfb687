"""The attention implementations that are compared, behind one interface."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import tilewave
from tilewave._internals.timing import without_donated_buffers
from tilewave.bench.masks import BOOLEAN_RULES
from tilewave.bench.workloads import Inputs

Forward = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Contender:
    """`bind(inputs)` gives the forward call, which is made inside `scope()`.

    A `deterministic` contender must repeat its gradients bit for bit. Only its backward is timed.
    """

    name: str
    bind: Callable[[Inputs], Forward]
    scope: Callable[[], AbstractContextManager[object]] = nullcontext
    deterministic: bool = False


def bind_sdpa(function: Callable[..., torch.Tensor], inputs: Inputs) -> Forward:
    """The forward call of a function that has the signature of PyTorch's."""
    q, k, v, _, causal, mask, dropout, _ = inputs
    grouped = q.shape[1] != k.shape[1]
    return partial(
        function, q, k, v, attn_mask=mask, dropout_p=dropout, is_causal=causal, enable_gqa=grouped
    )


def _bind_options(inputs: Inputs) -> Forward:
    starts, _, window, softcap, sinks = inputs.options
    function = partial(
        tilewave.attention,
        causal=inputs.causal,
        window=None if window is None else (window - 1, None),
        softcap=softcap,
        sinks=sinks,
        cu_seqlens_q=starts,
    )
    return partial(function, *inputs[:3]) if starts is None else _packed(function, inputs)


def _packed(function: Callable[..., Any], inputs: Inputs, *more: object) -> Forward:
    """Calls a function of (tokens, heads, dim), through views whose backward copies nothing."""
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in inputs[:3])
    return lambda: function(q, k, v, *more).transpose(0, 1).unsqueeze(0)


def _bind_varlen(function: Callable[..., Any], inputs: Inputs) -> Forward:
    starts, longest, *_ = inputs.options
    return _packed(function, inputs, starts, starts, longest, longest)


def _bind_pytorch_varlen(inputs: Inputs) -> Forward:
    from torch.nn.attention.varlen import varlen_attn  # Slow to import.

    return _bind_varlen(partial(varlen_attn, window_size=(-1, 0 if inputs.causal else -1)), inputs)


def _bind_flash_attention_3(module: ModuleType, inputs: Inputs) -> Forward:
    if inputs.options.starts is not None:
        return _bind_varlen(partial(module.flash_attn_varlen_func, causal=inputs.causal), inputs)
    function = module.flash_attn_func
    if inputs.causal and inputs.q.shape[2] != inputs.k.shape[2]:
        raise ValueError("its causal mask is aligned bottom-right, and PyTorch's top-left")
    q, k, v = (tensor.transpose(1, 2) for tensor in (inputs.q, inputs.k, inputs.v))
    return lambda: function(q, k, v, causal=inputs.causal).transpose(1, 2)


def _bind_flex(mask_name: str, inputs: Inputs) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # Slow.

    q, k, v = inputs.q, inputs.k, inputs.v
    batch, heads, length, _ = q.shape
    rule = BOOLEAN_RULES[mask_name](batch, length, q.device)
    block_mask = create_block_mask(rule, batch, None, length, length, device=q.device)
    compiled: Callable[..., Any] = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return partial(compiled, q, k, v, block_mask=block_mask, enable_gqa=heads != k.shape[1])


@contextmanager
def _our_kernels_only() -> Iterator[None]:
    """Raise rather than let PyTorch's kernel be timed as ours."""
    setting = os.environ.get("TILEWAVE_STRICT")
    os.environ["TILEWAVE_STRICT"] = "1"
    before = tilewave.stats()
    try:
        yield
    finally:
        if setting is None:
            del os.environ["TILEWAVE_STRICT"]
        else:
            os.environ["TILEWAVE_STRICT"] = setting
    after = tilewave.stats()
    if after["served"] == before["served"] or after["handed_back"] != before["handed_back"]:
        raise RuntimeError("tilewave's kernels did not serve the call")


@contextmanager
def _enabled() -> Iterator[None]:
    with _our_kernels_only(), tilewave.enable():
        yield


@contextmanager
def _deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with _our_kernels_only():
            yield
    finally:
        torch.use_deterministic_algorithms(before)


def _restricted_to(name: str, backend: SDPBackend) -> Contender:
    return Contender(name, PYTORCH_DEFAULT.bind, partial(sdpa_kernel, backend))


PYTORCH_DEFAULT = Contender("PyTorch", partial(bind_sdpa, pytorch_sdpa))
CUDNN = _restricted_to("cuDNN", SDPBackend.CUDNN_ATTENTION)
FLASH_ATTENTION_2 = _restricted_to("FA2", SDPBackend.FLASH_ATTENTION)
MEMORY_EFFICIENT = _restricted_to("efficient", SDPBackend.EFFICIENT_ATTENTION)
TILEWAVE = Contender(
    "tilewave", partial(bind_sdpa, tilewave.scaled_dot_product_attention), _our_kernels_only
)
TILEWAVE_ENABLED = Contender("tilewave.enable()", PYTORCH_DEFAULT.bind, _enabled)
TILEWAVE_DETERMINISTIC = Contender(
    "tilewave deterministic", TILEWAVE.bind, _deterministic, deterministic=True
)
TILEWAVE_OPTIONS = Contender(TILEWAVE.name, _bind_options, _our_kernels_only)
TILEWAVE_VARLEN = Contender(TILEWAVE_ENABLED.name, _bind_pytorch_varlen, _enabled)
PYTORCH_VARLEN = Contender(FLASH_ATTENTION_2.name, _bind_pytorch_varlen)


def flex_contender(mask_name: str) -> Contender:
    """FlexAttention for one of `BOOLEAN_RULES`. Its first call compiles it for that shape."""
    # A compiled backward that may overwrite its saved tensors refuses `retain_graph=True`.
    return Contender("FlexAttention", partial(_bind_flex, mask_name), without_donated_buffers)


def find_peers(*, packed: bool = False) -> tuple[list[Contender], dict[str, str]]:
    """The peers on this machine, and the reason for each that is missing."""
    peers = [PYTORCH_VARLEN] if packed else [CUDNN, FLASH_ATTENTION_2]
    try:
        module = importlib.import_module("flash_attn_interface")
    except (ImportError, OSError, RuntimeError) as error:  # Also a build for another torch.
        return peers, {"FA3": str(error)}
    return [*peers, Contender("FA3", partial(_bind_flash_attention_3, module))], {}
