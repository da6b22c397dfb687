"""What each binding was built for, as the build recorded it beside the binding."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _is_pre_release(version: str) -> bool:
    return re.match(r"[\d.]+(a|b|rc|dev)", version) is not None


class Build(NamedTuple):
    """With the kernels it has `cuda`, a major version. Without, it has the two texts."""

    torch: str
    cuda: str | None = None
    obstacle: str | None = None
    remedy: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "Build":
        versions, *texts = (folder / "built_for.txt").read_text().splitlines()
        return cls(versions, None, *texts) if texts else cls(*versions.split())

    def fits(self, version: str, cuda: str | None) -> bool:
        """torch's C++ interface changes with every minor release, and daily before one."""
        same_cuda = self.cuda in (None, cuda and cuda.split(".")[0])
        if _is_pre_release(self.torch) or _is_pre_release(version):
            return same_cuda and self.torch == version
        return same_cuda and _release(self.torch) == _release(version)

    def target(self) -> str:
        return f"torch {self.torch}" + (f" with CUDA {self.cuda}" if self.cuda else "")

    def lack(self) -> str | None:
        """A sentence on why it has no kernels; None if it has them."""
        if self.obstacle is None:
            return None
        return f"tilewave was built without its kernels, since {self.obstacle}."

    def advice(self) -> str:
        """A sentence on how to get them."""
        return f"{self.remedy}, then build and install tilewave again, with --no-cache-dir."


def choose(builds: Collection[Build], version: str, cuda: str | None) -> Build:
    """The one that fits this torch. A build from source has one, and the release wheel several."""
    for build in builds:
        if build.fits(version, cuda):
            return build
    *older, newest = sorted(builds, key=lambda build: _release(build.torch))
    found, remedy = f"torch {version}", "build and install tilewave again, with --no-cache-dir"
    if newest.cuda is not None:
        found += f" with CUDA {cuda}" if cuda else " without CUDA"
    if older:
        releases = ("{}.{}".format(*_release(build.torch)) for build in (older[0], newest))
        newest = newest._replace(torch=" to ".join(releases))
        remedy = "install one of those, or build tilewave from source"
    if _is_pre_release(version):
        remedy = "a pre-release needs its own build, so install from source, with --no-cache-dir"
    raise ImportError(f"tilewave was built for {newest.target()}, but this is {found}: {remedy}.")
