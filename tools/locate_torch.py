"""Print "folder;version;CUDA major version, or 0" of the torch that tilewave would be built for.

It is not imported. Exits with a message if it is too old, and with MISSING if there is none.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

OLDEST = (2, 11)
# What is fetched where there is none: the release that the kernels are tested and timed with.
DEFAULT = "torch==2.11.0"
MISSING = 3


def main() -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        if not sys.flags.ignore_environment:
            # pip's build isolation hides the user's packages through variables that -E ignores.
            os.execv(sys.executable, [sys.executable, "-E", __file__])
        print("torch is not installed. Install torch 2.11 or later first.", file=sys.stderr)
        sys.exit(MISSING)
    folder = Path(spec.origin).parent.resolve()
    facts = runpy.run_path(str(folder / "version.py"))
    version, cuda = facts["__version__"], facts["cuda"] or "0"
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST:
        sys.exit(f"torch {version} is installed, but tilewave needs 2.11 or later.")
    print(folder, version, cuda.split(".")[0], sep=";")


if __name__ == "__main__":
    main()
