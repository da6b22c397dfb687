"""The programs that test_fork.py runs, each in a new process: `python fork_scenes.py NAME`."""

import _imp
import faulthandler
import gc
import os
import sys
import tempfile
import threading
import time
import traceback
from types import SimpleNamespace

import torch

import tilewave
from metering import PRODUCT, product, stack_of_linears
from tilewave import FlopMeter, _switch
from tilewave._meter import formulas, ledger, watchers

is_inside = threading.Event()


def linger():
    """The first thread to come here stays for long enough to be forked from."""
    if not is_inside.is_set():
        is_inside.set()
        time.sleep(0.3)


def lingering(function):
    def call(*args):
        linger()
        return function(*args)

    return call


def start(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def in_child(check):
    if (child := os.fork()) == 0:
        faulthandler.dump_traceback_later(20, exit=True)  # A child that hangs says where.
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def fork_during(action, check):
    thread = start(action)
    assert is_inside.wait(20)
    in_child(check)
    thread.join()
    check()


def is_enabled():
    tilewave.stats(reset=True)
    torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 8))
    return tilewave.stats()["handed_back"]["forward"] == 1


def open_blocks():
    with tilewave.disable():
        with tilewave.enable():
            assert is_enabled()
        assert not is_enabled()
    with FlopMeter(stack_of_linears()) as meter:
        product()
        meter.step()
    assert meter.total() == meter.last_step()["useful"] == PRODUCT


def first_enable():
    _switch.stand_in_for_fa3 = lingering(_switch.stand_in_for_fa3)
    fork_during(tilewave.enable, open_blocks)


def switching():
    def check():
        assert is_enabled()
        open_blocks()
        assert is_enabled()

    torch.ops.tilewave._set_enabled = lingering(torch.ops.tilewave._set_enabled)
    fork_during(tilewave.enable, check)


def first_meter():
    watchers._watch_recomputation = lingering(watchers._watch_recomputation)
    meter = FlopMeter()
    fork_during(meter.__enter__, open_blocks)


def dropping_a_meter():
    def check():
        open_blocks()
        assert torch.cuda.CUDAGraph.replay is replay

    replay = torch.cuda.CUDAGraph.replay
    watchers._Watchers._stop_finding = lingering(watchers._Watchers._stop_finding)
    meters = [FlopMeter().__enter__()]
    fork_during(meters.clear, check)


def stepping():
    def check():
        assert (meter.total(), meter.last_step()["step"]) == (PRODUCT, 1)

    ledger.Ledger.add = lingering(ledger.Ledger.add)
    with FlopMeter() as meter:
        product()
        fork_during(meter.step, check)


def registering_a_formula():
    def check():
        with FlopMeter() as meter:
            torch.ones(3).cumsum(0)
        assert meter.total() == 7

    def register():
        tilewave.register_flop_formula(torch.ops.aten.cumsum.default, lambda *_, **__: 7)

    use = lingering(formulas.Recorder.use_user_formula)
    formulas.Recorder = SimpleNamespace(use_user_formula=use)
    fork_during(register, check)


def stepped_meter(lingers_at_import_of):
    with FlopMeter() as meter:
        product()
        meter.step()
    sys.addaudithook(
        lambda event, args: event == "import" and args[0] == lingers_at_import_of and linger()
    )
    return meter


def first_report():
    def check():
        assert "useful" in meter.report()

    meter = stepped_meter("rich.table")
    fork_during(meter.report, check)


def first_plot():
    def plot():
        with tempfile.NamedTemporaryFile(suffix=".png") as file:
            meter.plot(file.name)
            assert file.read(4) == b"\x89PNG"

    meter = stepped_meter("matplotlib.axes")
    fork_during(plot, plot)


def forking_inside_a_step():
    """As a signal's handler or a finalizer may."""

    def fork_and_add(*args):
        children.append(os.fork())
        add(*args)

    add, children = ledger.Ledger.add, []
    with FlopMeter() as meter:
        ledger.Ledger.add = fork_and_add
        meter.step()
        ledger.Ledger.add = add
    steps = []
    start(lambda: steps.append(meter.last_step()["step"])).join(20)
    assert steps == [1]
    assert children == [0] or os.waitpid(children[0], 0)[1] == 0


def importing_the_compiler():
    """A fork takes Python's import lock after ours, and the meter's finder ours after that one."""

    def find():
        _imp.acquire_lock()
        linger()
        watchers.watchers.find_spec("torch._dynamo.utils")
        _imp.release_lock()

    with FlopMeter():
        fork_during(find, open_blocks)


def stress():
    def switch():
        with tilewave.enable(), tilewave.disable():
            pass

    def open_meter():
        with FlopMeter(model):
            tilewave.register_flop_formula(torch.ops.aten.cumsum.default, lambda *_, **__: 7)

    def step():
        product()
        shared.step()

    def read():
        shared.last_step()
        shared.to_dict()

    def repeat(action):
        while not is_over.is_set():
            action()

    def work(_item=None):
        before = shared.total()
        open_blocks()
        shared.step()
        assert shared.total() == before + PRODUCT + attention
        assert shared.last_step()["step"] == shared.to_dict()["steps"]
        return 1

    torch.set_num_threads(1)
    model, is_over = stack_of_linears(), threading.Event()
    with FlopMeter() as shared:
        is_enabled()
        attention = 2 * shared.total()
        threads = [start(lambda a=a: repeat(a)) for a in (switch, open_meter, step, read)]
        for _ in range(20):
            in_child(work)
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=work, timeout=20, multiprocessing_context="fork"
        )
        assert [sum(loader) for _ in range(2)] == [4, 4]
        assert all(thread.is_alive() for thread in threads)
        is_over.set()
        for thread in threads:
            thread.join()


def inheriting_events():
    meter = FlopMeter().__enter__()
    for _ in range(3):
        product(device="cuda")
        meter.step()
    if (child := os.fork()) != 0:
        assert os.waitpid(child, 0)[1] == 0
    for _ in range(20):
        product()
        meter.step()
    meter.__exit__(None)
    assert (meter.to_dict()["steps"], meter.total()) == (23, 23 * PRODUCT)
    del meter  # Destroying one of the parent's events would abort the child.
    gc.collect()
    if child == 0:
        os._exit(0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
