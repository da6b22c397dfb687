"""The meter's block, its steps and its limits."""

import copy
import ctypes
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch.optim import optimizer
from torch.utils import checkpoint

from metering import PRODUCT, batch, notes, product, split, stack_of_linears
from tilewave import FlopMeter


def test_only_the_block_is_counted():
    meter = FlopMeter()
    product()
    assert meter.total() == 0
    with meter:
        product(2)
        assert meter.total() == 2 * PRODUCT
        product()
    product()
    assert [meter.total(count) for count in ("useful", "conventional", "executed")] == [
        3 * PRODUCT
    ] * 3
    assert type(meter.total()) is int


@pytest.mark.parametrize("steps", [1, 15, 40])
def test_the_report_is_per_step(steps):
    with FlopMeter() as meter:
        for _ in range(steps):
            product(2)
            meter.total()  # Looking takes nothing from the step.
            product()
            meter.step()
    summary = meter.to_dict()
    assert (summary["steps"], summary["region"]) == (steps, None)
    assert summary["per_step"]["useful"] == 3 * PRODUCT
    assert summary["total"]["useful"] == meter.total() == steps * 3 * PRODUCT
    assert meter.last_step()["step"] == steps


def test_a_block_without_steps_is_never_called_a_step():
    with FlopMeter() as meter:
        product(5)
        assert meter.to_dict()["region"]["useful"] == 5 * PRODUCT
    summary = meter.to_dict()
    assert (summary["steps"], summary["per_step"], meter.last_step()) == (0, None, None)
    assert summary["region"]["useful"] == 5 * PRODUCT
    assert "per step" not in meter.report()


def test_warm_up_skipped_and_trailing_work_count_only_in_the_total():
    with FlopMeter(warm_up_steps=1) as meter:
        product(100)
        meter.step()
        assert "Every step was a warm-up" in notes(meter)
        assert (meter.to_dict()["steps"], meter.to_dict()["warm_up_steps"]) == (1, 0)
        product()
        meter.step()
        product(20)
        meter.skip()
        product(3)
        meter.step()
        product(7)
    summary = meter.to_dict()
    assert (summary["steps"], summary["warm_up_steps"]) == (2, 1)
    assert summary["per_step"]["useful"] == 2 * PRODUCT
    assert meter.total() == 131 * PRODUCT
    assert "leaves out 1 step" in notes(meter)
    assert "20.74 kFLOP ran outside any step" in notes(meter)


def test_meters_nest_and_overlap_each_with_its_own_steps_and_names():
    model = stack_of_linears(2)
    with FlopMeter(model) as outer:
        product()
        with FlopMeter(model[1]) as inner:
            model(batch())
            inner.step()
        late = FlopMeter().__enter__()
        model(batch())
    product()
    late.__exit__(None, None, None)
    assert (outer.total(), inner.total(), late.total()) == (5 * PRODUCT, 2 * PRODUCT, 3 * PRODUCT)
    assert (outer.to_dict()["steps"], inner.to_dict()["steps"]) == (0, 1)
    assert split(outer, "module")["1.0"] == 2 * PRODUCT
    assert split(inner, "module") == {"": PRODUCT, "0": PRODUCT, ".outside": PRODUCT}


def test_a_meter_that_is_entered_again_goes_on():
    meter = FlopMeter()
    for _ in range(3):
        with meter:
            product()
            meter.step()
        product()
    assert (meter.total(), meter.to_dict()["steps"]) == (3 * PRODUCT, 3)


def pytorchs_state():
    classes = (*torch.cuda.CUDAGraph.__mro__[:2], checkpoint._recomputation_hook, torch.nn.Module)
    hooks = (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
    return [dict(vars(each)) for each in classes], [dict(each) for each in hooks]


def test_an_exception_leaves_pytorch_as_it_was():
    before = pytorchs_state()
    meter = FlopMeter(stack_of_linears())

    def fail():
        with meter:
            product()
            torch.ones(2, 3) @ torch.ones(4, 5)

    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(2x3 and 4x5\)"):
        fail()
    assert pytorchs_state() == before
    with FlopMeter() as later:
        product()
    assert (meter.total(), later.total()) == (PRODUCT, PRODUCT)


def test_a_meter_that_is_dropped_while_open_stops():
    before = pytorchs_state()
    FlopMeter().__enter__()
    gc.collect()
    assert pytorchs_state() == before


def test_results_and_operators_are_those_without_a_meter():
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    x = torch.randn(2, 5, 8)

    def run():
        torch.manual_seed(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            grads = torch.autograd.grad(encoder.train()(x).square().sum(), encoder.parameters())
            with torch.no_grad():
                out = encoder.eval()(x)
        return [out, *grads], [event.name for event in profile.events()]

    expected, operators = run()
    with FlopMeter(encoder):
        got, metered_operators = run()
    assert "aten::_transformer_encoder_layer_fwd" in operators
    assert metered_operators == operators
    assert all(map(torch.equal, got, expected))


FIRST_METER = """
import sys, torch, tilewave

theirs = torch.library.Library("aten", "IMPL")
theirs.impl("scaled_dot_product_attention", lambda q, *_, **__: q * 7, "CompositeImplicitAutograd")
x = torch.ones(1, 1)

def timing_backend(graph, _inputs):
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        x @ x
    return graph.forward

our_finders = lambda: [finder for finder in sys.meta_path if "tilewave._meter" in repr(finder)]
finders_before = our_finders()
with tilewave.FlopMeter() as meter:
    assert torch.nn.functional.scaled_dot_product_attention(x, x, x) == 7
    assert "torch._dynamo" not in sys.modules
    torch.compile(lambda x: x @ x, backend=timing_backend)(x)
assert meter.total("executed") == 2
assert our_finders() == finders_before
assert not torch._dynamo.callback_handler.start_callbacks
"""


def test_a_first_meter_keeps_anothers_override_and_ignores_the_compilers_own_products():
    subprocess.run([sys.executable, "-c", FIRST_METER], check=True, timeout=300)


def test_the_model_is_neither_touched_nor_kept():
    model = stack_of_linears()
    before = pickle.dumps(copy.deepcopy(model)._modules["0"]._modules["1"])
    with FlopMeter(model) as meter:
        model(batch()).sum().backward()
        assert pickle.dumps(copy.deepcopy(model)._modules["0"]._modules["1"]) == before
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert split(meter, "module")["2.0"] == 3 * PRODUCT


def test_every_thread_is_counted():
    threads = [threading.Thread(target=product, args=(200,)) for _ in range(4)]
    with FlopMeter(stack_of_linears()) as meter:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            meter.step()
    assert meter.total() == 800 * PRODUCT


def test_counts_stay_exact_past_ten_to_the_24th():
    side = 10**8 + 1
    square = torch.empty(side, side, device="meta")
    with FlopMeter() as meter:
        for _ in range(3):
            square @ square
            meter.step()
    assert meter.total() == 6 * side**3 > 10**24
    assert meter.to_dict()["per_step"]["executed"] == 2 * side**3
    assert "6 YFLOP" in meter.report()


def allocated_bytes():
    """Unlike resident memory, it shows a leak that fits into what earlier tests have freed."""

    class Counters(ctypes.Structure):
        _fields_ = [("all", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Counters
    gc.collect()
    mapped, in_use = (mallinfo().all[index] for index in (4, 7))
    return mapped + in_use + 32 * sys.getallocatedblocks()


def test_memory_stays_flat():
    """`tilewave bench meter` runs 100,000 steps. Here the history is as full at both readings."""
    model, x = stack_of_linears(1), batch()
    readings = []
    with FlopMeter(model) as meter:
        for steps in (4096, 4096):
            for _ in range(steps):
                model(x)
                meter.step()
            meter.to_dict()  # Takes the steps that wait for a busy GPU.
            readings.append(allocated_bytes())
    assert readings[1] - readings[0] < 4096 * 8


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": print}, TypeError, "model must be a torch.nn.Module"),
        ({"peak_tflops": "989"}, TypeError, "peak_tflops must be a number"),
        ({"peak_tflops": 0}, ValueError, "above 0"),
        ({"peak_tflops": float("nan")}, ValueError, "got nan"),
        ({"peak_tflops": 989e12}, ValueError, "in TFLOP/s"),
        ({"peak_tflops": {"bf16": 989}}, ValueError, "got 'bf16'"),
        ({"warm_up_steps": -1}, ValueError, "warm_up_steps must be a whole number from 0"),
        ({"model_flops": 1.5}, ValueError, "model_flops must be a whole number"),
        ({"model_flops": "1e15"}, TypeError, "model_flops must be a number"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        FlopMeter(**arguments)


def test_misuse_is_named_and_loses_nothing():
    meter = FlopMeter()
    with pytest.raises(RuntimeError, match=r"step\(\) must be called inside"):
        meter.step()
    with meter:
        product()
        with pytest.raises(RuntimeError, match="open already"):
            meter.__enter__()
        with pytest.raises(ValueError, match="got 'hardware'"):
            meter.total("hardware")
        product()
    assert meter.total() == 2 * PRODUCT
