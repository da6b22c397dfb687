"""For `tilewave doctor` under torchrun: the four fused operations across the real ranks."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from tilewave import distributed
from tilewave.bench.failures import WrongResultError
from tilewave.bench.products.shapes import Sizes, operands
from tilewave.distributed import _paths, _plain
from tilewave.distributed._arguments import NAMES
from tilewave.distributed._call import Call, Collective
from tilewave.distributed._group import Group, name_ranks
from tilewave.distributed._planner import Planner
from tilewave.distributed._timing import race

# One rank's product, by device. On a GPU, that of the last layer of Llama 3 8B's MLP on 8 ranks.
SIZES = {"cuda": Sizes(8192, 4096, 1792), "cpu": Sizes(1024, 32, 16)}
_PINNED_BANDS = 4
_ROUNDS, _CALLS = 7, 4
# With so few entries other than 0, sums stay far below 256, and are exact in bfloat16 in any order.
_DENSITY = 1 / 32
_TRANSPOSED: dict[Collective, Collective] = {
    "reduce_scatter": "all_gather",
    "all_gather": "reduce_scatter",
    "all_to_all": "all_to_all",
}


def _plain_sequence(group: Group, call: Call, grad: Tensor) -> list[Tensor]:
    """The result and the gradients of a and b, from PyTorch's products and collectives in turn."""

    def communicate(collective: Collective, rows: Tensor) -> Tensor:
        return _plain.communicate(group.process_group, call._replace(collective=collective), rows)

    collective, a, b = call.collective, call.a, call.b
    if collective == "all_gather":
        a = communicate(collective, a)
        return [a @ b, communicate(_TRANSPOSED[collective], grad @ b.T), a.T @ grad]
    out = communicate(collective, a @ b)
    if collective != "all_reduce":
        grad = communicate(_TRANSPOSED[collective], grad)
    return [out, grad @ b.T, a.T @ grad]


def _compare(group: Group, call: Call, bands: int | None) -> None:
    generator = torch.Generator(call.a.device).manual_seed(group.rank)

    def sparse_integers(like: Tensor) -> Tensor:
        draws = torch.empty_like(like, dtype=torch.float32).uniform_(generator=generator)
        return (draws < _DENSITY / 2).to(like.dtype) - (draws > 1 - _DENSITY / 2).to(like.dtype)

    a, b = sparse_integers(call.a).requires_grad_(), sparse_integers(call.b).requires_grad_()
    out = getattr(distributed, NAMES[call.collective])(a, b, bands=bands)
    grad = sparse_integers(out)
    results = out, *torch.autograd.grad(out, (a, b), grad)
    expected = _plain_sequence(group, call._replace(a=a.detach(), b=b.detach()), grad)
    by_rank = group.exchange(list(map(torch.equal, results, expected)))
    for at, name in enumerate(("the result", "a's gradient", "b's gradient")):
        if wrong := [rank for rank, matches in enumerate(by_rank) if not matches[at]]:
            how = "as planned" if bands is None else f"in {bands} bands"
            raise WrongResultError(
                f"{name}, {how}, differs from the plain sequence's on {name_ranks(wrong)}"
            )


def _free_bytes(device: torch.device) -> int:
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    dist.barrier(device_ids=[device.index])
    return torch.cuda.mem_get_info(device)[0]


def _measure(planner: Planner, call: Call) -> str:
    """On random operands, as the planner's cache keeps what it finds, and zeros run faster."""
    link = planner.link
    contenders: list[Callable[[], object]] = [
        partial(link.baseline, call),
        partial(getattr(distributed, NAMES[call.collective]), call.a, call.b),
    ]
    contenders[0]()  # The process group's own connections are not counted.
    free = _free_bytes(link.device)
    decision = planner.decide(call)
    baseline, ours = race(link, contenders, rounds=_ROUNDS, calls=_CALLS)
    kept = max(0, *link.group.exchange(free - _free_bytes(link.device)))
    projected = link.communicators.projected_bytes(link.communicators.adopted)
    return (
        f"{baseline / ours:.2f}x with {decision.plan or 'the baseline'} ({decision.why}); "
        f"{kept >> 20} MiB kept, {projected >> 20} MiB projected"
    )


def check_operation(group: Group, device: torch.device, collective: Collective) -> str:
    """What to say of it. Raises WrongResultError on every rank, or on none."""
    sizes = SIZES[device.type]
    share = -(-sizes.m // group.size)
    rows = share if collective == "all_gather" else share * group.size
    a, b = operands(sizes._replace(m=rows), "x @ w.T", torch.bfloat16, device, seed=group.rank)
    call = Call(collective, a, b, None, 1, None, None, None, False)
    planner = _paths.planner_for(group, device) if device.type == "cuda" else None
    if planner is not None:
        planner.forget_decisions()  # So that each operation's memory is its own.
    measured = "not timed, as only NCCL ranks plan" if planner is None else _measure(planner, call)
    for bands in (None, _PINNED_BANDS):  # Bands are checked even if the baseline has won.
        _compare(group, call, bands)
    return f"right, with its gradients; {measured}"
