"""Usage: release.py [TORCH_RELEASE ...]

Build the release wheel in dist/release: manylinux_2_28, for CUDA 13, with the core once and a
binding for each release of torch, or for those named, as in 2.11. Needs micromamba.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INPUTS = ROOT / "build" / "release-inputs"
OUTPUT = ROOT / "dist" / "release"
RELEASES = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
MOST_BYTES = 40_000_000


def run_module(*arguments: str | Path, **variables: str) -> None:
    subprocess.run([sys.executable, "-m", *arguments], env=os.environ | variables, check=True)


def from_conda_forge(name: str, *packages: str) -> Path:
    if not (prefix := INPUTS / name).exists():
        options = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
        subprocess.run(["micromamba", "create", *options, "-p", prefix, *packages], check=True)
    return prefix


def toolchain_options() -> list[str]:
    """Of CMake, for a library that needs only glibc 2.28 and the libstdc++ of GCC 8.

    The few symbols of C++20 which that libstdc++ lacks come from the compiler's static one, which
    the linker searches last. All of a static libstdc++ would give the binding locales and a state
    of exceptions of its own, apart from torch's.
    """
    gcc = from_conda_forge("gcc", "gxx_impl_linux-64=12", "sysroot_linux-64=2.28")
    old = from_conda_forge("libstdcxx", "--no-deps", "libstdcxx-ng=8.5")
    static = next(gcc.glob("lib/gcc/*/*/libstdc++.a"))
    libraries = f'"{old}/lib/libstdc++.so.6" "{static}"'
    return [
        f"-DCMAKE_CXX_COMPILER={gcc}/bin/x86_64-conda-linux-gnu-g++",
        f"-DCMAKE_CXX_STANDARD_LIBRARIES={libraries} -static-libstdc++",
    ]


def python_with_torch(release: str) -> Path:
    """The build reads only torch's headers and libraries, so nothing that it needs is fetched."""
    venv.create(folder := INPUTS / f"torch-{release}", symlinks=True)
    python = folder / "bin" / "python"
    wanted = f"torch=={release}.0"
    run_module("pip", f"--python={python}", "install", "--no-deps", "--no-compile", wanted)
    return python


def build_for(release: str, folder: Path) -> Path:
    """Returns the unpacked wheel. All share one build folder, so the core is compiled once."""
    run_module(
        *("pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index", "-w", folder, ROOT),
        "--config-settings=build-dir=build/release",
        TILEWAVE_KERNELS="1",
        TILEWAVE_PYTHON=str(python_with_torch(release)),
        CMAKE_ARGS=f"{os.environ.get('CMAKE_ARGS', '')} {shlex.join(toolchain_options())}",
    )
    run_module("wheel", "unpack", "--dest", folder, next(folder.glob("*.whl")))
    return next(folder.glob("tilewave-*/"))


def merge(wheels: dict[str, Path]) -> Path:
    """Gives the first wheel the others' bindings, and has it accept their releases of torch."""
    (oldest, merged), *others = wheels.items()
    for release, wheel in others:
        binding = Path("tilewave", "lib", f"torch-{release}")
        shutil.copytree(wheel / binding, merged / binding)
    major, minor = list(wheels)[-1].split(".")
    metadata = next(merged.glob("*.dist-info/METADATA"))
    text = metadata.read_text().replace(f"torch=={oldest}.*", f"torch<{major}.{int(minor) + 1}")
    metadata.write_text(text.replace(f"torch>={RELEASES[0]}.dev0", f"torch>={oldest}"))
    return merged


def set_search_paths(wheel: Path) -> None:
    """conda-forge's compiler adds its own folder to the RPATH of whatever it links."""
    for library in wheel.rglob("*.so"):
        subprocess.run(["patchelf", "--set-rpath", "$ORIGIN/..", library], check=True)


def main() -> None:
    releases = sys.argv[1:] or list(RELEASES)
    if " ".join(releases) not in " ".join(RELEASES) or not set(releases) <= set(RELEASES):
        sys.exit(f"error: name consecutive releases from {' '.join(RELEASES)}")
    if platform.machine() != "x86_64" or shutil.which("micromamba") is None:
        sys.exit("error: the release is built on x86-64, with micromamba on PATH")
    shutil.rmtree(OUTPUT, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="tilewave-") as name:
        folder = Path(name)
        merged = merge({release: build_for(release, folder / release) for release in releases})
        set_search_paths(merged)
        run_module("wheel", "pack", "--dest-dir", folder, merged)
        # This checks the version of each symbol, and gives the wheel its tag. It bundles nothing.
        run_module(
            *("auditwheel", "repair", "--plat=manylinux_2_28_x86_64", "--only-plat", "-w", OUTPUT),
            *(f"--exclude={library}*" for library in ("libtorch", "libc10", "libcudart")),
            next(folder.glob("*.whl")),
        )
    wheel = next(OUTPUT.glob("*.whl"))
    print(f"{wheel.relative_to(ROOT)} has {wheel.stat().st_size:,} bytes.")
    if wheel.stat().st_size > MOST_BYTES:
        sys.exit(f"error: the release wheel must have at most {MOST_BYTES:,} bytes")


if __name__ == "__main__":
    main()
