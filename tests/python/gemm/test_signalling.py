"""Real overlap on one GPU: NCCL sends each band to host memory while the product goes on."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import tilewave
from memory import peak_bytes
from tilewave.bench.products.host_link import HostLink
from tilewave.distributed._call import Call
from tilewave.distributed._group import group_named
from tilewave.distributed._model import Plan

pytestmark = pytest.mark.gpu


@contextmanager
def host_link():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield HostLink(group_named(dist.group.WORLD.group_name), torch.device("cuda", 0))
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def link():
    with host_link() as link:
        yield link


def fresh_call(m, n, k):
    a, b = (torch.randint(-3, 4, size, device="cuda").bfloat16() for size in [(m, k), (n, k)])
    return Call("all_to_all", a, b.T, None, 1, None, None, None, False)


def wrong_calls(link, count, disturb=lambda: None):
    """Bands are small and a tile is slow, so NCCL is waiting whenever a band ends."""
    plan = Plan(4, (128, 384, 400, 1024, 1536, 2048))
    arrived = torch.empty(2048, 1024, dtype=torch.bfloat16, device="cuda")
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(count):
        call = fresh_call(2048, 1024, 8192)
        disturb()
        arrived.copy_(link.signalled(call, plan).out, non_blocking=True)
        wrong += (arrived != tilewave.gemm(call.a, call.b)).any()
    assert torch.equal(
        tilewave.gemm(call.a, call.b), (call.a.double() @ call.b.double()).bfloat16()
    )
    return wrong.item()


@pytest.mark.parametrize("has_late_stores", [False, True])
def test_a_thousand_calls_on_fresh_data(link, monkeypatch, has_late_stores):
    if has_late_stores:
        monkeypatch.setenv("TILEWAVE_LATE_STORES", "1")
    assert wrong_calls(link, 1000) == 0


def test_beside_foreign_kernels_that_hold_sms(link):
    other, foreign = torch.cuda.Stream(), fresh_call(2048, 2048, 16384)
    torch.cuda.synchronize()

    def disturb():
        with torch.cuda.stream(other):
            tilewave.gemm(foreign.a, foreign.b, free_sms=100)

    assert wrong_calls(link, 100, disturb) == 0
    torch.cuda.synchronize()


def test_calls_from_several_streams_take_turns(link):
    calls = [fresh_call(1024, 2048, 4096) for _ in range(6)]
    torch.cuda.synchronize()
    sinks = [torch.empty(1024, 2048, dtype=torch.bfloat16, pin_memory=True) for _ in calls]
    for call, sink in zip(calls, sinks, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            link._run(call, Plan(4, (256, 512, 1024)), sink)
    torch.cuda.synchronize()
    assert all(
        torch.equal(s.cuda(), tilewave.gemm(c.a, c.b)) for c, s in zip(calls, sinks, strict=True)
    )


def test_staging_is_one_product_and_is_reused(link):
    call, plan = fresh_call(2048, 4096, 256), Plan(4, (512, 2048))
    link.signalled(call, plan)

    def run():
        reserved = torch.cuda.memory_reserved()
        for _ in range(20):
            link.signalled(call, plan)
        torch.cuda.synchronize()
        assert torch.cuda.memory_reserved() == reserved

    assert peak_bytes(run) == 2048 * 4096 * 2


def test_a_call_does_not_wait_for_the_device(link):
    call, plan = fresh_call(2048, 1024, 256), Plan(4, (512, 2048))
    link.signalled(call, plan)
    torch.cuda._sleep(200_000_000)
    link.signalled(call, plan)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_a_bad_plan_is_refused_and_the_link_goes_on(link):
    with pytest.raises(ValueError, match="bands end at row 512, but must end at 1024"):
        link.signalled(fresh_call(1024, 256, 64), Plan(4, (512,)))
    assert wrong_calls(link, 2) == 0


def test_a_cold_process_whose_streams_share_one_queue():
    environment = {**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["0 wrong"]), done.stderr


if __name__ == "__main__":
    with host_link() as cold:
        print(wrong_calls(cold, 100), "wrong")
