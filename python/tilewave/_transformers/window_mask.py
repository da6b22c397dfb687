"""Recognises the mask functions of `transformers` that the kernels need no mask for.

A mask function is a closure over index tensors. Calling it with symbols in their place tells what
it computes, whatever its name, and `torch.compile` can follow that where it cannot open a closure.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class _IrregularError(Exception):
    """The function did something with a symbol that a `WindowMask` cannot express."""


class WindowMask:
    """Query i sees the keys from i - left to i + right that have its own sequence id.

    None is no limit. A mask function takes this for a boolean tensor.

    Attributes:
        sequence_ids: [batch, tokens], rising along each row.
        is_by_position: the limits are on position ids, which count tokens only within a sequence.
    """

    device = None

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        sequence_ids: Tensor | None = None,
        is_by_position: bool = False,
    ) -> None:
        self.left, self.right = left, right
        self.sequence_ids = sequence_ids
        self.is_by_position = is_by_position

    def to(self, device: object) -> "WindowMask":
        return self

    def __and__(self, other: object) -> "WindowMask":
        if not isinstance(other, WindowMask):
            raise _IrregularError
        if self.sequence_ids is not None and other.sequence_ids is not None:
            raise _IrregularError
        return WindowMask(
            _tighter(self.left, other.left),
            _tighter(self.right, other.right),
            other.sequence_ids if self.sequence_ids is None else self.sequence_ids,
            self.is_by_position or other.is_by_position,
        )


def _tighter(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


class _Index:
    """`table[batch, index] - minus`, or without a table `index - minus`, for one of the indices."""

    def __init__(self, role: str, table: Tensor | None = None, minus: int = 0) -> None:
        self.role, self.table, self.minus = role, table, minus

    def new_ones(self, *args: Any, **kwargs: Any) -> WindowMask:
        return WindowMask()

    def _against(self, other: object, roles: tuple[str, str]) -> tuple[int, bool]:
        """How much more `other` has had subtracted, and whether the two come from a table."""
        if not isinstance(other, _Index) or (self.role, other.role) != roles:
            raise _IrregularError
        if self.table is not other.table:
            raise _IrregularError
        return other.minus - self.minus, self.table is not None

    def __sub__(self, other: object) -> "_Index | _Difference":
        if isinstance(other, int):
            return _Index(self.role, self.table, self.minus + other)
        gap, is_by_position = self._against(other, ("query", "key"))
        if gap != 0:
            raise _IrregularError
        return _Difference(is_by_position)

    def __le__(self, other: object) -> WindowMask:
        gap, is_by_position = self._against(other, ("key", "query"))
        return WindowMask(right=-gap, is_by_position=is_by_position)

    def __gt__(self, other: object) -> WindowMask:
        gap, is_by_position = self._against(other, ("key", "query"))
        return WindowMask(left=gap - 1, is_by_position=is_by_position)

    def __ge__(self, other: object) -> WindowMask:
        if not isinstance(other, int) or other + self.minus > 0:
            raise _IrregularError
        return WindowMask(is_by_position=self.table is not None)

    def __eq__(self, other: object) -> WindowMask:  # type: ignore[override]
        gap, has_table = self._against(other, ("query", "key"))
        if gap != 0 or not has_table:
            raise _IrregularError
        return WindowMask(sequence_ids=self.table)


class _Lookups(TorchFunctionMode):
    """Lets a tensor be indexed by symbols. Dynamo would miss a `__torch_function__` in a tuple."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> _Index:
        if function.__name__ == "__getitem__" and isinstance(args[1], tuple) and len(args[1]) == 2:
            batch, index = args[1]
            if _is_bare(batch) and batch.role == "batch" and _is_bare(index):
                return _Index(index.role, args[0])
        raise _IrregularError


def _is_bare(index: object) -> bool:
    return isinstance(index, _Index) and index.table is None and index.minus == 0


class _Difference:
    """The query's index less the key's."""

    def __init__(self, is_by_position: bool, is_absolute: bool = False) -> None:
        self.is_by_position, self.is_absolute = is_by_position, is_absolute

    def __abs__(self) -> "_Difference":
        return _Difference(self.is_by_position, is_absolute=True)

    def __le__(self, limit: object) -> WindowMask:
        if not isinstance(limit, int):
            raise _IrregularError
        return WindowMask(limit, limit if self.is_absolute else None, None, self.is_by_position)


def window_of(mask_function: Callable[..., object]) -> WindowMask | None:
    """What one of the library's own mask functions computes, or None if that is no window."""
    try:
        with _Lookups():
            window = mask_function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))
    except (_IrregularError, AttributeError, TypeError):
        return None
    if not isinstance(window, WindowMask) or (
        window.is_by_position and window.sequence_ids is None
    ):
        return None
    return window if (window.left or 0) >= 0 and (window.right or 0) >= 0 else None
