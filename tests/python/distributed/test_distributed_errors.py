"""A bad call raises on every rank and hangs none; so does a rank that is missing."""

import gc
import os
import re
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout

import tilewave.distributed
from fused_cases import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, OPERATIONS, REDUCE_SCATTER, Case, check
from ranks import DIED, GLOO_2, GLOO_4, NCCL_2, device, everywhere, on
from tilewave.distributed import matmul_all_reduce, matmul_all_to_all
from tilewave.distributed._group import Group, group_named


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=device())


def call(operation, a=(4, 7), b=(7, 9), bias=None, dtype=torch.bfloat16, b_dtype=None, **options):
    function = getattr(tilewave.distributed, operation)
    a, b = ones(*a, dtype=dtype), ones(*b, dtype=b_dtype or dtype)
    return function(a, b, bias=bias and ones(*bias), **options)


def error_of(operation, on_rank_1, on_others=None):
    options = on_rank_1 if dist.get_rank() == 1 else on_others or {}
    with pytest.raises(ValueError, match="matmul") as error:
        call(**{"operation": operation, **options})
    return str(error.value)


def assert_all_say(pool, messages, pattern):
    assert len(set(messages)) == 1
    assert re.search(pattern, messages[0])
    pool.run(check, Case(ALL_REDUCE, bands=1))  # The group is still usable.


# The operation, rank 1's arguments, and the error.
ON_ONE_RANK = {
    "rows": (ALL_GATHER, {"a": (8, 7)}, r"a's shape .* \[4, 7\] on rank.* and \[8, 7\] on rank 1$"),
    "n": (ALL_REDUCE, {"b": (7, 8)}, r"b's shape must be the same on every rank"),
    "dtype": (ALL_REDUCE, {"dtype": torch.float16}, r"dtype .* torch.float16 on rank 1$"),
    "bias": (ALL_REDUCE, {"bias": (9,)}, r"bias .* given on rank 1$"),
    "bands": (ALL_TO_ALL, {"bands": 2}, r"bands .* None on rank.* and 2 on rank 1$"),
    "k": (ALL_REDUCE, {"b": (6, 9)}, r"on rank 1, b \(shape \[6, 9\]\) must .* a's k \(7\)"),
    "vector": (ALL_REDUCE, {"a": (7,)}, r"on rank 1, a \(shape \[7\]\) .* at least 2 dims"),
    "scalar": (REDUCE_SCATTER, {"a": ()}, r"on rank 1, a \(shape \[\]\)"),
    "batched b": (ALL_GATHER, {"b": (1, 7, 9)}, r"on rank 1, b \(shape \[1, 7, 9\]\)"),
    "bias shape": (ALL_GATHER, {"bias": (1,)}, r"on rank 1, bias \(shape \[1\]\) .* n \(9\)"),
    "b's dtype": (ALL_REDUCE, {"b_dtype": torch.float32}, r"on rank 1, b \(torch.float32\)"),
    "integers": (ALL_REDUCE, {"dtype": torch.int32}, r"on rank 1, a \(torch.int32\)"),
    "no bands": (ALL_REDUCE, {"bands": 0}, r"on rank 1, bands \(0\) must be None or an int from 1"),
    "last dim": (ALL_GATHER, {"dim": -1}, r"on rank 1, dim \(-1\) .* other than the last"),
    "no such dim": (REDUCE_SCATTER, {"dim": 2}, r"on rank 1, dim \(2\)"),
    "remainder": (REDUCE_SCATTER, {"a": (5, 7)}, r"on rank 1, the size of a's dim 0 \(5\)"),
}


@everywhere
@pytest.mark.parametrize("name", ON_ONE_RANK)
def test_one_ranks_mistake_is_an_error_on_all(pool, name):
    operation, options, pattern = ON_ONE_RANK[name]
    assert_all_say(pool, pool.run(error_of, operation, options), f"^{operation}: .*{pattern}")


@everywhere
@pytest.mark.parametrize("operation", [REDUCE_SCATTER, ALL_TO_ALL])
def test_rows_that_do_not_divide(pool, operation):
    for _ in range(2):  # A call that failed is not remembered as agreed.
        messages = pool.run(error_of, operation, {"a": (5, 7)}, {"a": (5, 7)})
        assert_all_say(pool, messages, rf"dim 0 \(5\) must be a multiple .* ranks \({pool.size}\)")


@on(GLOO_2)
def test_ranks_in_different_operations_or_dims(pool):
    for message in pool.run(error_of, ALL_REDUCE, {"operation": ALL_GATHER}):
        assert f"{ALL_REDUCE} on rank 0 and {ALL_GATHER} on rank 1" in message
    messages = pool.run(error_of, ALL_GATHER, {"a": (2, 2, 7), "dim": -2}, {"a": (2, 2, 7)})
    assert_all_say(pool, messages, "dim must be the same .* 0 on rank 0 and 1 on rank 1")


def splits(received, sent):
    return {"output_split_sizes": received, "input_split_sizes": sent}


@on(GLOO_2, NCCL_2)
@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (splits([2, 2], None), "on rank 1, .* must be given together"),
        (splits([2, 2], [4]), r"on rank 1, input_split_sizes \(\[4\]\) .* each of the 2 ranks"),
        (splits([-1, 2], [2, 2]), r"on rank 1, output_split_sizes \(\[-1, 2\]\) .* no negative"),
        (splits([2, 3], [2, 3]), r"on rank 1, .* must add up to the size of a's dim 0 \(4\)"),
        (splits([2, 3], [1, 3]), r"\[0\] on rank 1 \(1\) must equal .*\[1\] on rank 0 \(2\)"),
        ({}, "split sizes .* given on rank 0 and None on rank 1"),
    ],
)
def test_bad_splits(pool, options, pattern):
    assert_all_say(pool, pool.run(error_of, ALL_TO_ALL, options, splits([2, 2], [2, 2])), pattern)


def count_exchanges():
    with mock.patch.object(Group, "exchange", autospec=True, side_effect=Group.exchange) as spy:
        for rows in (1, 2, 0):
            call(ALL_REDUCE, b=(7, 11))
            call(ALL_TO_ALL, (2 * rows, 7), (7, 11), **splits([rows] * 2, [rows] * 2))
        with pytest.raises(ValueError, match="must add up"):
            call(ALL_TO_ALL, (3, 7), (7, 11), **splits([1, 1], [1, 1]))
    return spy.call_count


@on(GLOO_2)
def test_ranks_talk_once_for_each_signature_but_splits_are_always_checked(pool):
    assert pool.run(count_exchanges) == [2, 2]


def check_local_errors():
    a, b = ones(4, 3).requires_grad_(), ones(3, 5)
    with pytest.raises(TypeError, match=r"bands \(2\.5\) must be None or an int"):
        matmul_all_reduce(a, b, bands=2.5)
    with pytest.raises(TypeError, match=r"group \(-100\) must be a ProcessGroup"):
        matmul_all_reduce(a, b, dist.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(ValueError, match="DeviceMesh of 2 dims"):
        matmul_all_reduce(a, b, init_device_mesh("cpu", (1, 2)))
    with pytest.raises(TypeError, match=r"input_split_sizes \(a Tensor\) must be a list"):
        matmul_all_to_all(a, b, **splits([2, 2], torch.tensor([2, 2])))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(matmul_all_reduce(a, b).sum(), a, create_graph=True)


@on(GLOO_2)
def test_wrong_types_and_second_derivatives(pool):
    pool.run(check_local_errors)


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        matmul_all_reduce(torch.ones(2, 2), torch.ones(2, 2))


def exchange_and_list_keys():
    group = group_named(dist.group.WORLD.group_name)
    values = [group.exchange({"rank": group.rank, "turn": (turn,)}) for turn in range(3)]
    dist.barrier()
    return values, [k for k in group.process_group.get_group_store().list_keys() if "tilewave" in k]


@on(GLOO_4)
def test_an_exchange_gives_every_value_and_leaves_no_key(pool):
    values = [[{"rank": rank, "turn": [turn]} for rank in range(4)] for turn in range(3)]
    assert pool.run(exchange_and_list_keys) == [(values, [])] * 4


def test_a_destroyed_group_is_released_and_its_name_can_be_used_again():
    def start(seconds):
        timeout = timedelta(seconds=seconds)
        dist.init_process_group(
            "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
        )
        check(Case(ALL_REDUCE))
        return group_named(dist.group.WORLD.group_name)

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        first, still_held = start(7), dist.group.WORLD
        dist.destroy_process_group()
        second = start(8)
    try:
        assert still_held.group_name == second.process_group.group_name
        assert (first.timeout_seconds, second.timeout_seconds) == (7, 8)
        references = [weakref.ref(second), weakref.ref(second.process_group)]
        del second
    finally:
        dist.destroy_process_group()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_the_fake_backend_gives_shapes():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    try:
        assert [call(operation).shape[0] for operation in OPERATIONS] == [4, 1, 16, 4]
        assert call(ALL_TO_ALL, **splits([1, 2, 3, 4], [0, 2, 1, 1])).shape == (10, 9)
    finally:
        dist.destroy_process_group()


def delay_rank_2():
    group = dist.new_group()
    _set_pg_timeout(timedelta(seconds=1), group)
    dist.barrier()
    for is_late in (False, True):
        if is_late == (dist.get_rank() == 2):
            with pytest.raises(RuntimeError) as error:
                call(ALL_REDUCE, group=group)
        dist.barrier()
    _set_pg_timeout(timedelta(seconds=60), group)
    check(Case(ALL_REDUCE), group)
    return str(error.value)


@on(GLOO_4)
def test_a_rank_that_is_late_is_named_and_all_can_try_again(pool):
    messages = pool.run(delay_rank_2)
    for rank in (0, 1, 3):
        assert re.search(r"waited 1 s for rank 2\. .* same order", messages[rank])
    assert "came too late: ranks 0, 1, 3 had given up" in messages[2]


def outlive_rank_1(seconds):
    group = dist.new_group(timeout=timedelta(seconds=seconds))
    a, b = ones(1024, 16), ones(16, 24)

    def call_and_wait():
        return matmul_all_reduce(a, b, group, bands=3).cpu()

    call_and_wait()
    if dist.get_rank() == 1:
        os._exit(1)
    start = time.monotonic()
    # On a GPU, the call that meets the failure has returned by then. A later one raises.
    while time.monotonic() - start < 2 * seconds:
        try:
            call_and_wait()
        except RuntimeError:
            return "raised"
    return "went on"


@on(GLOO_2, NCCL_2)
def test_a_rank_that_dies_gives_the_others_an_error(pool):
    assert pool.run(outlive_rank_1, 5, dying=1) == ["raised", DIED]


def refuse_what_autograd_would_get_wrong():
    with pytest.raises(TypeError, match="a and b must be tensors"):
        matmul_all_reduce(ones(4, 4), None)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        matmul_all_reduce(forward_ad.make_dual(ones(4, 4), ones(4, 4)), ones(4, 4))


@on(GLOO_2)
def test_a_tangent_is_never_dropped(pool):
    pool.run(refuse_what_autograd_would_get_wrong)
