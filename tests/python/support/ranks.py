"""Sets of ranks that start once in a session, and run the functions that tests send them."""

import atexit
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tilewave
from tilewave.distributed import _paths

LOOPBACK = "127.0.0.1"
DIED = "died"

_TIMEOUT_SECONDS = 300  # Two ranks that run Inductor need over 120 on two busy cores.
_GRACE_SECONDS = 5  # For the other ranks, once one has failed.


def _environment(rank, folder):
    return {
        "TILEWAVE_CACHE_DIR": folder,
        "GLOO_SOCKET_IFNAME": "lo",
        # NCCL lets ranks share a GPU if it takes them for separate hosts, joined by sockets.
        "NCCL_HOSTID": f"tilewave-rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
    }


def _serve(pipe, backend, rank, size, port, folder, seconds):
    os.environ.update(_environment(rank, folder))
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(0)
    timeout = timedelta(seconds=seconds)
    store = dist.TCPStore(LOOPBACK, port, timeout=timeout)
    # With no backend named, as init_device_mesh leaves it, a GPU gets NCCL.
    named = None if (backend, size) == ("nccl", 2) else backend
    dist.init_process_group(named, store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            function, arguments = pipe.recv()
            torch.manual_seed(0)
            pipe.send((True, function(*arguments)))
        except EOFError:
            os._exit(0)
        except BaseException:  # pytest's failures are not Exceptions.
            pipe.send((False, traceback.format_exc()))


class Pool:
    """Starts on first use, and again after a rank has hung or died.

    NCCL ranks start with `variables` in their environment.
    """

    def __init__(self, backend, size, variables=(), seconds=_TIMEOUT_SECONDS):
        self.backend, self.size = backend, size
        self._variables, self._seconds = variables, seconds
        self._processes = []

    def _start(self):
        # Forked ranks share one import of torch, but CUDA does not survive every fork.
        context = multiprocessing.get_context("forkserver" if self.backend == "gloo" else "spawn")
        context.set_forkserver_preload(["tilewave.distributed", "torch._dynamo", "pytest"])
        self._folder = tempfile.TemporaryDirectory(prefix="tilewave-ranks-")
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            LOOPBACK, port, is_master=True, master_listen_fd=listener.detach()
        )
        self._pipes = []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (
                theirs,
                self.backend,
                rank,
                self.size,
                port,
                self._folder.name,
                self._seconds,
            )
            process = context.Process(target=_serve, args=arguments, daemon=True)
            with mock.patch.dict(os.environ, self._variables):
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        atexit.register(self.stop)

    def stop(self):
        if not self._processes:
            return
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._store = [], None
        self._folder.cleanup()

    def _collect(self, dying):
        replies = {}
        deadline = time.monotonic() + self._seconds
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in replies]:
            if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                break
            for pipe in ready:
                rank = self._pipes.index(pipe)
                try:
                    replies[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    replies[rank] = (rank == dying, DIED)
                if not replies[rank][0]:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return replies

    def run(self, function, *arguments, dying=None):
        """Each rank's result of a module-level function. Rank `dying` may exit instead."""
        if not self._processes or not all(process.is_alive() for process in self._processes):
            self.stop()
            self._start()
        replies = {}
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments))
            replies = self._collect(dying)
        finally:
            # Ranks that did not all end alike may be out of step.
            endings = {(passed, value == DIED) for passed, value in replies.values()}
            if len(replies) < self.size or endings not in ({(True, False)}, {(False, False)}):
                self.stop()
        outcomes = [replies.get(rank, (False, "gave no answer")) for rank in range(self.size)]
        failures = [f"rank {r}: {text}" for r, (passed, text) in enumerate(outcomes) if not passed]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return [value for _, value in outcomes]


GLOO_2, GLOO_4, NCCL_2, NCCL_4 = Pool("gloo", 2), Pool("gloo", 4), Pool("nccl", 2), Pool("nccl", 4)


def on(*pools):
    """Run a test with each of these as its `pool`."""
    marks = {"gloo": (), "nccl": pytest.mark.gpu}
    cases = [pytest.param(p, id=f"{p.backend}{p.size}", marks=marks[p.backend]) for p in pools]
    return pytest.mark.parametrize("pool", cases)


everywhere = on(GLOO_2, GLOO_4, NCCL_2, NCCL_4)


# The rest is for the ranks themselves.


def device():
    return "cuda" if "nccl" in dist.get_backend_config() else "cpu"


@contextmanager
def signalling(is_expected=True):
    """On NCCL, the block's fused calls must all take the signalling path."""
    if not is_expected or device() != "cuda":
        yield
        return
    before = tilewave.stats()["overlap"]
    yield
    after = tilewave.stats()["overlap"]
    assert {path for path in after if after[path] > before[path]} == {"signalled"}, (before, after)


@contextmanager
def fused_calls():
    """Lists the collective and the bands of each fused call in the block."""
    calls, run = [], _paths.run

    def spy(group, call):
        calls.append((call.collective, call.bands))
        return run(group, call)

    with mock.patch.object(_paths, "run", spy):
        yield calls
