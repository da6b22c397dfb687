"""What the compiled library was built for, as the build recorded it beside the library."""

from pathlib import Path
from typing import NamedTuple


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

    def check_torch(self, version: str, cuda: str | None) -> None:
        """Raise ImportError unless the library fits this torch.

        torch's C++ interface changes with every minor release.
        """
        same_release = self.torch.split(".")[:2] == version.split(".")[:2]
        if same_release and self.cuda in (None, cuda and cuda.split(".")[0]):
            return
        found = f"torch {version}"
        if self.cuda is not None:
            found += f" with CUDA {cuda}" if cuda else " without CUDA"
        raise ImportError(
            f"tilewave was built for {self.target()}, but this is {found}: "
            "build and install tilewave again."
        )

    def target(self) -> str:
        return f"torch {self.torch}" + (f" with CUDA {self.cuda}" if self.cuda else "")

    def lack(self) -> str | None:
        """A sentence on why it has no kernels; None if it has them."""
        if self.obstacle is None:
            return None
        return f"tilewave was built without its kernels, since {self.obstacle}."

    def advice(self) -> str:
        """A sentence on how to get them."""
        return f"{self.remedy}, then build and install tilewave again."
