"""Work without a formula is listed, and users can give one."""

import itertools

import pytest
import torch

from metering import PRODUCT, notes, product, split
from tilewave import FlopMeter, register_flop_formula

_numbers = itertools.count()


def new_op(library="meter_tests"):
    """A formula lasts as long as the process, so each test has an operator of its own."""
    name = f"{library}::op{next(_numbers)}"

    @torch.library.custom_op(name, mutates_args=())
    def op(x: torch.Tensor, repeats: int = 2, *, gain: float = 1.0) -> torch.Tensor:
        product()
        return x * gain

    return name, op


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("linalg_qr", torch.linalg.qr),
        ("_linalg_svd", torch.linalg.svd),
        ("_linalg_solve_ex", lambda x: torch.linalg.solve(x, x)),
        ("_fft_r2c", torch.fft.rfft),
        ("_cdist_forward", lambda x: torch.cdist(x, x, p=1)),
        ("mm", lambda x: x.to_sparse() @ x),
        ("bmm", lambda x: torch.bmm(*[torch.nested.as_nested_tensor([x, x])] * 2)),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_pytorchs_other_contractions_are_listed(name, call):
    with FlopMeter() as meter:
        call(torch.eye(4))
    assert meter.to_dict()["uncounted"][name] == 1
    assert f"{name} (1 call)" in notes(meter)


def test_a_training_step_of_ordinary_layers_lists_nothing():
    convolution, lstm = torch.nn.Conv1d(4, 4, 3), torch.nn.LSTM(4, 4)
    encoder = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    with FlopMeter() as meter:
        x = torch.nn.functional.interpolate(convolution(torch.ones(2, 4, 4)), 4, mode="linear")
        torch.linalg.vector_norm(encoder(lstm(x)[0])).backward()
        torch.optim.AdamW(encoder.parameters(), fused=True).step()
    assert meter.to_dict()["uncounted"] == {}


def test_our_operators_that_contract_nothing_are_not_listed():
    ops, starts = torch.ops.tilewave, torch.tensor([0, 3], dtype=torch.int32)
    with FlopMeter() as meter:
        ops._check_lengths(starts, "starts", 3)
        ops._upload_starts(starts, 3, 3, starts.device)
        ops._summarise_mask(torch.ones(1, 1, 8, 8, dtype=torch.bool, device="meta"))
    assert meter.to_dict()["uncounted"] == {}


@pytest.mark.parametrize("library", ["meter_tests", "tilewave"])
@pytest.mark.parametrize("is_defined_in_block", [False, True])
def test_a_custom_operator_is_listed_from_its_first_call(is_defined_in_block, library):
    name, op = new_op(library)
    x = torch.ones(3)
    with FlopMeter() as meter:
        for _ in range(20):
            meter.step()
        if is_defined_in_block:
            name, op = new_op(library)
        op(x)
        op(x)
    assert meter.to_dict()["uncounted"] == {name: 2}
    assert meter.total() == 2 * PRODUCT  # What it asked of PyTorch.


@pytest.mark.parametrize("spelling", ["function", "packet", "overload"])
def test_a_users_formula_speaks_for_the_whole_call(spelling):
    name, op = new_op()
    packet = getattr(torch.ops.meter_tests, name.partition("::")[2])

    @register_flop_formula({"function": op, "packet": packet, "overload": packet.default}[spelling])
    def formula(x, repeats, *, gain):
        return x.numel() * repeats * int(gain) * 10**24

    with FlopMeter() as meter:
        op(torch.ones(3, dtype=torch.float16), gain=5.0)
    assert split(meter, "op") == {name: 30 * 10**24}
    assert split(meter, "dtype") == {"float16": 30 * 10**24}
    assert meter.to_dict()["uncounted"] == {}


def test_an_operator_that_is_defined_with_its_formula_in_the_block_is_not_listed():
    x = torch.ones(3)
    with FlopMeter() as meter:
        _, op = new_op()
        register_flop_formula(op, lambda *_, **__: 5)
        op(x)
    assert (meter.total(), meter.to_dict()["uncounted"]) == (5, {})


def test_a_users_formula_holds_in_compiled_code():
    _, op = new_op()
    op.register_fake(lambda x, repeats=2, *, gain=1.0: torch.empty_like(x))
    register_flop_formula(op, lambda x, *_, **__: x.numel())
    with FlopMeter() as meter:
        torch.compile(lambda x: op(x + 1), backend="aot_eager", dynamic=True)(torch.ones(7))
    assert meter.total() == 7


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (1.5, TypeError, "must return an int, got 1.5"),
        (None, TypeError, "must return an int, got None"),
        (-1, ValueError, "got -1"),
        (10**31, ValueError, r"0 to 10\^30"),
    ],
)
def test_a_bad_count_names_its_operator_and_the_meter_goes_on(result, error, message):
    name, op = new_op()
    register_flop_formula(op, lambda *_, **__: result)
    with FlopMeter() as meter:
        with pytest.raises(error, match=f"{name}.*{message}"):
            op(torch.ones(3))
        product()
    assert meter.total() == PRODUCT
    assert op(torch.ones(1)).item() == 1


@pytest.mark.parametrize(
    ("op", "formula", "error", "message"),
    [
        (torch.matmul, len, TypeError, "op must be torch.ops"),
        (torch.ops.aten.linear.default, len, ValueError, "is a composite"),
        (torch.ops.aten.ones.default, len, ValueError, "cannot see"),
        (torch.ops.aten.mm, 5, TypeError, "formula must be callable"),
    ],
)
def test_a_formula_that_could_never_run_is_refused(op, formula, error, message):
    with pytest.raises(error, match=message):
        register_flop_formula(op, formula)
