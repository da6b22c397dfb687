"""Usage: try_install.py [ROUTE ...]

Install tilewave as a user would, with a plain `pip install` into a new environment outside the
checkout, and run `tilewave demo` there. The environment borrows this Python's torch.

  wheel     the wheel in dist/
  sdist     an sdist of the working tree
  git       the last commit, from a git+file URL
  meter     the working tree, with TILEWAVE_KERNELS=0 and CUDA's headers out of sight

These run only if named:

  editable  the same as meter, by `pip install -e`
  release   the wheel in dist/release, with no compiler on PATH
  no-nvcc   an sdist, with the toolkit out of sight. It fetches one
  uv        an sdist, by `uv pip install`
  no-torch  an sdist, where there is no torch yet. It fetches one
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_ROUTES = ("wheel", "sdist", "git", "meter")
WITHOUT_KERNELS = "built without its kernels"


def with_dependencies(name: str) -> list[metadata.Distribution]:
    found, waiting = {}, [(name, "")]
    while waiting:
        if (key := waiting.pop()) in found:
            continue
        found[key] = metadata.distribution(key[0])
        for needed in map(Requirement, found[key].requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": key[1]}):
                waiting += [(needed.name, extra) for extra in ("", *needed.extras)]
    return list(found.values())


class Trial:
    """A new environment in `folder`, which is also where its commands run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.programs = folder / "venv" / "bin"
        venv.create(self.programs.parent, symlinks=True, with_pip=True)
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        if inherited.get("TILEWAVE_KERNELS") == "1":  # Set by make, where a user would not.
            del inherited["TILEWAVE_KERNELS"]
        # pip unpacks sources under TMPDIR. Built there as make builds here, they are in ccache.
        self.variables = inherited | {
            "TMPDIR": str(folder),
            "CCACHE_BASEDIR": str(folder),
            "SKBUILD_BUILD_DIR": "build/python",
        }

    def borrow_torch(self) -> None:
        """Only torch and what it needs, so that a dependency which we forgot to name is missed."""
        # Outside the environment, where pip removes nothing.
        borrowed = self.folder / "borrowed"
        borrowed.mkdir()
        for package in with_dependencies("torch"):
            for name in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
                if not (borrowed / name).is_symlink():
                    (borrowed / name).symlink_to(str(package.locate_file(name)))
        packages = next(self.programs.parent.glob("lib/python*/site-packages"))
        (packages / "borrowed.pth").write_text(f"{borrowed}\n")

    def hide_local_libraries(self) -> None:
        """From the compiler: some machines link all of CUDA into /usr/local/include and lib."""
        root = self.folder / "sysroot"
        (root / "usr").mkdir(parents=True)
        for name in ("lib", "lib64", "usr/include", "usr/lib", "usr/lib64"):
            (root / name).symlink_to(Path("/", name))
        compiler = self.folder / "g++"
        compiler.write_text(f'#!/bin/sh\nexec g++ --sysroot={shlex.quote(str(root))} "$@"\n')
        compiler.chmod(0o755)
        self.variables["CXX"] = str(compiler)
        for name in ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"):
            self.variables.pop(name, None)

    def run(self, program: str, *arguments: str, must_succeed: bool = True) -> str:
        line = shlex.join([program, *arguments])
        print(f"  {line}", flush=True)
        done = subprocess.run(
            [self.programs / program, *arguments],
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        if must_succeed and done.returncode != 0:
            sys.exit(f"{done.stdout}\nerror: `{line}` ended with status {done.returncode}")
        return done.stdout

    def install(self, url: str) -> None:
        self.run("pip", "install", f"tilewave[demo] @ {url}")

    def check(self, *, has_kernels: bool) -> None:
        doctor = self.run("tilewave", "doctor", must_succeed=False)  # It fails without a GPU.
        if "counts a product exactly" not in doctor or (WITHOUT_KERNELS in doctor) == has_kernels:
            expected = "with" if has_kernels else "without"
            sys.exit(f"{doctor}\nerror: expected a working meter, {expected} the kernels")
        self.run("tilewave", "demo")


def make_sdist(folder: Path) -> Path:
    hook = "import sys; from scikit_build_core.build import build_sdist; build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", hook, folder], cwd=ROOT, check=True)
    return next(folder.glob("tilewave-*.tar.gz"))


def find_wheel(folder: str = "dist", target: str = "wheel") -> Path:
    wheels = list((ROOT / folder).glob("tilewave-*.whl"))
    if len(wheels) != 1:
        sys.exit(f"error: {folder} holds {len(wheels)} wheels, not one: run `make {target}`")
    return wheels[0]


def wheel_has_kernels() -> bool:
    """Without them, the record of the build goes on to say why."""
    with ZipFile(find_wheel()) as wheel:
        record = next(name for name in wheel.namelist() if name.endswith("/built_for.txt"))
        return len(wheel.read(record).splitlines()) == 1


def from_wheel(trial: Trial) -> None:
    trial.install(find_wheel().as_uri())


def from_release(trial: Trial) -> None:
    trial.variables["PATH"] = str(trial.programs)
    trial.install(find_wheel("dist/release", "release").as_uri())


def from_sdist(trial: Trial) -> None:
    trial.install(make_sdist(trial.folder).as_uri())


def from_git(trial: Trial) -> None:
    # After a package's name, pip 23 refuses a git URL that has no host.
    trial.install("git+" + ROOT.as_uri().replace("file://", "file://localhost", 1))


def meter_alone(trial: Trial, *options: str) -> None:
    trial.hide_local_libraries()
    trial.variables |= {
        "TILEWAVE_KERNELS": "0",
        "CCACHE_BASEDIR": str(ROOT),
        "SKBUILD_BUILD_DIR": "build/meter",
    }
    shutil.rmtree(ROOT / "build" / "meter", ignore_errors=True)
    trial.run("pip", "install", *options, f"{ROOT}[demo]")


def editable(trial: Trial) -> None:
    meter_alone(trial, "--editable")


def without_nvcc(trial: Trial) -> None:
    trial.hide_local_libraries()
    folders = [folder for folder in os.get_exec_path() if not shutil.which("nvcc", path=folder)]
    trial.variables |= dict.fromkeys(("CUDACXX", "CUDA_HOME", "CUDA_PATH"), str(trial.folder))
    trial.variables["PATH"] = os.pathsep.join(folders)
    from_sdist(trial)


def with_uv(trial: Trial) -> None:
    trial.run("pip", "install", "uv")
    trial.variables["VIRTUAL_ENV"] = str(trial.programs.parent)
    trial.variables["PATH"] = os.pathsep.join([str(trial.programs), *os.get_exec_path()])
    # uv sees no borrowed package, and would fetch torch again.
    wanted = f"tilewave @ {make_sdist(trial.folder).as_uri()}"
    trial.run("uv", "pip", "install", "--no-cache", "--no-deps", wanted)
    trial.run("pip", "install", "tilewave[demo]")  # Only what it needs: it is there.


ROUTES: dict[str, Callable[[Trial], None]] = {
    "wheel": from_wheel,
    "sdist": from_sdist,
    "git": from_git,
    "meter": meter_alone,
    "editable": editable,
    "release": from_release,
    "no-nvcc": without_nvcc,
    "uv": with_uv,
    "no-torch": from_sdist,
}


def main() -> None:
    routes = sys.argv[1:] or DEFAULT_ROUTES
    if unknown := [route for route in routes if route not in ROUTES]:
        sys.exit(f"error: there is no route {unknown[0]!r}; choose from {', '.join(ROUTES)}")
    # The routes must give what make gives.
    kernels = wheel_has_kernels()
    for route in routes:
        print(f"Route: {route}", flush=True)
        start = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="tilewave-") as folder:
            trial = Trial(Path(folder))
            if route != "no-torch":
                trial.borrow_torch()
            ROUTES[route](trial)
            trial.check(has_kernels=kernels and route not in ("meter", "editable"))
        print(f"  It works ({time.monotonic() - start:.0f} s).", flush=True)


if __name__ == "__main__":
    main()
