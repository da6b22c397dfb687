"""A stand-in for the attention benchmark's instruments, and a workload that the CPU can run."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tilewave.bench.attention import command
from tilewave.bench.contenders import Contender, bind_sdpa
from tilewave.bench.gpu import Sample
from tilewave.bench.workloads import Workload
from tilewave.cli import build_parser

CPU = torch.device("cpu")
SMALL = Workload(
    name="small", batch=2, heads=4, kv_heads=2, q_len=33, kv_len=33, head_dim=16, causal=True
)
SMALL_FLAGS = ["bench", "attention", "--q-len", "33", "--heads", "2", "--head-dim", "16"]


class ScriptedGpu:
    """Runs calls on the CPU. Time passes only when a scripted contender says so."""

    device = CPU

    def __init__(self):
        self.now = 0.0

    def contender(self, name, seconds=lambda _length: 1e-3, function=sdpa):
        def scripted(q, k, v, **options):
            self.now += seconds(q.shape[2])
            return function(q, k, v, **options)

        return Contender(name, partial(bind_sdpa, scripted))

    def wall_seconds(self, call):
        start = self.now
        call()
        return (self.now - start) or 1.0  # A backward pass alone takes a second.

    def device_times(self, call, count, _head_start_seconds=0.01):
        return [Sample(self.wall_seconds(call), host_was_ahead=True)] * count

    def peak_bytes(self, call):
        return sum(gradient.nbytes for gradient in call())

    def describe(self):
        return {"gpu": "Scripted [card]", "torch": "2"}

    def rest(self, seconds):
        self.now += seconds

    def warm_allocator(self, size_bytes):
        pass


def raising(error):
    def function(*_tensors, **_options):
        raise error

    return function


def select(*flags):
    return command.select_workloads(build_parser().parse_args(["bench", "attention", *flags]))
