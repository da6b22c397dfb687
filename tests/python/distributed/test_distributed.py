"""The four fused operations and their gradients, against one process that holds everything."""

from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import tilewave.distributed
from fused_cases import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    OPERATIONS,
    REDUCE_SCATTER,
    Case,
    check,
    on_device,
    reference,
)
from ranks import GLOO_2, GLOO_4, NCCL_2, NCCL_4, device, everywhere, fused_calls, on
from tilewave import FlopMeter

each_operation = pytest.mark.parametrize("operation", OPERATIONS)

# With the rows of one rank's share, which an all-reduce needs twice.
VARIANTS = {
    "planned": (128, {"bias": False}),
    "planned-ragged": (37, {"n": 21, "k": 13, "dtype": torch.float16, "transposed": "a"}),
    "4-bands": (512, {"bands": 4, "n": 64, "k": 32}),
    "3-bands-ragged": (389, {"bands": 3, "n": 37, "k": 19, "transposed": ""}),
    "3-bands-fp16": (400, {"bands": 3, "dtype": torch.float16, "transposed": "a b", "bias": False}),
    "too-few-rows": (3, {"bands": 40}),
    "fp32": (5, {"dtype": torch.float32, "bands": 3}),
}

SPLITS = {
    "uneven": ((389, 500, 401, 385), (420, 391, 387, 450), (399, 385, 512, 386), (390,) * 4),
    "some-empty": ((0, 400, 3, 0), (517, 1, 0, 130), (2, 0, 0, 0), (0, 260, 0, 9)),
    "one-sends-nothing": ((0, 0, 0, 0), (400, 5, 0, 2), (1, 2, 3, 4), (0, 0, 7, 0)),
    "one-receives-nothing": ((400, 0, 1, 2), (7, 0, 3, 0), (1, 0, 3, 4), (0, 0, 7, 0)),
    "all-empty": ((0,) * 4,) * 4,
}


def test_public_names():
    styles = {"ColwiseParallel", "RowwiseParallel", "PrepareModuleInput"}
    assert set(tilewave.distributed.__all__) == {*OPERATIONS, *styles}


@everywhere
@each_operation
@pytest.mark.parametrize("variant", VARIANTS)
def test_results_and_gradients(pool, operation, variant):
    rows, options = VARIANTS[variant]
    pool.run(check, Case(operation, (rows * 2 if operation == ALL_REDUCE else rows,), **options))


@everywhere
@each_operation
@pytest.mark.parametrize("bands", [None, 3])
def test_batches_of_sequences(pool, operation, bands):
    if operation in (REDUCE_SCATTER, ALL_GATHER):
        pool.run(check, Case(operation, (2, 389), dim=1, bands=bands))
    else:
        pool.run(check, Case(operation, (3, 263), bands=bands))


@on(GLOO_2, GLOO_4, NCCL_2)
@pytest.mark.parametrize("operation", [REDUCE_SCATTER, ALL_GATHER])
@pytest.mark.parametrize("dim", [0, -3, -2])
def test_any_dim_but_the_last(pool, operation, dim):
    pool.run(check, Case(operation, (3, 5, 26), dim=dim, bands=3))


@everywhere
@pytest.mark.parametrize("splits", SPLITS)
@pytest.mark.parametrize("bands", [None, 3])
def test_splits(pool, splits, bands):
    pool.run(check, Case(ALL_TO_ALL, splits=SPLITS[splits], bands=bands))


@everywhere
def test_splits_count_along_dim_0(pool):
    splits = ((2, 3, 0, 1), (1, 4, 2, 2), (0, 0, 5, 1), (3, 1, 1, 0))
    pool.run(check, Case(ALL_TO_ALL, (0, 131), splits=splits, bands=3))


@on(GLOO_2, GLOO_4, NCCL_2)
@each_operation
def test_empty_inputs(pool, operation):
    dim = int(operation in (REDUCE_SCATTER, ALL_GATHER))
    for sizes in ({"rows": (0,)}, {"rows": (0, 3), "dim": dim}, {"n": 0}, {"k": 0}):
        pool.run(check, Case(operation, bands=3, **sizes))


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten.mm.default or op.namespace == "tilewave"
        return op(*args, **(kwargs or {}))


def products_of_backward(case):
    check(case)
    tensors = on_device(case, reference(case, dist.get_rank(), dist.get_world_size())[0])
    out = getattr(tilewave.distributed, case.operation)(**tensors, **case.options(0, 0))
    with Products() as products:
        out.sum().backward()
    return products.count


@on(GLOO_2)
@each_operation
def test_only_the_needed_gradients_are_computed(pool, operation):
    dim = int(operation in (REDUCE_SCATTER, ALL_GATHER))
    for count in (1, 2, 3):
        for needs in combinations(("a", "b", "bias"), count):
            case = Case(operation, (2, 3), dim=dim, needs=needs)
            assert pool.run(products_of_backward, case) == [len({"a", "b"} & {*needs})] * 2
    pool.run(check, Case(operation, needs=()))


def calls_of(case):
    with fused_calls() as calls:
        check(case)
    return calls


@on(GLOO_2)
@pytest.mark.parametrize(
    ("operation", "collectives"),
    [
        (ALL_REDUCE, ["all_reduce"]),
        (REDUCE_SCATTER, ["reduce_scatter", "all_gather"]),
        (ALL_GATHER, ["all_gather"]),
        (ALL_TO_ALL, ["all_to_all"]),
    ],
)
def test_backward_passes_are_fused_with_the_same_bands(pool, operation, collectives):
    assert pool.run(calls_of, Case(operation, bands=3)) == [[(c, 3) for c in collectives]] * 2


@on(GLOO_2)
def test_with_a_frozen_weight_the_gathers_backward_is_fused(pool):
    calls = pool.run(calls_of, Case(ALL_GATHER, bands=3, needs=("a",)))
    assert calls == [[("all_gather", 3), ("reduce_scatter", 3)]] * 2


class Sequence(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.mm.default or op.namespace != "aten":
            self.names.append(op.__name__.partition(".")[0])
        return op(*args, **(kwargs or {}))


def sequence_of_backward():
    a, b = (torch.ones(4, 4, requires_grad=True) for _ in range(2))
    out = tilewave.distributed.all_gather_matmul(a, b)
    with Sequence() as sequence:
        out.sum().backward()
    return sequence.names


@on(GLOO_2)
def test_the_gathers_backward_has_one_collective_under_each_product(pool):
    """One of ours beside one of the process group's would compete for SMs, in no fixed order."""
    expected = ["all_gather_into_tensor", "mm", "wait_tensor"]
    expected += ["reduce_scatter_tensor", "mm", "wait_tensor"]
    assert pool.run(sequence_of_backward) == [expected] * 2


def starts_and_waits(operation):
    """Each start and each wait in order, and the count of chunked calls."""
    started = []
    name = {
        ALL_REDUCE: "all_reduce",
        REDUCE_SCATTER: "reduce_scatter_tensor",
        ALL_GATHER: "all_gather_into_tensor",
        ALL_TO_ALL: "all_to_all_single",
    }[operation]
    start = getattr(dist, name)

    def spy(*arguments, **options):
        work = start(*arguments, **options)
        started.append("start")
        return SimpleNamespace(wait=lambda: started.append("wait") or work.wait())

    tilewave.stats(reset=True)
    with mock.patch.object(dist, name, spy):
        check(Case(operation, (1024,), dtype=torch.float32, bands=4, needs=()))
    return started, tilewave.stats()["overlap"]["chunked"]


@on(GLOO_2, NCCL_2)
@each_operation
def test_without_our_gemm_every_band_starts_before_any_is_awaited(pool, operation):
    assert pool.run(starts_and_waits, operation) == [(["start"] * 4 + ["wait"] * 4, 1)] * 2


def splits_of_an_even_all_to_all():
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        check(Case(ALL_TO_ALL, (6,), needs=()))
    return spy.call_args.args[2:]


@on(GLOO_2)
def test_an_even_all_to_all_gives_pytorch_its_sizes(pool):
    """Its path for no sizes fails on a communicator that does not block."""
    assert pool.run(splits_of_an_even_all_to_all) == [([6, 6], [6, 6])] * 2


def check_in_place_change(case):
    def function(**arguments):
        return getattr(tilewave.distributed, case.operation)(**arguments).neg_().neg_()

    check(case, function=function)


@on(GLOO_2)
@each_operation
def test_the_result_can_be_changed_in_place(pool, operation):
    pool.run(check_in_place_change, Case(operation, (2, 3)))


def check_autocast(case, dtype, out_dtype):
    function = torch.autocast(device(), dtype)(getattr(tilewave.distributed, case.operation))
    check(case, function=function, out_dtype=out_dtype)


@on(GLOO_2, NCCL_2)
@each_operation
def test_autocast(pool, operation):
    case = Case(operation, (389,), dtype=torch.float32, bands=3)
    pool.run(check_autocast, case, torch.bfloat16, torch.bfloat16)
    pool.run(check_autocast, case, torch.float16, torch.float16)
    pool.run(check_autocast, replace(case, dtype=torch.float64), torch.float16, torch.float64)


def check_subgroups():
    # Interleaved, so that a rank's number in its group is not its number in the world.
    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("tp", "dp"))["tp"]
    for operation in OPERATIONS:
        check(Case(operation, (389,), bands=3), mesh)
        check(Case(operation, (389,), bands=3), mesh.get_group())


@on(GLOO_4, NCCL_4)
def test_subgroups_and_meshes(pool):
    pool.run(check_subgroups)


def check_alone():
    group, _ = dist.new_subgroups(1)
    for operation in OPERATIONS:
        check(Case(operation), group)


@on(GLOO_2)
def test_a_group_of_one(pool):
    pool.run(check_alone)


def check_graph_replay(case):
    operands, _, expected = reference(case, dist.get_rank(), dist.get_world_size())
    tensors = on_device(case, operands)
    function = getattr(tilewave.distributed, case.operation)
    function(**tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        out = function(**tensors)
    tensors["a"].neg_()
    graph.replay()
    torch.testing.assert_close(out.cpu().double(), -expected["out"], rtol=0, atol=0)


@on(NCCL_2)
@each_operation
def test_cuda_graphs(pool, operation):
    pool.run(check_graph_replay, Case(operation, (128,), bias=False, needs=()))


def metered(operation):
    a, b = torch.ones(4, 3, requires_grad=True), torch.ones(3, 5, requires_grad=True)
    with FlopMeter() as meter:
        getattr(tilewave.distributed, operation)(a, b).sum().backward()
    return meter.total(), meter.to_dict()["uncounted"]


@on(GLOO_2)
@each_operation
def test_the_meter_counts_this_ranks_products(pool, operation):
    rows = 8 if operation == ALL_GATHER else 4
    assert pool.run(metered, operation) == [(3 * 2 * rows * 3 * 5, {})] * 2
