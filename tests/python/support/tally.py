"""Counts the calls of one test, and reports all that is wrong with them together."""

import pytest


class Tally:
    def __init__(self):
        self.calls = 0
        self.forward_only_calls = 0
        self._failures = []

    def run(self, title, attempt):
        """`attempt()` gives a call's results, which are returned, and a line for each fault."""
        try:
            results, lines = attempt()
        except (RuntimeError, ValueError, AssertionError) as error:
            raise RuntimeError(f"in {title}") from error
        self.calls += 1
        if lines:
            self._failures.append("\n  ".join([title, *lines]))
        return results

    def assert_passed(self):
        __tracebackhide__ = True
        if self._failures:
            summary = f"{len(self._failures)} of {self.calls} calls failed"
            titles = [failure.partition("\n")[0] for failure in self._failures[4:12]]
            pytest.fail("\n".join([summary, *self._failures[:4], *titles]), pytrace=False)
        assert self.calls > 0
