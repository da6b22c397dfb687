"""PyTorch's private names. The rest of the package uses none, and takes what it needs from here.

Each module declares the names of one part of tilewave, so that one which a release of torch drops
stops that part alone. `test_internals.py` looks every name up. Where a change would pass in
silence, a comment names the test that notices it.
"""

import sys
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch


def lacking(part: str, path: str) -> ImportError:
    return ImportError(
        f"{part} needs {path.replace(':', '.')}, which torch {torch.__version__} does not have: "
        "install a newer tilewave, or a torch that its docs/install.md lists."
    )


class Name:
    """A private name, written "module:attribute.attribute". It is looked up when it is used."""

    def __init__(self, part: str, path: str) -> None:
        self._part, self._path = part, path
        self.module, attributes = path.split(":")
        self._read = attrgetter(attributes)

    def peek(self) -> Any:
        """Its value, or None if it is gone or its module has not been imported that far."""
        try:
            return (module := sys.modules.get(self.module)) and self._read(module)
        except AttributeError:
            return None

    def get(self) -> Any:
        """Its value, for which the module is imported if need be. Raises ImportError."""
        if (value := self.peek()) is not None:
            return value
        try:
            return self._read(import_module(self.module))
        except (ImportError, AttributeError) as error:
            raise lacking(self._part, self._path) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)


class Part:
    """The names that one part of tilewave needs."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.names: list[Name] = []

    def declare(self, path: str) -> Name:
        self.names.append(Name(self.title, path))
        return self.names[-1]

    def require(self, path: str) -> Any:
        """Declare a name, and give its value at once."""
        return self.declare(path).get()

    def check(self) -> None:
        """Raise ImportError if a name is gone from a module that has been imported to its end."""
        for name in self.names:
            module = sys.modules.get(name.module)
            if module is not None and not getattr(module.__spec__, "_initializing", False):
                name.get()
