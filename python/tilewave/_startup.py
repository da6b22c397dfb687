"""The package's first import. If the library cannot load, the `tilewave` command ends here.

Python imports the package before any of the command's code runs, so nothing later could turn the
error into a line without a traceback. Any other program gets the ImportError.
"""

import sys
from importlib import import_module
from pathlib import Path


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module that follows.
        return sys.orig_argv[-len(sys.argv)] in ("tilewave", "-mtilewave")
    return Path(program).name == "tilewave"


try:
    # On its own, since with TILEWAVE=1 its last act is to import the library's module.
    import_module("torch")
    import_module("tilewave._library")
except ImportError as error:
    if _is_the_command():
        sys.exit(f"tilewave: {error}")
    raise
