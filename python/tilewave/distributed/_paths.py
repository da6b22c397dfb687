"""Chooses the path that serves a call."""

from tilewave.distributed import _plain
from tilewave.distributed._call import Call, Result
from tilewave.distributed._group import Group


def run(group: Group, call: Call) -> Result:
    return _plain.run(group.process_group, call)
