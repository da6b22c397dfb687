"""Usage: set_up_venv.py FOLDER [EXTRA ...]

Make a virtual environment that can build tilewave and run it with these extras. If the Python that
runs this has a suitable torch, the environment reuses its packages. Only what is missing is
fetched, so no network is needed where everything is installed. An extra's companion,
EXTRA-optional, is installed as far as it can be.
"""

import importlib.util
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import locate_nvcc
import locate_torch
from build_needs import find_torch, missing_toolkit

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
OLDEST_CMAKE = (3, 25)


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def has_suitable_torch(python: str | Path) -> bool:
    """One without CUDA will do, unless the build is to insist on the kernels."""
    line = [python, locate_torch.__file__]
    found = subprocess.run(line, capture_output=True, text=True, check=False)
    needs_cuda = os.environ.get("TILEWAVE_KERNELS", "").lower() in ("1", "on")
    return found.returncode == 0 and not (needs_cuda and found.stdout.strip().endswith(";0"))


def create(folder: Path) -> None:
    reuse = has_suitable_torch(sys.executable)
    has_pip = reuse and importlib.util.find_spec("pip") is not None
    venv.create(folder, symlinks=True, with_pip=not has_pip)
    if not reuse:
        return
    # --system-site-packages would skip this Python's packages if it is itself a virtual one.
    sources = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    sources += site.getsitepackages()
    lines = [f"import site; site.addsitedir({source!r})\n" for source in sources]
    (next(folder.glob("lib/python*/site-packages")) / "reused.pth").write_text("".join(lines))
    programs = folder / "reused-bin"
    programs.unlink(missing_ok=True)
    programs.symlink_to(sysconfig.get_path("scripts"))


def add_torchrun(folder: Path) -> None:
    """A reused torch's own torchrun starts the Python that it came with, which lacks tilewave."""
    launcher = folder / "bin" / "torchrun"
    if launcher.exists():
        return
    python = shlex.quote(str(folder.absolute() / "bin" / "python"))
    launcher.write_text(f'#!/bin/sh\nexec {python} -m torch.distributed.run "$@"\n')
    launcher.chmod(0o755)


def missing_build_tools() -> list[str]:
    missing = [] if shutil.which("ninja") else ["ninja"]
    version = re.search(r"version (\d+)\.(\d+)", subprocess.getoutput("cmake --version"))
    if version is None or (int(version[1]), int(version[2])) < OLDEST_CMAKE:
        missing.append("cmake>={}.{}".format(*OLDEST_CMAKE))
    return missing


def requirements(config: dict, extras: list[str]) -> list[str]:
    needed = config["build-system"]["requires"] + config["project"]["dependencies"]
    for extra in extras:
        needed += config["project"]["optional-dependencies"][extra]
    return needed + missing_build_tools()


def pip(python: Path, *arguments: str) -> list[str | Path]:
    return [python, "-m", "pip", "--disable-pip-version-check", *arguments]


def is_installed(python: Path, *packages: str) -> bool:
    return succeeds(*pip(python, "install", "--no-index", "--no-deps", *packages))


def install_if_possible(python: Path, package: str) -> bool:
    """Leaves torch as it is, and gives up quickly where there is no network."""
    if is_installed(python, package):
        return True
    ask = "from importlib.metadata import version; print(version('torch'))"
    same_torch = "torch==" + subprocess.check_output([python, "-c", ask], text=True).strip()
    had_torchvision = is_installed(python, "torchvision")
    print(f"Fetching {package}, which is optional.", flush=True)
    if not succeeds(*pip(python, "install", "--retries=0", "--timeout=10", package, same_torch)):
        return False
    # The index's torchvision may be built for another CUDA, and would break transformers too.
    got_torchvision = not had_torchvision and is_installed(python, "torchvision")
    if got_torchvision and not succeeds(python, "-c", "import torchvision"):
        subprocess.run(pip(python, "uninstall", "--yes", package, "torchvision"), check=True)
        return False
    return True


def main() -> int:
    folder, extras = Path(sys.argv[1]), sys.argv[2:]
    python = folder / "bin" / "python"
    if not (python.exists() and succeeds(python, "-c", "import pip")):
        create(folder)
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = requirements(config, extras)
    if not has_suitable_torch(python):
        needed.append(locate_torch.DEFAULT)
    if not is_installed(python, *needed):
        status = subprocess.run(pip(python, "install", *needed), check=False).returncode
        if status != 0:
            return status
    if (torch := find_torch(python)) and (toolkit := missing_toolkit(python, torch.cuda)):
        target = f"--target={folder / locate_nvcc.FETCHED}"
        subprocess.run(pip(python, "install", target, *toolkit), check=True)
    add_torchrun(folder)
    for extra in extras:
        for package in config["project"]["optional-dependencies"].get(f"{extra}-optional", ()):
            if not install_if_possible(python, package):
                print(f"Going on without {package}: the tests that need it are skipped.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
