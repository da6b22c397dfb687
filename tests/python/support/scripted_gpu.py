"""A stand-in for the benchmarks' instruments, and a workload that the CPU can run."""

import json
from dataclasses import asdict
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tilewave import _device
from tilewave.bench import gpu, kernels
from tilewave.bench.attention import command
from tilewave.bench.attention.throughput import measure_throughput
from tilewave.bench.contenders import Contender, bind_sdpa
from tilewave.bench.gpu import Sample
from tilewave.bench.workloads import DIRECTIONS, Workload
from tilewave.cli import build_parser, main

CPU = torch.device("cpu")
SMALL = Workload(
    name="small", batch=2, heads=4, kv_heads=2, q_len=33, kv_len=33, head_dim=16, causal=True
)
SMALL_LINE = "attention --q-len 33 --heads 2 --head-dim 16"


class ScriptedGpu:
    """Runs calls on the CPU. Time passes only when a scripted contender says so."""

    device = CPU

    def __init__(self):
        self.now = 0.0

    def install(self, monkeypatch, peers=None, **contenders):
        """Has the commands run on this device, with stand-ins for the peers and for ours."""
        pretend_hopper(monkeypatch)
        for module in (command, kernels):
            monkeypatch.setattr(module, "Gpu", lambda: self)
        if peers is not None:
            monkeypatch.setattr(command, "find_peers", lambda: (peers, {"a peer": "absent"}))
        for name, contender in ({"TILEWAVE": self.contender("tilewave")} | contenders).items():
            monkeypatch.setattr(command, name, contender)
        return self

    def contender(self, name, seconds=1e-3, function=sdpa):
        """`seconds` is a forward call's time, or gives it from the length."""

        def scripted(q, k, v, **options):
            self.now += seconds(q.shape[2]) if callable(seconds) else seconds
            return function(q, k, v, **options)

        return Contender(name, partial(bind_sdpa, scripted))

    def failing(self, name, error):
        return self.contender(name, function=raising(error))

    def results(self, workload, *contenders):
        return measure_throughput([workload], torch.bfloat16, contenders, self)[0]["results"]

    def wall_seconds(self, call):
        start = self.now
        call()
        return (self.now - start) or 1.0  # A backward pass alone takes a second.

    def device_times(self, call, count, _head_start_seconds=0.01):
        return [Sample(self.wall_seconds(call), host_was_ahead=True)] * count

    def peak_bytes(self, call):
        return sum(gradient.nbytes for gradient in call())

    def rest(self, seconds):
        self.now += seconds

    def warm_allocator(self, size_bytes):
        pass


def pretend_hopper(monkeypatch):
    monkeypatch.setattr(_device, "why_no_kernels", lambda: None)
    monkeypatch.setattr(gpu, "describe", lambda _on_gpu: {"gpu": "Scripted [card]", "torch": "2"})


def bench(capsys, line, status=0):
    """The report and the tables of `tilewave bench LINE`."""
    assert main(["bench", *line.split(), "--json"]) == status
    out, tables = capsys.readouterr()
    return json.loads(out), tables


def refused(reason):
    return {"status": "refused", "reason": reason}


def timed_row(workload, **contenders):
    """A row as it is measured, from each contender's forward and backward ms, or None."""

    def result(times):
        return {"status": "ok"} | {
            direction: {"ms": ms, "tflops": workload.flops(direction) / ms / 1e9}
            for direction, ms in zip(DIRECTIONS, times, strict=True)
        }

    results = {name: result(times) if times else refused("") for name, times in contenders.items()}
    return asdict(workload) | {"results": results}


def doubled(*qkv, **options):
    return 2 * sdpa(*qkv, **options)


def faulting(is_fatal):
    """Attention that loses the device where `is_fatal(q, options)`."""

    def function(q, k, v, **options):
        if is_fatal(q, options):
            raise torch.AcceleratorError("illegal address")
        return sdpa(q, k, v, **options)

    return function


def raising(error):
    def function(*_tensors, **_options):
        raise error

    return function


def select(*flags):
    return command.select_workloads(build_parser().parse_args(["bench", "attention", *flags]))
