"""Prints to stderr when a process ends, for `tilewave run` and its variables."""

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress

# Holds the id of the process that `tilewave run` started, which reports even if it did nothing.
SCRIPT_PID_VARIABLE = "_TILEWAVE_SCRIPT_PID"


def is_the_users_script() -> bool:
    is_torchrun = "torch.distributed.launcher" in sys.modules
    return os.environ.get(SCRIPT_PID_VARIABLE) == str(os.getpid()) and not is_torchrun


class ExitReport:
    """This process, and each that is forked from it, prints its own `text()` if it has one."""

    def __init__(self, text: Callable[[], str | None], start_afresh: Callable[[], object]) -> None:
        self._text = text
        self._start_afresh = start_afresh
        self._printed = False
        # A forked child of multiprocessing skips atexit, and runs only its own finalizers.
        atexit.register(self._print_once)
        multiprocessing.util.register_after_fork(self, ExitReport._print_when_worker_ends)
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._printed = False
        self._start_afresh()

    def _print_when_worker_ends(self) -> None:
        multiprocessing.util.Finalize(None, self._print_once, exitpriority=0)

    def _print_once(self) -> None:
        if self._printed or sys.stderr is None or (text := self._text()) is None:
            return
        self._printed = True
        with suppress(OSError, ValueError):  # The script may have closed stderr.
            # One write, so that the lines of several ranks do not run into each other.
            sys.stderr.write(text + "\n")
            sys.stderr.flush()
