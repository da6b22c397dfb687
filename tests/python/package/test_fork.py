"""A forked child never hangs and finds whole state, whatever its parent's other threads were at."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tilewave
from metering import PRODUCT, product
from tilewave._meter.clock import Instant


@pytest.mark.parametrize(
    "scene",
    [
        "first_enable",
        "switching",
        "first_meter",
        "dropping_a_meter",
        "stepping",
        "registering_a_formula",
        "first_report",
        "first_plot",
        "forking_inside_a_step",
        "importing_the_compiler",
        "stress",
        pytest.param("inheriting_events", marks=pytest.mark.gpu),
    ],
)
def test_a_child_can_go_on(scene):
    if scene == "first_plot":
        pytest.importorskip("matplotlib")
    command = [sys.executable, Path(__file__).with_name("fork_scenes.py"), scene]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stdout[-5:]) == (0, "done\n"), result.stderr


def test_a_report_waits_for_the_gpu_without_the_lock_that_forks_and_steps_need(monkeypatch):
    def wait_for_a_step(*_):
        thread = threading.Thread(target=meter.step)
        thread.start()
        thread.join(10)
        return 2.0 if thread.is_alive() else 1.0

    with tilewave.FlopMeter() as meter:
        product()
        meter.step()
        with monkeypatch.context() as patch:
            patch.setattr(Instant, "seconds_since", wait_for_a_step)
            summary = meter.to_dict()
    assert (summary["steps"], summary["per_step"]["seconds"]) == (1, 1.0)
    assert (meter.to_dict()["steps"], meter.total()) == (2, PRODUCT)
