"""Sequence parallelism at a length that the ranks do not divide: right, or an error on all."""

import copy
import re
import warnings
from dataclasses import dataclass, replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from ranks import GLOO_2, GLOO_4, NCCL_2, device, on
from tilewave.distributed import ColwiseParallel, RowwiseParallel
from tilewave.distributed._group import Group

WIDTH = 8


class OwnForward(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@dataclass(frozen=True)
class Setup:
    """The named layers in turn. Each takes and gives a rank's tokens, unless its plan says not."""

    layers: str
    is_local: bool = True
    batch: int = 2
    backend: str | None = None


def layers_and_plans(is_local):
    tokens = Shard(1)
    scatter = {"output_layouts": tokens, "use_local_output": is_local}
    whole = {"input_layouts": Replicate(), **scatter}
    return {
        "embed": (nn.Embedding(16, WIDTH), RowwiseParallel(**whole)),
        "scatter": (nn.Linear(WIDTH, WIDTH), RowwiseParallel(**whole)),
        "norm": (nn.LayerNorm(WIDTH), SequenceParallel()),
        "up": (nn.Linear(WIDTH, 16), ColwiseParallel(input_layouts=tokens)),
        "up_by_default": (nn.Linear(WIDTH, 16), ColwiseParallel()),
        "up_unfused": (OwnForward(WIDTH, 16), ColwiseParallel(input_layouts=tokens)),
        "down": (nn.Linear(16, WIDTH), RowwiseParallel(**scatter)),
        "column": (nn.Linear(WIDTH, WIDTH), ColwiseParallel(input_layouts=tokens, **scatter)),
        "row": (nn.Linear(WIDTH, WIDTH), RowwiseParallel(input_layouts=tokens, **scatter)),
        "look_up": (nn.Embedding(16, WIDTH), RowwiseParallel(input_layouts=tokens, **scatter)),
    }


class Layers(nn.ModuleDict):
    def forward(self, x):
        for layer in self.values():
            x = layer(x)
        return x


class Run:
    """A model on a new group, which has compared no length yet, and its copy on one rank."""

    def __init__(self, setup):
        self.setup, names = setup, setup.layers.split()
        group = dist.new_group()
        # PyTorch's caches would give some ranks an earlier mesh that compares equal, and its group.
        self.mesh = DeviceMesh.from_group(group, device(), mesh_dim_names=(group.group_name,))
        known = layers_and_plans(setup.is_local)
        self.model = Layers({name: known[name][0] for name in names}).to(device(), torch.float64)
        self.whole_model = copy.deepcopy(self.model)
        plan = {name: known[name][1] for name in names}
        parallelize_module(self.model, self.mesh, plan, src_data_rank=None)
        if setup.backend:
            torch.compiler.reset()
            torch._inductor.config.compile_threads = 1
            self.model.compile(backend=setup.backend, fullgraph=True)

    def shard(self, whole):
        shards = distribute_tensor(whole.detach(), self.mesh, [Shard(1)], src_data_rank=None)
        return shards.to_local().clone() if self.setup.is_local else shards

    def step(self, length):
        """Checks the output and all gradients."""
        first, shape = self.setup.layers.split()[0], (self.setup.batch, length)
        whole, grad = torch.randn(2, *shape, WIDTH, dtype=torch.float64).to(device())
        if first in ("embed", "look_up"):
            whole = torch.randint(16, shape).to(device())
        x = whole.clone() if first in ("embed", "scatter") else self.shard(whole)
        for tensor in (whole, x):
            tensor.requires_grad_(tensor.is_floating_point())
        out, expected = self.model(x), self.whole_model(whole)
        out.backward(self.shard(grad))
        expected.backward(grad)
        pairs = [(out, self.shard(expected))]
        if x.requires_grad:
            pairs.append((x.grad, whole.grad if first == "scatter" else self.shard(whole.grad)))
        for ours, theirs in zip(
            self.model.parameters(), self.whole_model.parameters(), strict=True
        ):
            pairs.append((ours.grad, theirs.grad))
        for pair in pairs:
            torch.testing.assert_close(
                *(t.full_tensor() if isinstance(t, DTensor) else t for t in pair)
            )


def train(setup, lengths):
    run = Run(setup)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in lengths:
            run.step(length)
    return [str(w.message) for w in caught if str(w.message).startswith("tilewave")]


def refuse(setup, earlier, length):
    run = Run(setup)
    for good in earlier:
        run.step(good)
    with warnings.catch_warnings(), pytest.raises(ValueError, match="every rank") as error:  # noqa: PT012
        warnings.simplefilter("ignore")
        run.step(length)
    run.step(4 * dist.get_world_size())  # The group is still usable.
    return str(error.value)


def assert_names_the_cause(message, length, ranks):
    cause = rf"dim 1 \({length}\) is not a multiple of the number of ranks \({ranks}\)"
    assert re.search(rf"{cause}.* Pad the length to a multiple of {ranks}, or .*DTensors", message)


WITH_DTENSORS = ["up down", "up_by_default down", "up_unfused down", "embed norm up down"]
WITH_DTENSORS += ["column", "row", "look_up"]


@on(GLOO_2, GLOO_4)
@pytest.mark.parametrize("layers", WITH_DTENSORS)
@pytest.mark.parametrize("batch", [1, 2])
def test_dtensors_of_any_length_are_right(pool, layers, batch):
    setup = Setup(layers, is_local=False, batch=batch)
    assert pool.run(train, setup, (511, 8, 5, 1)) == [[]] * pool.size


@on(GLOO_2)
@pytest.mark.parametrize("layers", ["up down", "up_unfused down"])
def test_compiled_dtensors_of_any_length_are_right(pool, layers):
    setup = Setup(layers, is_local=False, backend="aot_eager")
    assert pool.run(train, setup, (511, 8, 7, 9)) == [[], []]


@on(GLOO_2)
@pytest.mark.parametrize("layers", ["up down", "up_unfused down"])
@pytest.mark.parametrize("lengths", [(511, 512), (512, 511, 512)], ids=str)
def test_compiled_code_tells_apart_lengths_that_give_a_rank_the_same_shard(pool, layers, lengths):
    setup = Setup(layers, is_local=False, backend="aot_eager")
    assert pool.run(train, setup, lengths) == [[], []]


@on(GLOO_2)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_unequal_outputs_are_right_and_get_one_warning(pool, backend):
    for (message,) in pool.run(train, Setup("scatter", backend=backend), (511, 8, 7)):
        assert_names_the_cause(message, 511, 2)


@on(GLOO_2, GLOO_4)
@pytest.mark.parametrize("layers", ["up down", "up_unfused down", "norm up down", "row", "look_up"])
@pytest.mark.parametrize(("batch", "length"), [(1, 511), (2, 511), (2, 1)])
def test_unequal_inputs_are_refused(pool, layers, batch, length):
    for message in pool.run(refuse, Setup(layers, batch=batch), (), length):
        assert_names_the_cause(message, length, pool.size)


SCATTERED = ["scatter up down", "embed norm up down", "scatter up_unfused down", "embed row"]


@on(GLOO_2, GLOO_4)
@pytest.mark.parametrize("layers", SCATTERED)
@pytest.mark.parametrize("earlier", [(), (512,), (512, 508)], ids=str)
def test_unequal_outputs_are_refused_when_gathered_whatever_came_before(pool, layers, earlier):
    length = 511 if pool.size == 4 or len(earlier) < 2 else 509
    earlier = (510, 508) if length == 509 else earlier  # Each rank has met its own length.
    for message in pool.run(refuse, Setup(layers), earlier, length):
        assert_names_the_cause(message, length, pool.size)


@on(GLOO_2)
@pytest.mark.parametrize(
    ("layers", "earlier", "backend"),
    [
        ("up down", (), "aot_eager"),
        ("up_unfused down", (), "aot_eager"),
        ("embed norm up down", (512, 510), "aot_eager"),
        ("scatter up_unfused down", (512,), "aot_eager"),
    ],
    ids=str,
)
def test_compiled_code_refuses_alike(pool, layers, earlier, backend):
    for message in pool.run(refuse, Setup(layers, backend=backend), earlier, 511):
        assert_names_the_cause(message, 511, 2)


@on(NCCL_2)
def test_over_nccl(pool):
    setup = Setup("scatter up down")
    assert pool.run(train, replace(setup, is_local=False), (511,)) == [[], []]
    for message in pool.run(refuse, setup, (512,), 511):
        assert_names_the_cause(message, 511, 2)


def count_exchanges(setup):
    run = Run(setup)
    run.step(8)
    with mock.patch.object(Group, "exchange", autospec=True, side_effect=Group.exchange) as spy:
        run.step(8)
    return spy.call_count


@on(GLOO_2)
@pytest.mark.parametrize("layers", SCATTERED)
def test_a_good_length_is_compared_only_once(pool, layers):
    assert pool.run(count_exchanges, Setup(layers)) == [0, 0]


def wait_alone():
    """At 511 tokens after 512, rank 0 sees nothing new. Here it is spared its collective."""
    run = Run(Setup("up down"))
    run.step(512)
    _set_pg_timeout(timedelta(seconds=1), run.mesh.get_group())
    said = []
    if dist.get_rank() == 1:
        with (
            mock.patch("tilewave.distributed._lengths._PATIENCE_SECONDS", 0.1),
            pytest.warns(RuntimeWarning, match="still waiting") as caught,
            pytest.raises(RuntimeError, match="waited 1 s for rank 0") as error,
        ):
            run.step(511)
        said = [str(caught[0].message), str(error.value)]
    dist.barrier()
    return said


@on(GLOO_2)
def test_a_rank_that_alone_has_a_new_length_says_so_while_it_waits(pool):
    _, (warning, error) = pool.run(wait_alone)
    for message in (warning, error):
        assert re.search(r"new length to gather \(255\).* ranks \(2\).* Pad the length", message)
