"""Print "folder;version;CUDA major version, or 0" of the torch that tilewave would be built for.

It is not imported. Exits with a message if it is too old, and with MISSING if there is none.
"""

import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

OLDEST = (2, 11)
# What is fetched where there is none: the release that the kernels are tested and timed with.
DEFAULT = "torch==2.11.0"
DEFAULT_CUDA = 13
MISSING = 3

# Without the working folder on its path, where a `torch` is no installed one.
_ASK = """
import importlib.util, sys
sys.path = list(filter(None, sys.path))
print(getattr(importlib.util.find_spec("torch"), "origin", None) or "")
"""


def pythons() -> Iterator[list[str]]:
    if named := os.environ.get("TILEWAVE_PYTHON"):
        # A build runs in a folder of the installer's choice. PWD is still the user's.
        path = Path(os.environ.get("PWD", ""), named)
        if (python := shutil.which(str(path))) is None:
            sys.exit(f"TILEWAVE_PYTHON must be the path of a Python, but {path} is no program.")
        yield [python, "-E"]
    yield [sys.executable]
    # pip's build isolation hides the user's packages through variables that -E ignores.
    yield [sys.executable, "-E"]


def main() -> None:
    answers = (subprocess.check_output([*python, "-c", _ASK], text=True) for python in pythons())
    if (origin := next(filter(None, map(str.strip, answers)), None)) is None:
        print("torch is not installed. Install torch 2.11 or later first.", file=sys.stderr)
        sys.exit(MISSING)
    folder = Path(origin).parent.resolve()
    facts = runpy.run_path(str(folder / "version.py"))
    version, cuda = facts["__version__"], facts["cuda"] or "0"
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST:
        sys.exit(f"torch {version} is installed, but tilewave needs 2.11 or later.")
    print(folder, version, cuda.split(".")[0], sep=";")


if __name__ == "__main__":
    main()
