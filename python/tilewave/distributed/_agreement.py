"""Turns a call that is wrong on any rank, or differs between ranks, into an error on all of them.

The ranks compare a signature when they first meet it, and before any of them judges it: one that
raised alone would leave the others waiting in a collective.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from tilewave.distributed._arguments import NAMES, Arguments, find_problem, splits_problem
from tilewave.distributed._group import Group, name_ranks
from tilewave.distributed._lengths import explaining_a_wait, remainder_problem


def _from_front(dim: int, a: Tensor) -> int:
    return dim + a.ndim if dim < 0 else dim


def _signature(arguments: Arguments, has_splits: bool) -> Hashable:
    collective, a, b, bias, ranks, bands, dim, _, _ = arguments
    return (
        (collective, ranks, bands, _from_front(dim, a), has_splits),
        (a.shape[1:] if has_splits else a.shape, a.dtype, a.device),
        (b.shape, b.dtype, b.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )


def _gathered_length(arguments: Arguments) -> int | None:
    a, dim = arguments.a, arguments.dim
    is_gather = arguments.collective == "all_gather" and -a.ndim <= dim < a.ndim
    return a.shape[dim] if is_gather else None


def _describe(arguments: Arguments) -> dict[str, str]:
    """What must be the same on every rank, by the name that an error gives it."""
    a = arguments.a
    sizes = [str(size) for size in a.shape]
    if arguments.has_splits:
        sizes[:1] = ["any"]
    return {
        "the operation": NAMES[arguments.collective],
        "the use of split sizes": "given" if arguments.has_splits else "None",
        "a's shape": f"[{', '.join(sizes)}]",
        "b's shape": str(list(arguments.b.shape)),
        "the dtype": str(a.dtype),
        "the device type": a.device.type,
        "the use of bias": "None" if arguments.bias is None else "given",
        "dim": str(_from_front(arguments.dim, a)),
        "bands": str(arguments.bands),
    }


def _ranks_by_value(values: list[str | None]) -> dict[str, str]:
    return {
        value: name_ranks([rank for rank, other in enumerate(values) if other == value])
        for value in dict.fromkeys(values)
        if value is not None
    }


def _invalid(reports: list[Any]) -> str | None:
    problems = _ranks_by_value([report["problem"] for report in reports])
    return "; ".join(f"on {ranks}, {problem}" for problem, ranks in problems.items()) or None


def _remainder(reports: list[Any]) -> str | None:
    lengths = [report["length"] for report in reports]
    return None if None in lengths else remainder_problem(lengths, int(reports[0]["call"]["dim"]))


def _different(reports: list[Any]) -> str | None:
    for name in reports[0]["call"]:
        values = _ranks_by_value([report["call"][name] for report in reports])
        if len(values) > 1:
            found = " and ".join(f"{value} on {ranks}" for value, ranks in values.items())
            problem = f"{name} must be the same on every rank, but is {found}"
            cause = _remainder(reports)
            return problem if cause is None else f"{problem}. {cause}"
    return None


def _unmatched_splits(reports: list[Any]) -> str | None:
    for source, sender in enumerate(reports):
        for target, sent in enumerate(sender["sent"] or ()):
            if sent != (expected := reports[target]["received"][source]):
                return (
                    f"input_split_sizes[{target}] on rank {source} ({sent}) must equal "
                    f"output_split_sizes[{source}] on rank {target} ({expected})"
                )
    return None


def _exchange(group: Group, report: dict[str, Any]) -> list[Any]:
    with explaining_a_wait(group, report["length"]):
        return group.exchange(report)


def _compare(group: Group, arguments: Arguments) -> str | None:
    if arguments.ranks != group.size:  # A graph that was traced with another group of this name.
        return f"traced for {arguments.ranks} ranks, but the group has {group.size}"
    reports = _exchange(
        group,
        {
            "length": _gathered_length(arguments),
            "problem": find_problem(arguments),
            "call": _describe(arguments),
            "sent": arguments.input_split_sizes,
            "received": arguments.output_split_sizes,
        },
    )
    problem = _invalid(reports) or _different(reports)
    # A fake group's other ranks are copies of this one, whose splits need not match its own.
    return problem if problem or group.is_fake else _unmatched_splits(reports)


def agree(group: Group, arguments: Arguments) -> None:
    """Raise ValueError unless the call is valid. After that error the group is still usable."""
    has_splits = arguments.has_splits
    signature = _signature(arguments, has_splits)
    if signature in group.agreed:
        problem = splits_problem(arguments) if has_splits else None
    elif (problem := _compare(group, arguments)) is None:
        group.agreed[signature] = _gathered_length(arguments)
    if problem is not None:
        raise ValueError(f"{NAMES[arguments.collective]}: {problem}")


def agree_on_shard(group: Group, shard: Tensor, dim: int) -> None:
    """The same for a layer's input that PyTorch is about to gather along `dim`."""
    if (signature := (shard.shape, dim)) in group.agreed:
        return
    call = {
        "the operation": "a layer's gather",
        "the input's shape": str(list(shard.shape)),
        "dim": str(dim),
    }
    reports = _exchange(group, {"length": shard.shape[dim], "problem": None, "call": call})
    if (problem := _invalid(reports) or _different(reports)) is not None:
        raise ValueError(f"tilewave.distributed: {problem}")
    group.agreed[signature] = shard.shape[dim]
