"""Checks that `cu_seq_lens_q` and `cu_seq_lens_k` cover a batch, with no wait for the device.

Wrong lengths on the CPU raise at once. Those on a GPU make the output NaN. Their summary is also
copied to the host in the background, so that a later call can raise with the cause.
"""

import math
import os
from collections import deque
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

PREFIX = 'attn_implementation="tilewave"'

_MOST_PENDING = 256  # Lengths that find no free record still give NaN, but are not named.
_UNWRITTEN = -(2**63)

# The records that the device may still be writing, oldest first, each with the name of its lengths
# and its number of tokens. The deques' own operations are atomic, so threads need no lock.
_pending: deque[tuple[Tensor, str, int]] = deque()
os.register_at_fork(after_in_child=_pending.clear)


def checked(name: str, lengths: object, longest: object, batch: int, length: int) -> Tensor:
    """A copy of `lengths` for `batch` rows. If they are wrong and on a GPU, it is all -1."""
    if not isinstance(lengths, Tensor) or lengths.dim() != 1:
        got = list(lengths.shape) if isinstance(lengths, Tensor) else type(lengths).__name__
        raise ValueError(f"{PREFIX}: `{name}` must be a 1-D tensor, got {got}")
    sequences, tokens = lengths.size(0) - 1, batch * length
    if sequences < max(batch, 1):
        raise _refusal(name, f"has {lengths.size(0)} entries for {batch} rows", tokens)
    # In a trace, a test of `longest` would be a guard on a number that changes with each batch.
    is_unread = not (torch.compiler.is_compiling() or lengths.is_cpu)
    if is_unread and type(longest) is int and 0 < sequences * longest < tokens:
        raise _refusal(name, f"has {sequences} sequences of at most {longest} tokens", tokens)
    result: Tensor = _check(lengths, name, tokens)
    return result


def nan_if_wrong(out: Tensor, *all_checked: Tensor) -> Tensor:
    """For attention that did not run on the packed kernels, which make the NaN themselves."""
    for lengths in all_checked:
        if not _is_on_host(lengths):
            out = out.masked_fill(lengths[0].to(out.device) < 0, math.nan)
    return out


def raise_if_any_were_wrong() -> None:
    """Reads the summaries that have arrived. It makes no CUDA call that could wait."""
    if torch.compiler.is_compiling() or not _pending or _is_capturing():
        return
    with suppress(IndexError):
        while True:
            record, name, tokens = oldest = _pending.popleft()
            summary = record.tolist()
            if _UNWRITTEN in summary:
                _pending.appendleft(oldest)
                return
            _free_records().append(record)
            if problem := _problem(summary, tokens):
                # One error is enough for a batch. The device may yet write to the records that are
                # dropped here, so later checks get new ones.
                _pending.clear()
                _free_records.cache_clear()
                preface = "the lengths of an earlier call were wrong, which makes its output NaN: "
                raise _refusal(name, problem, tokens, preface) from None


# An operator, so that compiled code runs it too. Its result must be used, or a compiler drops it.
@torch.library.custom_op("tilewave::_check_lengths", mutates_args=())
def _check(lengths: Tensor, name: str, tokens: int) -> Tensor:
    raise_if_any_were_wrong()
    first, last, shortest = lengths[0], lengths[-1], lengths.diff().min()
    summary = torch.stack([first, last, shortest]).long()
    if _is_on_host(lengths):
        if problem := _problem(summary.tolist(), tokens):
            raise _refusal(name, problem, tokens)
        return lengths.clone()
    if not _is_capturing():
        with suppress(IndexError):
            record = _free_records().popleft()
            record.fill_(_UNWRITTEN).copy_(summary, non_blocking=True)
            _pending.append((record, name, tokens))
    return lengths.masked_fill((first != 0) | (last != tokens) | (shortest < 0), -1)


@_check.register_fake
def _(lengths: Tensor, name: str, tokens: int) -> Tensor:
    return lengths.new_empty(lengths.shape)


@cache
def _free_records() -> deque[Tensor]:
    """Allocated once, since allocating or freeing pinned memory can wait or break a capture."""
    with torch.inference_mode(False):
        is_pinned = torch.cuda.is_available()
        rows = torch.empty(_MOST_PENDING, 3, dtype=torch.long, device="cpu", pin_memory=is_pinned)
        return deque(rows.unbind())


def _is_on_host(lengths: Tensor) -> bool:
    return lengths.is_cpu


def _is_capturing() -> bool:
    has_context: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return has_context and torch.cuda.is_current_stream_capturing()


def _problem(summary: list[int], tokens: int) -> str | None:
    first, last, shortest = summary
    if first != 0 or last != tokens:
        return f"runs from {first} to {last}"
    return f"falls by {-shortest} from one entry to the next" if shortest < 0 else None


def _refusal(name: str, problem: str, tokens: int, preface: str = "") -> ValueError:
    return ValueError(
        f"{PREFIX}: {preface}`{name}` {problem}, but must run from 0 to {tokens} and never fall, "
        "over every row and any pads, with a sequence or more for each row. The usual cause is "
        "tokens that were added after the lengths were made, as by padding or peft's prompt tuning"
    )
