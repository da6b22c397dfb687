"""A contender that refuses or fails gives a value, so that the others still run."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")

# The compiler puts these, on several lines, between a function and its error.
_PRINTED_ARGUMENTS = re.compile(r"\(\*\(.*?\): got ", re.DOTALL)


@dataclass(frozen=True)
class Failure:
    """Why a contender has no figure: "refused", "no memory", "wrong" or "fault", and details."""

    status: str
    reason: str


def attempt(action: Callable[[], T]) -> T | Failure:
    """Run `action`, and turn a refusal, an error or a lack of memory into a value."""
    # PyTorch gives a backend's reason for refusing as a warning, among ones on the other backends.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            return action()
        except torch.OutOfMemoryError:
            return Failure("no memory", "the GPU ran out of memory")
        except torch.AcceleratorError:
            raise  # A fault on the device spoils every later call as well.
        except Exception as error:  # A peer that compiles can raise anything.
            hints = [str(warning.message).split(" (Triggered internally")[0] for warning in caught]
            hints = [hint for hint in hints if not hint.endswith(("because:", "runtime disabled."))]
            return Failure("refused", " ".join([first_line(error), *hints]))


def first_line(error: Exception) -> str:
    """An error without the advice that follows it."""
    line, _, rest = str(error).strip().partition("\n")
    if line.endswith((" raised:", " fake tensor call")):  # The compiler gives the cause below.
        line += " " + _compilers_cause(rest)
    elif line == "Observed exception":  # Traced code raised or re-raised it. Advice comes first.
        line = _compilers_cause(rest.partition("debug context:")[2]) or line
    return line or type(error).__name__


def _compilers_cause(text: str) -> str:
    return _PRINTED_ARGUMENTS.sub(": ", text, count=1).partition("\n")[0].strip()
