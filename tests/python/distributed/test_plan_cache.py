"""The plan cache: whatever is on disk, or cannot be, costs one warning at most."""

import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tilewave.distributed import _cache
from tilewave.distributed._cache import load, store

SUBJECT = {"gpu": "H100", "ranks": 2, "shape": (8192, 4096)}
VERSIONS = {"tilewave": "0.1.0", "nccl": 22809}
VALUE = {"cuts": [256, 1024], "microseconds": 12.5}

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWAVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_cache, "_warned", set())
    return tmp_path / "plans"


@pytest.fixture
def entry(folder):
    store(SUBJECT, VERSIONS, VALUE)
    (path,) = folder.iterdir()
    return path


def assert_one_warning(pattern, versions=VERSIONS):
    with pytest.warns(RuntimeWarning, match=pattern) as caught:
        assert [load(SUBJECT, versions) for _ in range(2)] == [None, None]
    assert len(caught) == 1


def test_a_value_comes_back_and_a_miss_is_silent(capsys):
    assert load(SUBJECT, VERSIONS) is None
    store(SUBJECT, VERSIONS, VALUE)
    assert load(dict(reversed(SUBJECT.items())), VERSIONS) == VALUE
    assert load({**SUBJECT, "ranks": 4}, VERSIONS) is None
    store(SUBJECT, VERSIONS, {2: "a", 10: "b"})
    assert load(SUBJECT, VERSIONS) == {"2": "a", "10": "b"}
    assert capsys.readouterr().err == ""


def test_the_format(entry):
    fields = json.loads(entry.read_text())
    assert [*fields] == ["format_version", "subject", "versions", "value", "checksum"]
    assert (fields["format_version"], fields["versions"], fields["value"]) == (1, VERSIONS, VALUE)


def test_the_default_folders(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWAVE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    for xdg, parent in [(str(tmp_path / "xdg"), "xdg"), ("", ".cache")]:
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        store(SUBJECT, VERSIONS, VALUE)
        assert len([*(tmp_path / parent / "tilewave" / "plans").iterdir()]) == 1


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "binary": lambda path: path.write_bytes(bytes(range(255, -1, -1))),
    "a list": lambda path: path.write_text("[1]"),
    "no value": lambda path: path.write_text('{"format_version": 1}'),
    "deeply nested": lambda path: path.write_text("[" * 200_000),
    "edited": lambda path: path.write_text(path.read_text().replace("1024", "1280")),
    "another's": lambda path: path.write_text(json.dumps(_cache._entry({}, VERSIONS, VALUE))),
    "huge": lambda path: os.truncate(path, 1 << 30),
    "a directory": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_reported_and_replaced(entry, damage):
    DAMAGE[damage](entry)
    assert_one_warning(f"{entry.name} is damaged")
    store(SUBJECT, VERSIONS, VALUE)
    assert load(SUBJECT, VERSIONS) == VALUE


def test_another_format_version(entry):
    entry.write_text('{"format_version": 2}')
    assert_one_warning("has format version 2, not 1")


@pytest.mark.usefixtures("entry")
def test_a_stale_entry_is_reported_and_kept():
    newer = {**VERSIONS, "nccl": 22902}
    assert_one_warning("is stale", newer)
    store(SUBJECT, newer, 7)
    assert (load(SUBJECT, newer), load(SUBJECT, VERSIONS)) == (7, VALUE)


def use_twice():
    for ranks in (2, 4):
        assert load({"ranks": ranks}, VERSIONS) is None
        store({"ranks": ranks}, VERSIONS, VALUE)


def test_an_unwritable_folder(folder):
    folder.write_text("")  # Permissions would not stop root.
    with pytest.warns(RuntimeWarning, match="cannot write .* TILEWAVE_CACHE_DIR") as caught:
        use_twice()
    assert len(caught) == 1


def test_a_failed_write_leaves_the_old_entry_and_no_draft(entry, folder, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.warns(RuntimeWarning, match="No space left"):
        store(SUBJECT, VERSIONS, 7)
    assert ([*folder.iterdir()], load(SUBJECT, VERSIONS)) == ([entry], VALUE)


def test_no_home_directory(monkeypatch):
    def fail():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("TILEWAVE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", fail)
    with pytest.warns(RuntimeWarning, match="home directory") as caught:
        use_twice()
    assert len(caught) == 1


def test_a_warning_that_is_an_error_is_printed_instead(entry, capsys):
    entry.write_text("{")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert load(SUBJECT, VERSIONS) is None
    assert "is damaged" in capsys.readouterr().err


def test_concurrent_writers_never_show_a_mixture(entry, folder, capsys):
    values = [[writer] * 3000 * writer for writer in range(1, 5)]

    def write_and_read(value):
        for _ in range(15):
            store(SUBJECT, VERSIONS, value)
            assert load(SUBJECT, VERSIONS) in values

    with ThreadPoolExecutor(len(values)) as threads:
        list(threads.map(write_and_read, values))
    assert ([*folder.iterdir()], capsys.readouterr().err) == ([entry], "")
