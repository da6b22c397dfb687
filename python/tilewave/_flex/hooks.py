"""Puts tilewave behind FlexAttention's operators. Until `enable()`, every call passes through."""

from functools import partial

from tilewave._flex import compiled, eager
from tilewave._import_hook import when_imported
from tilewave._internals import flex


def _wrap_operators(*_: object) -> None:
    flex.PART.check()
    flex.wrap_eager_kernels(eager.forward, eager.backward)
    flex.wrap_calls(compiled.mark_call)


# Before the first enable(), so that a graph which is compiled by then gets its guard.
when_imported((flex.OPERATORS,), _wrap_operators)
when_imported(flex.LOWERINGS, partial(flex.wrap_lowerings, compiled.forward, compiled.backward))
