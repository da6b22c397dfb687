"""The statuses of contenders. One that refuses or fails drops out, and the others still run."""

import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

import torch

from tilewave.bench.output import Json


class _Named(Protocol):
    @property
    def name(self) -> str: ...


C = TypeVar("C", bound=_Named)
T = TypeVar("T")

# The compiler puts these, on several lines, between a function and its error.
_PRINTED_ARGUMENTS = re.compile(r"\(\*\(.*?\): got ", re.DOTALL)


@dataclass(frozen=True)
class Failure:
    """Why a contender has no figure: "refused", "no memory", "wrong" or "fault", and details."""

    status: str
    reason: str


class WrongResultError(Exception):
    """A contender's results have failed their check."""


class Roster(Generic[C]):
    """The contenders of one measurement, and why each that has dropped out did so."""

    def __init__(self, contenders: Iterable[C]) -> None:
        self._failures: dict[C, Failure | None] = dict.fromkeys(contenders)

    def guarded(self, contender: C, action: Callable[[], T]) -> Callable[[], T | None]:
        """`action`, but it gives None if it fails or the contender has failed before."""

        def run() -> T | None:
            if self._failures[contender] is None:
                if not isinstance(outcome := attempt(action), Failure):
                    return outcome
                self._failures[contender] = outcome
            return None

        return run

    def turns(self, action: Callable[[C], T]) -> dict[C, Callable[[], T | None]]:
        """Each contender's guarded `action`, for `take_turns`."""
        return {each: self.guarded(each, partial(action, each)) for each in self._failures}

    def each(self, action: Callable[[C], T]) -> dict[C, T]:
        """What `action` gives for each contender that has not failed."""
        outcomes = {each: turn() for each, turn in self.turns(action).items()}
        return {each: outcome for each, outcome in outcomes.items() if outcome is not None}

    def results(self, figures: Callable[[C], Json]) -> Json:
        """A report's `results`: by name, "ok" with `figures`, or another status with its reason."""
        measured = self.each(figures)
        return {
            each.name: asdict(failure) if failure else {"status": "ok"} | measured[each]
            for each, failure in self._failures.items()
        }


class FaultGuard:
    """A fault loses the device to this process, so nothing is run after one."""

    def __init__(self) -> None:
        self._fault: Failure | None = None

    def run(self, name: str, action: Callable[[], T]) -> T | Failure:
        """What `action` gives, or the fault that came during it or before."""
        if self._fault is None:
            try:
                return action()
            except torch.AcceleratorError as error:
                self._fault = Failure("fault", f"during {name}: {first_line(error)}")
        return self._fault


def attempt(action: Callable[[], T]) -> T | Failure:
    """Run `action`, and turn a wrong result, a refusal or a lack of memory into a value."""
    # PyTorch gives a backend's reason for refusing as a warning, among ones on the other backends.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            return action()
        except WrongResultError as error:
            return Failure("wrong", str(error))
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
