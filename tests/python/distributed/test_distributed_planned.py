"""What only real NCCL ranks show: calls that the planner measures, graphs, and a silent peer."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tilewave
import tilewave.distributed
from fused_cases import ALL_GATHER, OPERATIONS, REDUCE_SCATTER, Case, check
from ranks import NCCL_2, NCCL_4, on
from tilewave.distributed import _calibration, _paths, _planner


def integers(*shape):
    return torch.randint(-1, 2, shape, device="cuda").half()


def with_gradients(operation, m):
    torch.manual_seed(dist.get_rank())
    rows = m // dist.get_world_size() if operation == ALL_GATHER else m
    a, b = integers(rows, 64).requires_grad_(), integers(64, 2304).requires_grad_()
    out = getattr(tilewave.distributed, operation)(a, b)
    return out, *torch.autograd.grad(out, (a, b), integers(*out.shape))


def plan_and_compare(operation):
    """Over sockets no plan would win, so here any does."""
    with (
        mock.patch.multiple(_planner, _TIMED_MARGIN=-100, _PREDICTED_MARGIN=-100, _ROUNDS=1),
        mock.patch.multiple(_calibration, _LARGEST_BYTES=0, _CAPS=(0, 8)),
    ):
        for m in (2048, 2348):  # The first is timed, and the second predicted.
            tilewave.stats(reset=True)
            planned = with_gradients(operation, m)
            assert tilewave.stats()["overlap"]["signalled"] == 1
            with mock.patch.object(_paths, "_may_overlap", return_value=False):
                assert all(map(torch.equal, planned, with_gradients(operation, m)))


@on(NCCL_2, NCCL_4)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_planned_calls_and_gradients_match_the_plain_sequence(pool, operation):
    pool.run(plan_and_compare, operation)


@on(NCCL_2)
@pytest.mark.parametrize("operation", [REDUCE_SCATTER, ALL_GATHER])
def test_more_pieces_than_the_kernel_takes(pool, operation):
    pool.run(check, Case(operation, (70, 6), dim=1, bands=3))


def capture_and_replay():
    a, b = integers(1024, 64), integers(64, 64)
    tilewave.distributed.matmul_all_reduce(a, b)
    graph = torch.cuda.CUDAGraph()
    tilewave.stats(reset=True)
    with torch.cuda.graph(graph):
        out = tilewave.distributed.matmul_all_reduce(a, b, bands=4)
    assert tilewave.stats()["overlap"] == {"signalled": 0, "baseline": 1, "plain": 0}
    a.copy_(integers(1024, 64))
    graph.replay()
    assert torch.equal(out, tilewave.distributed.matmul_all_reduce(a, b, bands=4))


@on(NCCL_2)
def test_a_captured_call_takes_the_baseline(pool):
    pool.run(capture_and_replay)


def wait_for_a_silent_peer(seconds):
    group = dist.new_group(timeout=timedelta(seconds=seconds))
    a, b = integers(1024, 64), integers(64, 64)
    tilewave.distributed.matmul_all_reduce(a, b, group, bands=4).cpu()
    if dist.get_rank() == 1:
        return
    start = time.monotonic()
    assert tilewave.distributed.matmul_all_reduce(a, b, group, bands=4).isnan().all()
    assert time.monotonic() - start < seconds + 2
    with pytest.raises(RuntimeError, match=r"failed on rank 0.*the group's timeout"):
        tilewave.distributed.matmul_all_reduce(a, b, group, bands=4)


@on(NCCL_2)
def test_a_peer_that_never_calls_gives_nan_and_then_an_error(pool):
    pool.run(wait_for_a_silent_peer, 6)
