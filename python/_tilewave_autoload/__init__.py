"""`TILEWAVE=1` and `TILEWAVE_METER=1`: what PyTorch calls at the end of every `import torch`.

It lives outside the package so that, with the variables unset, nothing else is imported. `import
tilewave` may be what is importing torch. The package then has no attributes yet, but its submodules
can be imported.
"""

import os
import sys
from collections.abc import Callable


def load() -> None:
    """Do what the environment asks for. An exception would break `import torch`."""
    _if_set("TILEWAVE", {"1": _everything, "attention": _attention}, "not enabled")
    _if_set(
        "TILEWAVE_METER", {"1": _meter, "profile": lambda: _meter(profile=True)}, "not metering"
    )


def _enable() -> None:
    from tilewave._commands.summary import print_at_exit
    from tilewave._switch import enable

    enable()
    print_at_exit()


def _everything() -> None:
    from tilewave._fuse.fusion import fuse_every_model

    _enable()
    fuse_every_model()


def _attention() -> None:
    from tilewave._library import ops

    ops._set_serves_optimizer(False)
    _enable()


def _meter(profile: bool = False) -> None:
    from tilewave._meter.script import ScriptMeter

    ScriptMeter(profile=profile)


def _if_set(variable: str, starts: dict[str, Callable[[], None]], otherwise: str) -> None:
    setting = os.environ.get(variable, "")
    if setting in ("", "0"):
        return
    try:
        if setting in starts:
            starts[setting]()
            return
        *others, last = "0", *starts
        problem = f"{variable} must be {', '.join(others)} or {last}, got {setting!r}"
    except Exception as error:
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
    if sys.stderr is not None:
        sys.stderr.write(f"tilewave: {otherwise}: {problem}\n")
