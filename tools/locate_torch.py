"""Print "folder;version;CUDA major version, or 0" of the torch that tilewave would be built for.

It is not imported. Exits with a message if it is too old, and with MISSING if there is none.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST = (2, 11)
# What is fetched where there is none: the release that the kernels are tested and timed with.
DEFAULT = "torch==2.11.0"
DEFAULT_CUDA = 13
MISSING = 3

# The working folder is left off the path: a folder named torch there is not the installed package.
_ASK = """
import importlib.util, sys
sys.path = list(filter(None, sys.path))
print(getattr(importlib.util.find_spec("torch"), "origin", None) or "")
"""


def origin_for(*python: str) -> str:
    return subprocess.check_output([*python, "-c", _ASK], text=True).strip()


def find_origin() -> str:
    if not (named := os.environ.get("TILEWAVE_PYTHON")):
        # pip's build isolation hides the user's packages through variables that -E ignores.
        return origin_for(sys.executable) or origin_for(sys.executable, "-E")
    # A build runs in a folder of the installer's choice. PWD is still the user's.
    path = str(Path(os.environ.get("PWD", ""), named))
    if shutil.which(path) is None:
        sys.exit(f"TILEWAVE_PYTHON must be the path of a Python, but {path} is no program.")
    # If this is the wrong Python, a wheel for the default release would replace the user's torch.
    return origin_for(path, "-E") or sys.exit(
        f"{path} has no torch to build for. Install torch there first, or set TILEWAVE_PYTHON to "
        "the Python of the environment that you install into."
    )


def main() -> None:
    if not (origin := find_origin()):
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
