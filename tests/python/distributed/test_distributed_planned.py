"""What only real NCCL ranks show: calls that the planner measures, graphs, and a silent peer."""

import gc
import os
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tilewave
import tilewave.distributed
from fused_cases import ALL_GATHER, ALL_REDUCE, OPERATIONS, REDUCE_SCATTER, Case, check
from ranks import NCCL_2, NCCL_4, Pool, on
from tilewave.distributed import _calibration, _nccl, _paths, _planner
from tilewave.distributed._group import group_named


def integers(*shape):
    return torch.randint(-1, 2, shape, device="cuda").half()


def with_gradients(operation, m, bands=None):
    torch.manual_seed(dist.get_rank())
    rows = m // dist.get_world_size() if operation == ALL_GATHER else m
    a, b = integers(rows, 64).requires_grad_(), integers(64, 2304).requires_grad_()
    out = getattr(tilewave.distributed, operation)(a, b, bands=bands)
    return out, *torch.autograd.grad(out, (a, b), integers(*out.shape))


def quick_planner(margin, chunked_bands=()):
    """Over sockets no plan would win, unless the margin is negative."""
    stack = ExitStack()
    for module, values in [
        (_planner, {"_TIMED_MARGIN": margin, "_PREDICTED_MARGIN": margin, "_ROUNDS": 1}),
        (_planner, {"_CHUNKED_BANDS": chunked_bands}),
        (_calibration, {"_LARGEST_BYTES": 0}),
        (_nccl, {"CAPS": (8,)}),
    ]:
        stack.enter_context(mock.patch.multiple(module, **values))
    return stack


def compare_with_plain(operation, m, path):
    tilewave.stats(reset=True)
    planned = with_gradients(operation, m)
    assert tilewave.stats()["overlap"][path] == 1
    with mock.patch.object(_paths, "_may_overlap", return_value=False):
        assert all(map(torch.equal, planned, with_gradients(operation, m)))


def plan_and_compare(operation):
    with quick_planner(-100):
        for m in (2048, 2348):  # The first is timed, and the second predicted.
            compare_with_plain(operation, m, "signalled")


@on(NCCL_2, NCCL_4)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_planned_calls_and_gradients_match_the_plain_sequence(pool, operation):
    pool.run(plan_and_compare, operation)


def pin_and_plan(path):
    for operation in OPERATIONS:
        tilewave.stats(reset=True)
        pinned = with_gradients(operation, 2048, bands=3)
        assert {name for name, count in tilewave.stats()["overlap"].items() if count} == {path}
        with mock.patch.object(_paths, "_may_overlap", return_value=False):
            assert all(map(torch.equal, pinned, with_gradients(operation, 2048)))
    with quick_planner(-100, (2,) if path == "chunked" else ()):
        compare_with_plain(ALL_GATHER, 2048, path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variables", "path"),
    [
        ({"NCCL_COMM_BLOCKING": "0", "TORCH_NCCL_USE_COMM_NONBLOCKING": "1"}, "signalled"),
        ({"NCCL_MIN_NCHANNELS": "32"}, "chunked"),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, "signalled"),
    ],
    ids=["not blocking", "many channels", "one connection"],
)
def test_under_variables_that_clusters_set(variables, path):
    pool = Pool("nccl", 2, variables, seconds=60)
    try:
        pool.run(pin_and_plan, path)
    finally:
        pool.stop()


@contextmanager
def new_planner(folder):
    """In place of the one that the ranks' earlier tests have used."""
    group = group_named(dist.group.WORLD.group_name)
    with (
        mock.patch.object(group, "overlaps", {}),
        mock.patch.dict(os.environ, TILEWAVE_CACHE_DIR=folder),
    ):
        yield _paths.planner_for(group, torch.device("cuda", 0))


def plan_without_our_gemm(folder):
    with (
        mock.patch.dict(os.environ, TILEWAVE_OVERLAP_GEMM="0"),
        quick_planner(-100, (3,)),
        new_planner(folder),
    ):
        for operation in OPERATIONS:
            compare_with_plain(operation, 2048, "chunked")


@on(NCCL_2)
def test_a_hopper_gpu_can_be_made_to_plan_without_our_gemm(pool, tmp_path):
    pool.run(plan_without_our_gemm, str(tmp_path))


def lose_to_the_baseline(folder):
    with quick_planner(10**6), new_planner(folder) as planner:
        compare_with_plain(ALL_GATHER, 2048, "baseline")
        return planner.link.communicators._handle


@on(NCCL_2)
def test_no_communicator_stays_when_the_baseline_wins(pool, tmp_path):
    assert pool.run(lose_to_the_baseline, str(tmp_path)) == [None, None]


def run_out_of_memory_on_rank_1(folder):
    with quick_planner(-100), new_planner(folder):
        gc.collect()
        torch.cuda.empty_cache()
        if dist.get_rank() == 1:  # Enough for the calls, but not for measuring.
            most = torch.cuda.memory_reserved() + (180 << 20)
            torch.cuda.set_per_process_memory_fraction(most / torch.cuda.mem_get_info()[1])
        try:
            compare_with_plain(ALL_REDUCE, 2048, "baseline")
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


@on(NCCL_2)
def test_a_rank_without_memory_to_measure_gives_all_the_baseline(pool, tmp_path):
    pool.run(run_out_of_memory_on_rank_1, str(tmp_path))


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
    assert tilewave.stats()["overlap"] == {"signalled": 0, "chunked": 0, "baseline": 1, "plain": 0}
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


def come_after_the_peer_has_given_up(seconds):
    group = dist.new_group(timeout=timedelta(seconds=seconds))
    a, b = integers(1024, 64), integers(64, 64)
    tilewave.distributed.matmul_all_reduce(a, b, group, bands=4).cpu()
    time.sleep((seconds + 2) * dist.get_rank())

    def call_twice():  # NCCL may find the peer gone while the first call is enqueued.
        for _ in range(2):
            assert tilewave.distributed.matmul_all_reduce(a, b, group, bands=4).isnan().all()

    with pytest.raises(RuntimeError, match="the group has failed"):
        call_twice()


@on(NCCL_2)
def test_a_late_rank_gets_no_finite_result(pool):
    pool.run(come_after_the_peer_has_given_up, 6)


def abort_while_rank_0_waits():
    group = dist.new_group(timeout=timedelta(seconds=60))
    a, b = integers(1024, 64), integers(64, 64)
    tilewave.distributed.matmul_all_reduce(a, b, group, bands=4).cpu()
    if dist.get_rank() == 1:
        return
    start, timer = time.monotonic(), threading.Timer(0.5, group.abort)
    out = tilewave.distributed.matmul_all_reduce(a, b, group, bands=4)
    timer.start()
    assert out.isnan().all()
    timer.join()
    assert time.monotonic() - start < 20
    with pytest.raises(RuntimeError, match="it was aborted"):
        tilewave.distributed.matmul_all_reduce(a, b, group, bands=4)


@on(NCCL_2)
def test_aborting_the_process_group_ends_our_calls(pool):
    pool.run(abort_while_rank_0_waits)
