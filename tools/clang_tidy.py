"""Usage: clang_tidy.py BUILD_FOLDER

Run clang-tidy on every C++ and CUDA file of a build, and on the project's headers that they use.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def cuda_flags(nvcc_command: str) -> list[str]:
    """Clang's flags for a file that nvcc compiles: it shares only the includes and definitions."""
    words = shlex.split(
        nvcc_command.replace("-isystem ", "-isystem").replace("-isystem=", "-isystem")
    )
    shared = [word for word in words if word.startswith(("-I", "-D", "-isystem"))]
    # nvcc names its toolkit when asked what it would run.
    plan = subprocess.getoutput(f"{shlex.quote(words[0])} --dryrun -E -x cu /dev/null")
    toolkit = next(line for line in plan.splitlines() if " TOP=" in line).partition("=")[2]
    return [
        *("-x", "cuda", "-std=c++20", "--cuda-host-only", "--cuda-gpu-arch=sm_90a"),
        *(f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl", "-Wno-unknown-cuda-version"),
        *shared,
    ]


def is_clean(build: Path, entry: dict[str, str]) -> bool:
    file = entry["file"]
    command = [
        *("clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"),
        *(f"--header-filter=^{ROOT}/(examples|include|src|tests)/", file),
    ]
    command += ["--", *cuda_flags(entry["command"])] if file.endswith(".cu") else [f"-p={build}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, sep="", flush=True)
    return result.returncode == 0


def main() -> int:
    build = Path(sys.argv[1])
    entries = json.loads((build / "compile_commands.json").read_text())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(lambda entry: is_clean(build, entry), entries))
    print(f"clang-tidy: {sum(verdicts)} of {len(verdicts)} translation units are clean")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
