"""`tilewave run`: the process becomes plain Python on the user's script, with `TILEWAVE=1` set.

Nothing of ours is then on the script's stack, in its `sys.argv` or on its `sys.path`, and torch is
imported when the script imports it, after any variables that the script sets for it.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import NoReturn

from tilewave._commands.at_exit import SCRIPT_PID_VARIABLE
from tilewave._commands.terminal import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` that of `tilewave run`."""
    parser.usage = "%(prog)s [-h] [--meter] [--profile] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.description = (
        "Run a Python script with tilewave's attention and fused layers, in the processes that it "
        "starts too, and print what tilewave served at exit."
    )
    parser.add_argument(
        "--meter",
        action="store_true",
        help="also print a report of FLOPs and MFU, with steps found from the optimizer",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="as --meter, and profile a few steady steps to say where their time goes",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS ...]",
        help="the script or module, then its own arguments",
    )


def run(arguments: argparse.Namespace) -> NoReturn:
    """Replace this process. Its id stays, so signals and the exit status need no passing on."""
    command: list[str] = arguments.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise CommandError("run needs a script, or -m and a module")
    if not arguments.is_module:
        _check_script(command[0])
    check_entry_point()

    setting = "attention" if os.environ.get("TILEWAVE") == "attention" else "1"
    variables = {"TILEWAVE": setting, SCRIPT_PID_VARIABLE: str(os.getpid())}
    if arguments.meter or arguments.profile:
        variables["TILEWAVE_METER"] = "profile" if arguments.profile else "1"
    options = interpreter_options(sys.orig_argv, sys.argv)
    os.execve(
        sys.executable,
        [sys.executable, *options, "-m" if arguments.is_module else "--", *command],
        os.environ | variables,
    )


def interpreter_options(whole_line: Sequence[str], argv: Sequence[str]) -> list[str]:
    """Python's own options in `whole_line`, such as the -u that torchrun gives it."""
    program = len(whole_line) - len(argv)
    options = list(whole_line[1:program])
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        # The -m or -c that named the program may end a cluster, as in -um.
        options[-1] = options[-1][:-1]
    return [option for option in options if option not in ("-", "--")]


def _check_script(script: str) -> None:
    if _is_program(script):
        raise CommandError(
            f"run takes a Python script, but {script!r} is a program: "
            f"use `tilewave run SCRIPT ...` or `TILEWAVE=1 {script} ...`"
        )
    try:
        Path(script).stat()
    except OSError as error:
        raise CommandError(f"cannot run {script!r}: {error.strerror}") from error


def _is_program(name: str) -> bool:
    """Whether it is a command on PATH or a binary, such as `python` or `.venv/bin/python`."""
    program = shutil.which(name)
    if program is None:
        return False
    # A folder may share the name, and Python can run a folder only if it has a __main__.py.
    if not Path(name).is_file():
        return not Path(name, "__main__.py").exists()
    try:
        with Path(name).open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False


def check_entry_point() -> None:
    """Without it the script would run on PyTorch's attention, and nothing would say so."""
    if (setting := os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")) != "1":
        raise CommandError(
            f"TORCH_DEVICE_BACKEND_AUTOLOAD={setting!r} keeps PyTorch from loading tilewave: "
            "unset it, or call tilewave.enable() in the script"
        )
    if not entry_points(group="torch.backends", name="tilewave"):
        raise CommandError("its entry point for PyTorch is missing: install tilewave again")
