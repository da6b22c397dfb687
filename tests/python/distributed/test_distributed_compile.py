"""The fused operations under torch.compile: whole graphs, with symbolic sizes."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

import tilewave.distributed
from fused_cases import (
    ALL_GATHER,
    ALL_TO_ALL,
    OPERATIONS,
    REDUCE_SCATTER,
    Case,
    check,
    small_integers,
)
from ranks import GLOO_2, NCCL_2, device, on
from tilewave.distributed import matmul_all_to_all, matmul_reduce_scatter


def count_compilations(cases, group_is_given=False):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    function = getattr(tilewave.distributed, cases[0].operation)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for case in cases:
        check(case, dist.group.WORLD if group_is_given else None, compiled)
    return counter.frame_count


@on(GLOO_2)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_one_graph_serves_all_rows(pool, operation):
    dim = int(operation in (REDUCE_SCATTER, ALL_GATHER))
    cases = [Case(operation, (3, rows), dim=dim, bands=3) for rows in (5, 9, 130)]
    assert pool.run(count_compilations, cases, True) == [1, 1]


@on(GLOO_2, NCCL_2)
def test_bands_of_a_compiled_call(pool):
    cases = [Case(REDUCE_SCATTER, (rows,), bands=3) for rows in (389, 512)]
    assert pool.run(count_compilations, cases) == [1, 1]


@on(GLOO_2)
def test_one_graph_serves_all_splits(pool):
    cases = [Case(ALL_TO_ALL, splits=s) for s in (((2, 3), (4, 7)), ((9, 5), (8, 2)))]
    assert pool.run(count_compilations, cases) == [1, 1]


def check_numpy_integers(operation, is_compiled):
    torch.compiler.reset()
    function = getattr(tilewave.distributed, operation)
    if is_compiled:
        function = torch.compile(function, backend="aot_eager")

    def boxed(value):
        if isinstance(value, (list, tuple)):
            return [boxed(size) for size in value]
        return np.int64(value) if isinstance(value, int) else value

    def call(*tensors, **options):
        return function(*tensors, **{name: boxed(value) for name, value in options.items()})

    splits = ((2, 3), (4, 7)) if operation == ALL_TO_ALL else None
    check(Case(operation, bands=2, splits=splits), function=call)


@on(GLOO_2)
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_numpy_integers_count_as_ints(pool, operation, is_compiled):
    pool.run(check_numpy_integers, operation, is_compiled)


def check_splits_from_tensors():
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def compiled(a, b, bias, sizes):
        received, sent = sizes.tolist()
        return matmul_all_to_all(
            a, b, bias=bias, output_split_sizes=received, input_split_sizes=sent
        )

    def function(a, b, bias, output_split_sizes, input_split_sizes, **_):
        return compiled(a, b, bias, torch.tensor([output_split_sizes, input_split_sizes]))

    check(Case(ALL_TO_ALL, splits=((2, 3), (4, 7))), function=function)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(Case(ALL_TO_ALL, splits=((0, 5), (0, 6))), function=function)


@on(GLOO_2)
def test_splits_that_are_read_from_a_tensor(pool):
    pool.run(check_splits_from_tensors)


def check_autocast():
    torch.compiler.reset()
    compiled = torch.compile(matmul_reduce_scatter, backend="aot_eager", fullgraph=True)
    function = torch.autocast("cpu", torch.float16)(compiled)
    check(Case(REDUCE_SCATTER, dtype=torch.float32), function=function, out_dtype=torch.float16)


@on(GLOO_2)
def test_autocast(pool):
    pool.run(check_autocast)


def check_error():
    torch.compiler.reset()
    compiled = torch.compile(matmul_reduce_scatter, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"dim 0 \(5\) must be a multiple"):
        compiled(torch.ones(5, 3), torch.ones(3, 2))
    with pytest.raises(ValueError, match="a's shape must be the same on every rank"):
        compiled(torch.ones(34 + 2 * dist.get_rank(), 3), torch.ones(3, 2))


@on(GLOO_2)
def test_errors(pool):
    pool.run(check_error)


def compare_inductor_with_eager():
    """Each rank gets most rows of one exchange, and rank 1 none of the third."""
    rank = dist.get_rank()

    def exchange(a, b, sent):
        received = [sent[rank]] * 2
        return matmul_all_to_all(a, b, input_split_sizes=sent, output_split_sizes=received)

    def step(x, b, c, d):
        first, second = exchange(x, b, [64, 2]), exchange(x + 1, b, [2, 64])
        third = exchange(x, b, [66, 0]).relu() @ c
        products = [y @ d @ d.T @ c for y in (first, second)]
        return first @ c, second @ c, *products, third, matmul_reduce_scatter(x, b)

    torch.compiler.reset()
    torch.manual_seed(rank)
    shapes = (66, 8), (8, 512), (512, 32), (512, 64)
    inputs = [small_integers(*shape).to(device()).requires_grad_() for shape in shapes]
    results = []
    for function in (step, torch.compile(step, fullgraph=True)):
        with torch.no_grad():
            results.append(function(*inputs))
        total = sum(out.sum() for out in function(*inputs))
        results[-1] += torch.autograd.grad(total, inputs)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on(GLOO_2, NCCL_2)
def test_inductor_keeps_every_call_in_its_order_whatever_a_ranks_sizes(pool):
    pool.run(compare_inductor_with_eager)


def opcheck(name, own):
    needs_grad = not name.startswith("_")
    shapes = ((4, 2, 3), (3, 5), (5,))
    operands = [torch.randn(shape, requires_grad=needs_grad) for shape in shapes]
    arguments = (*operands, 2, None, *own, dist.group.WORLD.group_name)
    return set(torch.library.opcheck(getattr(torch.ops.tilewave, name), arguments).values())


@on(GLOO_2)
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("matmul_all_reduce", ()),
        ("matmul_reduce_scatter", (1,)),
        ("all_gather_matmul", (1,)),
        ("matmul_all_to_all", (None, None)),
        ("_all_gather_matmul_and_keep", (1,)),
    ],
)
def test_opcheck(pool, name, own):
    assert pool.run(opcheck, name, own) == [{"SUCCESS"}] * 2
