"""Undoes what a contender has patched into the model that all of them share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


def unwrapped(model: Any) -> Any:
    """The `transformers` model, from inside peft's wrapper if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@contextmanager
def restoring(owners: Iterable[object]) -> Iterator[None]:
    """At its end, each owner has the attributes that it had at its start, and no others."""
    saved = [(vars(owner), dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        for attributes, before in saved:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)
