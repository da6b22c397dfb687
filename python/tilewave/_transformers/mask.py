"""What a model is given as its attention mask."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewave._internals.attention import tree_map_only, version_of
from tilewave._transformers.window_mask import WindowMask, window_of

T = TypeVar("T")


def _is_tracing(tensor: Tensor | None = None) -> bool:
    from transformers.utils.import_utils import is_tracing

    return is_tracing(tensor)


def can_read(tensor: Tensor) -> bool:
    """Whether the host may wait for the values: not in a trace, nor while capturing a graph."""
    return not (_is_tracing(tensor) or tensor.is_meta)


def _is_same(source: object, known: object, version: int) -> bool:
    if source is not known and isinstance(source, Tensor) and isinstance(known, Tensor):
        # A split model gives each layer a copy on its own device, and checkpointing an alias.
        if source.device != known.device:
            return True
        known = source if source.is_set_to(known) else known
    return source is known and version_of(source) == version


class Mask:
    """Which keys each query sees: a `window` that needs no memory, or else a boolean tensor.

    It is never None or a bare boolean tensor, since `transformers` does not check that a model
    supports a registered implementation. One with attention code of its own would take None for no
    mask and add booleans to its scores. To such code this behaves as the additive mask of eager
    attention, which every model supports, and which is built on first use.

    Attributes:
        diagonal: the key at which the window of the first query is centred.
        may_be_packed: position ids that restart separate sequences. They do only in a batch with
            no pads, so where there is an `attention_mask`, this is a tensor of one boolean.
        may_wait: the host may wait once to read the position ids, and with them `is_token`.
        is_token: [batch, keys], false at pads, which a window leaves out. It is given only where
            the host puts off looking for pads until it has the position ids too.
        memo: what the layers of one forward work out once and share.
    """

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        pattern: WindowMask | Tensor,
        diagonal: int = 0,
        has_padding: bool | None = False,
        may_be_packed: bool | Tensor = False,
        may_wait: bool = True,
        is_token: Tensor | None = None,
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.pattern, self.diagonal = pattern, diagonal
        self.may_be_packed, self.may_wait, self.is_token = may_be_packed, may_wait, is_token
        self.memo: dict[str, Any] = {"has_padding": has_padding, "is_traced": _is_tracing()}

    def has_padding(self) -> bool | None:
        """Whether some keys are padding, which may take the mask's one wait.

        For a mask made in a trace, whether they may be. None if only the layers are traced.
        """
        if self.memo["has_padding"] is None and self.is_token is not None and not _is_tracing():
            self.memo["has_padding"] = not self.may_be_packed
        has_padding: bool | None = self.memo["has_padding"]
        return has_padding

    def padded_pattern(self) -> WindowMask | Tensor:
        """`pattern`, with any pads hidden."""
        if self.is_token is None or self.has_padding() is False:
            return self.pattern
        return self.once("visible", self.visible)

    def once(self, name: str, compute: Callable[[], T], source: object = None) -> T:
        """`compute()`, which the layers share for as long as its `source` stays the same."""
        # A graph must hold all of its own work, since a replay may get other values.
        if torch.compiler.is_compiling() or _is_tracing() != self.memo["is_traced"]:
            return compute()
        known = self.memo.get(name)
        if known is None or not _is_same(source, known[0], known[1]):
            known = self.memo[name] = source, version_of(source), compute()
        result: T = known[2]
        return result

    def visible(self) -> Tensor:
        """A boolean tensor that broadcasts to `shape`."""
        window = self.pattern
        if isinstance(window, Tensor):
            return window.to(self.device)
        centres = torch.arange(self.shape[2], device=self.device)[:, None] + self.diagonal
        keys = torch.arange(self.shape[3], device=self.device)
        visible = torch.ones(1, 1, *self.shape[2:], dtype=torch.bool, device=self.device)
        if window.left is not None:
            visible = visible & (keys >= centres - window.left)
        if window.right is not None:
            visible = visible & (keys <= centres + window.right)
        if window.sequence_ids is not None:
            ids = window.sequence_ids.to(self.device)
            visible = visible & (ids[:, None, :, None] == ids[:, None, None, :])
        if self.is_token is not None:
            visible = visible & self.is_token.to(self.device)[:, None, None, :]
        return visible

    def additive(self) -> Tensor:
        key = f"additive on {self.device}"
        additive: Tensor | None = self.memo.get(key)
        if additive is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            additive = zero.where(self.visible().expand(self.shape), torch.finfo(self.dtype).min)
            if not torch.compiler.is_compiling():
                self.memo[key] = additive
        return additive

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A move between devices, as before each layer of a split model, builds nothing."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype:
            return self.additive().to(*args, **kwargs)
        if like.device == self.device:
            return self
        details = self.diagonal, None, self.may_be_packed, self.may_wait, self.is_token
        moved = Mask(self.shape, self.dtype, like.device, self.pattern, *details)
        moved.memo = self.memo
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.additive, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_the_additive_mask(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.additive(), name)(*args)


# Python looks for operators on the class, past `__getattr__`.
for _name in "getitem neg add radd sub rsub mul rmul truediv eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _on_the_additive_mask(f"__{_name}__"))


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., object],
    q_offset: Any = 0,  # An int, or a tensor from a static cache. transformers types it as an int.
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Mask:
    """The entry of `AttentionMaskInterface`. `attention_mask` is [batch, tokens], false at pads."""
    from transformers.masking_utils import sdpa_mask

    if isinstance(attention_mask, Mask):  # `generate` makes it ahead for a static cache.
        return attention_mask

    # Only a function that is not transformers' own needs vmap.
    window = None if kwargs.get("use_vmap") else window_of(mask_function)
    # The skip is forbidden for packed sequences, and where a compiled step of decoding must get the
    # same kind of mask each time.
    may_skip = kwargs.get("allow_is_causal_skip", True) or kwargs.get("allow_is_bidirectional_skip")
    if window is not None and window.sequence_ids is None and not may_skip:
        window = None
    if window is not None and isinstance(q_offset, Tensor) and can_read(q_offset):
        q_offset = int(q_offset)

    diagonal, keys = 0, kv_length
    if isinstance(q_offset, Tensor):
        window = None
    elif window is not None and (window.left is not None or window.right is not None):
        diagonal = q_offset - kv_offset
        if window.right == 0 and 0 <= diagonal <= kv_length - q_length:
            keys = diagonal + q_length  # The rest of a static cache is still empty.
        elif diagonal != 0 and diagonal != kv_length - q_length:
            window = None

    may_be_packed: bool | Tensor = bool(1 < q_length == kv_length)
    has_padding: bool | None = attention_mask is not None
    may_wait, is_token = attention_mask is None, None
    if attention_mask is not None:
        tokens = attention_mask[:, kv_offset : kv_offset + keys]
        is_readable = attention_mask.size(-1) >= kv_offset + keys and can_read(attention_mask)
        if may_be_packed:
            may_be_packed = tokens.all()
            if is_readable:  # The position ids come with the first layer: one wait can read both.
                has_padding, may_wait, is_token = None, True, tokens.bool()
        elif is_readable and (window is not None or q_length == kv_length):
            has_padding = not tokens.all()

    pattern: Any = window
    if window is None or has_padding:
        diagonal = 0
        pattern = sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            device=device,
            **{**kwargs, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        )
    shape = (batch_size, 1, q_length, kv_length)
    details = diagonal, has_padding, may_be_packed, may_wait, is_token
    return Mask(shape, dtype, torch.device(device), pattern, *details)
