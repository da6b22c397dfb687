"""A meter that is used from one thread leaves another thread's capture of a CUDA graph alone."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from metering import PRODUCT, product
from tilewave import FlopMeter
from tilewave._meter import clock, peaks

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def in_new_thread(function):
    """Such a thread has no CUDA context yet."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


def step_often(meter):
    for _ in range(20):  # Only some steps ask about the earlier ones.
        meter.step()


def read_a_region(_meter):
    with FlopMeter() as other:
        other.to_dict()
    other.to_dict()


METHODS = {
    "last_step": FlopMeter.last_step,
    "to_dict": FlopMeter.to_dict,
    "report": FlopMeter.report,
    "step": step_often,
    "skip": lambda meter: [meter.skip() for _ in range(20)],
    "another meter": read_a_region,
}


@pytest.fixture
def driver(monkeypatch):
    """A stand-in for one GPU, which notes the thread's mode at each question about an event."""
    state = SimpleNamespace(mode=THREAD_LOCAL, asked_in=[], is_capturing=False, on_record=None)

    class Event:
        def __init__(self, enable_timing):
            self.is_captured = False

        def record(self, _stream):
            if state.on_record:
                state.on_record()
            self.is_captured = state.is_capturing

        def query(self, *_):
            assert not self.is_captured
            state.asked_in.append(state.mode)
            return True

        synchronize = elapsed_time = query

    def exchange(mode):
        state.mode, mode[0] = mode[0], state.mode
        return 0

    for name, value in {
        "Event": Event,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "current_stream": lambda _index: None,
        "is_current_stream_capturing": lambda: state.is_capturing,
        "get_device_name": str,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(clock, "has_context", lambda _index: True)
    monkeypatch.setattr("tilewave._meter.capture._exchange_mode", lambda: exchange)
    yield state
    peaks.device_name.cache_clear()


@pytest.mark.parametrize("method", METHODS)
def test_events_are_asked_in_the_relaxed_mode_and_the_old_one_comes_back(driver, method):
    with FlopMeter() as meter:
        meter.step()
        METHODS[method](meter)
    assert (set(driver.asked_in), driver.mode) == ({RELAXED}, THREAD_LOCAL)


def test_an_event_that_a_starting_capture_caught_is_never_asked(driver):
    with FlopMeter() as meter:
        driver.on_record = lambda: setattr(driver, "is_capturing", True)
        meter.step()
        driver.on_record, driver.is_capturing = None, False
        assert meter.last_step()["step"] == 1


def test_no_capture_begins_in_the_middle_of_a_step(driver, monkeypatch):
    class Graph:
        pass

    def try_to_begin():
        driver.on_record = None
        thread.start()
        thread.join(0.2)
        order.append("recorded")

    order = []
    monkeypatch.setattr("tilewave._internals.meter.uses_a_gpu", lambda: False)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda _: order.append("began"))
    thread = threading.Thread(target=lambda: torch.cuda.CUDAGraph.capture_begin(Graph()))
    with FlopMeter() as meter:
        driver.on_record = try_to_begin
        meter.step()
        thread.join()
    assert order == ["recorded", "began"]


def capture_around(function, stream):
    """Returns what `function` gives in the middle of a capture, which must still replay."""
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    gc.collect()  # Destroying an earlier test's graph would ruin the capture too.
    with torch.cuda.graph(graph, stream=stream):
        x += 1
        result = function()
        x += 1
    graph.replay()
    assert x.item() == 2
    return result


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_another_thread_uses_an_open_meter_during_a_capture(method):
    stream = torch.cuda.Stream()
    with FlopMeter() as meter:
        with torch.cuda.stream(stream):  # The step's event is on the stream that is captured next.
            product(device="cuda")
            meter.step()
        capture_around(lambda: in_new_thread(lambda: METHODS[method](meter)), stream)
    assert meter.total() == PRODUCT


@pytest.mark.gpu
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("is_open", [True, False], ids=["open", "closed"])
@pytest.mark.parametrize("thread", ["same", "other"])
def test_packed_lengths_are_read_during_a_capture_of_their_stream(is_open, thread):
    from torch.nn.attention.varlen import varlen_attn

    def read():
        return meter.total(), meter.last_step()["useful"], meter.to_dict()["total"]["useful"]

    q = torch.ones(96, 2, 64, device="cuda", dtype=torch.bfloat16)
    starts = torch.tensor([0, 32, 96], device="cuda", dtype=torch.int32)
    varlen_attn(q, q, q, starts, starts, 64, 64)  # The first call is slow on the host.
    stream, meter = torch.cuda.Stream(), FlopMeter()
    stream.wait_stream(torch.cuda.current_stream())
    reader = read if thread == "same" else lambda: in_new_thread(read)
    with meter:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # So the lengths are still on their way when the step ends.
            varlen_attn(q, q, q, starts, starts, 64, 64)
            meter.step()
        if is_open:
            counts = capture_around(reader, stream)
    if not is_open:
        counts = capture_around(reader, stream)
    assert counts == (4 * 2 * 64 * (32**2 + 64**2),) * 3
    # The allocator now asks about the events of the pinned memory that was freed.
    assert torch.empty(3, pin_memory=True).is_pinned()


@pytest.mark.gpu
def test_a_thread_without_a_context_is_relaxed_and_gets_its_mode_back():
    from tilewave._meter.capture import relaxed_capture_mode

    def mode():
        value = ctypes.c_int(GLOBAL)
        assert exchange(ctypes.byref(value)) == 0
        assert exchange(ctypes.byref(ctypes.c_int(value.value))) == 0
        return value.value

    def modes():
        with relaxed_capture_mode():
            inside = mode()
        return inside, mode()

    torch.cuda.init()
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    assert in_new_thread(modes) == (RELAXED, GLOBAL)
