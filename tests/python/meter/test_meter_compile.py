"""The meter around compiled code and CUDA graphs."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from metering import PRODUCT, ROWS, WIDTH, batch, notes, product, split, stack_of_linears
from tilewave import FlopMeter

pytestmark = pytest.mark.usefixtures("fresh_compiler")

CAUSAL_ATTENTION = 4 * WIDTH * ROWS * (ROWS + 1) // 2


class Block(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.before, self.after = stack_of_linears(1), stack_of_linears(1)
        self.checkpointed = checkpointed

    def inner(self, x):
        x = self.before(x)[None, None]
        return self.after(scaled_dot_product_attention(x, x, x, is_causal=True)[0, 0])

    def forward(self, x):
        return (
            checkpoint(self.inner, x, use_reentrant=False) if self.checkpointed else self.inner(x)
        )


def train(model, steps, device="cpu", **options):
    with FlopMeter(model, **options) as meter:
        for _ in range(steps):
            model(batch(device)).sum().backward()
            model.zero_grad()
            meter.step()
    return meter


@pytest.mark.parametrize(
    ("backend", "checkpointed"), [("aot_eager", False), ("aot_eager", True), ("inductor", True)]
)
def test_compiled_steps_count_as_eager_ones(backend, checkpointed):
    model = Block(checkpointed)
    eager = train(model, 1)
    compiled = train(torch.compile(model, backend=backend, fullgraph=True), 3)
    forward = 2 * PRODUCT + CAUSAL_ATTENTION
    assert split(compiled, "phase") == split(eager, "phase")
    assert split(compiled, "phase").get("recompute", 0) == (forward if checkpointed else 0)
    assert compiled.total() == 3 * 3 * forward
    assert (compiled.to_dict()["steps"], compiled.to_dict()["warm_up_steps"]) == (2, 1)
    assert "Compiled code ran" in notes(compiled)
    assert "Compiled code ran" not in notes(train(model, 1))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_recomputation_with_frozen_weights_is_told_in_compiled_code(backend):
    model = Block(checkpointed=True).requires_grad_(False)
    compiled = train(torch.compile(model, backend=backend, fullgraph=True), 2)
    assert split(compiled, "phase", "useful") == split(train(model, 1), "phase", "useful")


def test_the_compilation_of_either_pass_makes_a_step_a_warm_up():
    model = torch.compile(stack_of_linears(1), backend="aot_eager")
    with FlopMeter() as meter:
        for _ in range(2):
            out = model(batch())
            meter.step()
            out.sum().backward()
            meter.step()
    assert meter.to_dict()["warm_up_steps"] == 2


def test_a_meter_causes_no_compilation_and_no_graph_break():
    compiler = CompileCounterWithBackend("aot_eager")
    model = torch.compile(Block(), backend=compiler, fullgraph=True)
    train(model, 1)
    model(batch()).sum().backward()
    meter = train(model, 2)
    assert compiler.frame_count == 1
    assert (meter.to_dict()["steps"], meter.to_dict()["warm_up_steps"]) == (2, 0)
    assert "Compiled code ran" in notes(meter)


def test_compiled_inference_is_reported_too():
    compiled = torch.compile(lambda x: x @ x.T)
    with torch.no_grad():
        compiled(torch.ones(ROWS, WIDTH))
        with FlopMeter() as meter:
            compiled(torch.ones(ROWS, WIDTH))
    assert meter.total() == 2 * ROWS * ROWS * WIDTH
    assert "Compiled code ran" in notes(meter)


def test_blocks_that_are_compiled_one_by_one_keep_their_names():
    model = nn.Sequential(Block(), Block())
    for block in model:
        block.compile(backend="aot_eager")
    useful = split(train(model, 2), "module", "useful")
    each = 3 * (2 * PRODUCT + CAUSAL_ATTENTION)
    assert useful == {"": 2 * each, "0": each, "1": each}


def test_a_whole_step_can_be_compiled_with_its_optimizer_and_its_step():
    model = stack_of_linears(2)
    optimizer = torch.optim.SGD(model.parameters())

    @torch.compile(backend="aot_eager")
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        meter.step()

    with FlopMeter(model) as meter:
        for _ in range(4):
            step(batch())
    assert meter.total() == 4 * 6 * PRODUCT
    assert meter.to_dict()["per_step"]["useful"] == 6 * PRODUCT


def test_a_compiled_optimizer_stays_one_graph():
    weight = nn.Parameter(torch.ones(WIDTH, WIDTH))
    weight.grad = torch.ones_like(weight)
    muon, compiler = torch.optim.Muon([weight], ns_steps=1), CompileCounterWithBackend("eager")
    step = torch.compile(lambda: muon.step(), backend=compiler, fullgraph=True)
    step()
    step()
    compilations = compiler.frame_count
    with FlopMeter() as meter:
        step()
    assert (compiler.frame_count, meter.total("executed")) == (compilations, 3 * 2 * WIDTH**3)


def test_a_replay_adds_its_capture_or_is_listed(monkeypatch):
    class Native:
        capture_begin = capture_end = replay = lambda *args, **kwargs: None

    class Graph(Native):
        def replay(self):
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    known, unknown = Graph(), Graph()
    bound_earlier = [known.replay, unknown.replay]
    with FlopMeter() as meter:
        known.capture_begin(pool=None)
        product()  # The CPU does its work at once, and a replay does not repeat it.
        known.capture_end()
        for replay in (*bound_earlier, unknown.replay):
            replay()
            meter.step()
    assert (meter.to_dict()["steps"], meter.to_dict()["warm_up_steps"]) == (2, 1)
    assert (meter.total(), meter.to_dict()["unknown_replays"]) == (PRODUCT, 2)
    assert "2 replays of a CUDA graph captured outside any meter" in notes(meter)


def captured_step(model):
    x, graph, stream = batch("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(x).sum().backward()
    with torch.cuda.graph(graph, stream=stream):
        model(x).sum().backward()
    return graph, x


@pytest.mark.gpu
def test_a_cuda_graph_counts_at_each_replay_and_not_at_its_capture():
    models = [stack_of_linears(1, "cuda") for _ in range(2)]
    earlier, _earlier_input = captured_step(models[0])
    with FlopMeter() as meter:
        graph, _input = captured_step(models[1])
        assert meter.total() == 3 * PRODUCT  # The run before the capture.
        for _ in range(5):
            graph.replay()
        earlier.replay()
    assert (meter.total(), meter.to_dict()["unknown_replays"]) == (6 * 3 * PRODUCT, 1)


@pytest.mark.gpu
def test_reduce_overhead_counts_every_step():
    model = torch.compile(nn.Linear(256, 256, device="cuda"), mode="reduce-overhead")
    x = torch.randn(256, 256, device="cuda")
    with FlopMeter() as meter:
        for _ in range(6):
            model(x).sum().backward()
            model.zero_grad()
            meter.step()
    assert meter.total() == 6 * 2 * 2 * 256**3
    assert meter.to_dict()["unknown_replays"] == 0
