"""The FLOPs of every matrix product, against the number of terms in its result."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from flop_counts import alike, cpu_and_meta, cpu_stubs, measure

aten = torch.ops.aten
FP8 = torch.float8_e4m3fn

# A function and its operands' dimensions. In capitals is a term that is only added.
PRODUCTS = {
    "mm": (torch.mm, "mk kn"),
    "addmm": (torch.addmm, "MN mk kn"),
    "bmm": (torch.bmm, "bmk bkn"),
    "baddbmm": (torch.baddbmm, "BMN bmk bkn"),
    "addbmm": (torch.addbmm, "MN bmk bkn"),
    "mv": (torch.mv, "mk k"),
    "addmv": (torch.addmv, "M mk k"),
    "addr": (torch.addr, "MN m n"),
    "dot": (torch.dot, "k k"),
    "vdot": (torch.vdot, "k k"),
}
COMPOSITES = {
    "addmm with a row as bias": (torch.addmm, "N mk kn"),
    "matmul of batch and matrix": (torch.matmul, "abmk kn"),
    "matmul of matrix and batch": (torch.matmul, "mk abkn"),
    "matmul that broadcasts both": (torch.matmul, "a1mk bkn"),
    "matmul of vector and matrix": (torch.matmul, "k kn"),
    "matmul of batch and vector": (torch.matmul, "bmk k"),
    "linear": (F.linear, "abk nk"),
    "linear with bias": (F.linear, "abk nk N"),
    "linear of a vector": (F.linear, "k nk N"),
    "einsum of scores": (partial(torch.einsum, "bmak,bnak->bamn"), "bmak bnak"),
    "einsum over two dimensions": (partial(torch.einsum, "mak,kna->nm"), "mak kna"),
    "tensordot": (torch.tensordot, "mak akn"),
}
ALL = PRODUCTS | COMPOSITES

# Autograd forms these gradients by elementwise multiplication, as nothing is summed.
ELEMENTWISE_GRADIENTS = {
    "mv": {0},
    "addmv": {1},
    "dot": {0, 1},
    "vdot": {0, 1},
    "matmul of batch and vector": {0},
}


def random_sizes(seed):
    rng = random.Random(seed)
    return dict(zip("abmkn", rng.sample(range(2, 14), 5), strict=True)) | {"1": 1}


def operands(name, sizes, **options):
    """Factors of ones and addends of zeros, so that a result is its own number of terms."""
    return [
        torch.full([sizes[dim] for dim in dims.lower()], int(dims.islower()), **options)
        for dims in ALL[name][1].split()
    ]


def flops(name, sizes):
    return 2 * int(ALL[name][0](*operands(name, sizes, dtype=torch.float64)).sum())


@cpu_and_meta
@pytest.mark.parametrize("name", ALL)
def test_each_needed_gradient_costs_as_much_as_the_product(name, device):
    call, layout = ALL[name]
    factors = {i for i, dims in enumerate(layout.split()) if dims.islower()}
    for needs in itertools.product([False, True], repeat=len(layout.split())):
        sizes = random_sizes(f"{name} {needs}")
        tensors = operands(name, sizes, dtype=torch.float32, device=device)
        reading = measure(call, *map(torch.Tensor.requires_grad_, tensors, needs))
        gradients = sum(needs[i] for i in factors - ELEMENTWISE_GRADIENTS.get(name, set()))
        forward = flops(name, sizes)
        assert reading.passes == (alike(forward), alike(gradients * forward)), (sizes, needs)


@cpu_and_meta
@pytest.mark.parametrize("name", PRODUCTS)
def test_out_and_in_place_overloads(name, device):
    call, sizes = ALL[name][0], random_sizes(name)
    tensors = operands(name, sizes, dtype=torch.float32, device=device)
    expected = alike(flops(name, sizes))
    assert measure(call, *tensors, out=torch.empty_like(call(*tensors))).forward == expected
    if len(tensors) == 3:
        assert measure(getattr(torch.Tensor, f"{name}_"), *tensors).forward == expected


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "meta") for name in ("mm", "bmm")),  # PyTorch's other two raise on meta.
        *(
            pytest.param(name, "cuda", marks=pytest.mark.gpu)
            for name in ("mm", "bmm", "addmm", "baddbmm")
        ),
    ],
)
def test_a_wider_result_is_filed_under_the_operands_dtype(name, device):
    sizes = random_sizes(name)
    tensors = operands(name, sizes, dtype=torch.bfloat16, device=device)
    reading = measure(ALL[name][0], *tensors, out_dtype=torch.float32)
    assert (reading.forward, reading.dtypes) == (alike(flops(name, sizes)), {"bfloat16"})


@cpu_and_meta
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_complex_term_is_four_real_ones(name, device):
    sizes = random_sizes(f"complex {name}")
    tensors = operands(name, sizes, dtype=torch.complex64, device=device, requires_grad=True)
    forward = 4 * flops(name, sizes)
    gradients = 2 - len(ELEMENTWISE_GRADIENTS.get(name, ()))
    assert measure(ALL[name][0], *tensors).passes == (alike(forward), alike(gradients * forward))


@cpu_and_meta
@pytest.mark.parametrize("name", PRODUCTS)
def test_empty_products_cost_nothing(name, device):
    for dim in sorted(set(ALL[name][1]) & set("bmkn")):
        sizes = random_sizes(name) | {dim: 0}
        tensors = operands(name, sizes, dtype=torch.float32, device=device, requires_grad=True)
        assert measure(ALL[name][0], *tensors).passes == (alike(0), alike(0)), dim


@cpu_and_meta
def test_bilinear(device):
    if device == "meta" and torch.ops.aten._trilinear.default in torch._decomp.decomposition_table:
        pytest.skip("on meta, this torch runs the backward as other products")
    rows, left, right, outputs = 5, 7, 11, 3
    shapes = [(rows, left), (rows, right), (outputs, left, right), (outputs,)]
    tensors = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
    with_weight = 2 * rows * outputs * left * right
    with_right = 2 * rows * outputs * right
    expected = alike(with_weight + with_right), alike(3 * with_weight)
    assert measure(F.bilinear, *tensors).passes == expected


@cpu_and_meta
def test_einsum_of_three_operands_is_two_products(device):
    tensors = torch.ones(3, 6, 6, device=device)  # Square, so that the order does not matter.
    assert measure(torch.einsum, "ij,jk,kl->il", *tensors).forward == alike(2 * 2 * 6**3)


@cpu_and_meta
@pytest.mark.parametrize("use_gelu", [False, True])
def test_a_fused_activation_adds_nothing(device, use_gelu):
    sizes = random_sizes("activation")
    tensors = operands("addmm with a row as bias", sizes, dtype=torch.float32, device=device)
    out = torch.empty(sizes["m"], sizes["n"], device=device)
    for options in ({}, {"out": out}):
        reading = measure(torch._addmm_activation, *tensors, use_gelu=use_gelu, **options)
        assert reading.forward == alike(flops("mm", sizes))


M, K, N = 48, 128, 80
every_device = pytest.mark.parametrize(
    "device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def row_and_column_major(dtype, device, a_groups=(), b_groups=()):
    a = torch.ones(*a_groups, M, K, device=device).to(dtype)
    return a, torch.ones(*b_groups, N, K, device=device).to(dtype).mT


def assert_one_product(reading, dtype):
    __tracebackhide__ = True
    assert (reading.forward, reading.dtypes) == (alike(2 * M * K * N), {dtype})


@every_device
def test_int8_product(device):
    a, b = row_and_column_major(torch.int8, device)
    out = torch.empty(M, N, dtype=torch.int32, device=device)
    assert_one_product(measure(torch._int_mm, a, b), "int8")
    assert_one_product(measure(torch._int_mm, a, b, out=out), "int8")


@every_device
def test_fp8_product(device):
    one = torch.ones((), device=device)
    scaled = partial(torch._scaled_mm, *row_and_column_major(FP8, device), one, one)
    assert_one_product(measure(scaled, out_dtype=torch.bfloat16), "float8_e4m3fn")
    if device != "meta":
        out = torch.empty(M, N, dtype=torch.bfloat16, device=device)
        assert_one_product(measure(scaled, out_dtype=out.dtype, out=out), "float8_e4m3fn")


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp8_product_with_recipes(device):
    scale = torch.ones((), device=device), F.ScalingType.TensorWise
    reading = measure(F.scaled_mm, *row_and_column_major(FP8, device), *scale, *scale)
    assert_one_product(reading, "float8_e4m3fn")


def test_fp4_holds_two_numbers_in_each_element():
    a, b = (torch.empty(n, K // 2, dtype=torch.float4_e2m1fn_x2, device="meta") for n in (M, N))
    scale = torch.empty(128 * K // 16, dtype=FP8, device="meta")  # Rows are padded to 128.
    reading = measure(torch._scaled_mm, a, b.T, scale, scale, out_dtype=torch.bfloat16)
    assert_one_product(reading, "float4_e2m1fn_x2")
    recipe, swizzle = F.ScalingType.BlockWise1x16, F.SwizzleType.SWIZZLE_32_4_4
    reading = measure(F.scaled_mm, a, b.T, scale, recipe, scale, recipe, swizzle, swizzle)
    assert_one_product(reading, "float4_e2m1fn_x2")


@cpu_and_meta
def test_int8_weights(device):
    x = torch.ones(M, K, dtype=torch.bfloat16, device=device)
    weight = torch.ones(N, K, dtype=torch.int8, device=device)
    assert_one_product(measure(aten._weight_int8pack_mm, x, weight, x.new_ones(N)), "bfloat16")


@cpu_and_meta
def test_int4_weights_packed_for_the_cpu(device):
    x = torch.ones(M, K, dtype=torch.bfloat16, device=device)
    weight = aten._convert_weight_to_int4pack_for_cpu(x.new_ones(N, K, dtype=torch.int32), 2)
    reading = measure(aten._weight_int4pack_mm_for_cpu, x, weight, 32, x.new_ones(K // 32, N, 2))
    assert_one_product(reading, "bfloat16")


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_int4_weights_packed_for_cuda(device):
    x = torch.ones(M, K, dtype=torch.bfloat16, device=device)
    weight = aten._convert_weight_to_int4pack(x.new_ones(N, K // 2, dtype=torch.uint8), 2)
    weight.fake_device = weight.device  # PyTorch's meta kernel expects a fake tensor.
    reading = measure(aten._weight_int4pack_mm, x, weight, 32, x.new_ones(K // 32, N, 2))
    assert_one_product(reading, "bfloat16")


GROUPS = 3
every_pair_of_ranks = pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)], ids=str)
SPLIT_SIZE = {(2, 3): M, (3, 2): N, (2, 2): K}


def grouped_operands(ranks, dtype, device):
    return row_and_column_major(dtype, device, *([GROUPS] * (rank - 2) for rank in ranks))


def group_ends(ranks):
    """Groups that cover everything, and groups that end early."""
    if ranks == (3, 3):
        return [None]
    size = SPLIT_SIZE[ranks]
    return [[16, 32, size], [16, 16, size - 16]]


def offsets(ends, device):
    return None if ends is None else torch.tensor(ends, dtype=torch.int32, device=device)


def grouped_flops(ranks, ends):
    a, b = grouped_operands(ranks, torch.float64, "cpu")
    if ends is None:
        return 2 * int((a @ b).sum())
    terms = 0
    for group, part in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
        if ranks == (2, 3):
            terms += (a[part] @ b[group]).sum()
        elif ranks == (3, 2):
            terms += (a[group] @ b[:, part]).sum()
        else:
            terms += (a[:, part] @ b[part]).sum()
    return 2 * int(terms)


def expected_of_groups(ranks, ends, device):
    """The FLOPs, and whether they are an upper bound: meta offsets hold no values."""
    if device == "meta" and ends is not None:
        return grouped_flops(ranks, group_ends(ranks)[0]), True
    return grouped_flops(ranks, ends), False


@every_device
@every_pair_of_ranks
def test_grouped_products_end_at_the_last_offset(ranks, device):
    for ends in group_ends(ranks):
        a, b = (t.requires_grad_() for t in grouped_operands(ranks, torch.bfloat16, device))
        reading = measure(torch._grouped_mm, a, b, offsets(ends, device))
        forward, is_upper_bound = expected_of_groups(ranks, ends, device)
        assert reading.passes == (alike(forward), alike(2 * forward)), ends
        assert reading.is_upper_bound == is_upper_bound


def row_scales(ranks, device):
    repeats = GROUPS if ranks == (2, 2) else 1
    return [
        torch.ones((GROUPS, rows) if rank == 3 else (repeats * rows,), device=device)
        for rank, rows in zip(ranks, (M, N), strict=True)
    ]


def no_product(*_, **__):
    return torch.empty(0, dtype=torch.bfloat16)


@every_device
@every_pair_of_ranks
def test_scaled_grouped_products_end_at_the_last_offset(ranks, device):
    a, b = grouped_operands(ranks, FP8, device)
    scale_a, scale_b = row_scales(ranks, device)
    by_row = F.ScalingType.RowWise
    calls = [partial(torch._scaled_grouped_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16)]
    if device == "cpu":
        calls.append(partial(F.scaled_grouped_mm, a, b, scale_a, by_row, scale_b, by_row))
    with cpu_stubs(_scaled_grouped_mm=no_product, _scaled_grouped_mm_v2=no_product):
        for call, ends in itertools.product(calls, group_ends(ranks)):
            reading = measure(call, offs=offsets(ends, device))
            forward, is_upper_bound = expected_of_groups(ranks, ends, device)
            assert (reading.forward, reading.dtypes) == (alike(forward), {"float8_e4m3fn"}), ends
            assert reading.is_upper_bound == is_upper_bound
