"""Measurements on disk, one JSON file each. Nothing here raises: the other ranks are waiting."""

import hashlib
import json
import os
import stat
import sys
import uuid
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

_FORMAT_VERSION = 1
_MOST_BYTES = 16 << 20

_warned: set[str] = set()


class _Unusable(Exception):
    """Completes the sentence "the entry ..."."""


def _warn(message: str, topic: str | None = None) -> None:
    """Once in a process for each topic, which is the message itself by default."""
    if (topic := topic or message) in _warned:
        return
    _warned.add(topic)
    message = f"tilewave: {message}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    except Exception:  # Warnings are errors.
        with suppress(Exception):
            print(message, file=sys.stderr)


def _folder() -> Path:
    if chosen := os.environ.get("TILEWAVE_CACHE_DIR"):
        return Path(chosen).expanduser() / "plans"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewave" / "plans"


def _warn_of_folder(verb: str, error: Exception) -> None:
    reason = error.strerror if isinstance(error, OSError) and error.strerror else error
    where = "the plan cache"
    with suppress(Exception):
        where += f" in {_folder()}"
    _warn(
        f"cannot {verb} {where} ({reason}), so every run measures again. Set TILEWAVE_CACHE_DIR "
        "to a folder that you can write to.",
        topic=where,  # One warning for a bad folder, not two for each shape.
    )


def _digest(value: Any) -> str:
    # Hashed as it will be read back: JSON turns keys into strings, which sort differently.
    text = json.dumps(json.loads(json.dumps(value)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _name(subject: dict[str, Any], versions: dict[str, Any]) -> str:
    return f"{_digest(subject)[:24]}-{_digest(versions)[:16]}.json"


def _entry(subject: dict[str, Any], versions: dict[str, Any], value: Any) -> dict[str, Any]:
    return {
        "format_version": _FORMAT_VERSION,
        "subject": subject,
        "versions": versions,
        "value": value,
        "checksum": _digest([subject, versions, value]),
    }


def _read(path: Path, subject: dict[str, Any], versions: dict[str, Any]) -> Any:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
        raise _Unusable("is damaged (it is not a file)")
    if status.st_size > _MOST_BYTES:
        raise _Unusable(f"is damaged (it has {status.st_size} bytes)")
    try:
        entry = json.loads(path.read_bytes())
        if (found := entry["format_version"]) != _FORMAT_VERSION:
            raise _Unusable(f"has format version {found!r:.20}, not {_FORMAT_VERSION}")
        if _digest(entry) != _digest(_entry(subject, versions, entry["value"])):
            raise _Unusable("is damaged (its checksum is wrong)")
    except (ValueError, TypeError, KeyError, RecursionError):
        raise _Unusable("is damaged (it is not the JSON of an entry)") from None
    return entry["value"]


def load(subject: dict[str, Any], versions: dict[str, Any]) -> Any | None:
    """The value stored for `subject` under `versions`, or None. Only a plain miss is silent."""
    try:
        path = _folder() / _name(subject, versions)
        try:
            return _read(path, subject, versions)
        except (FileNotFoundError, NotADirectoryError):
            others = path.parent.glob(f"{path.name.partition('-')[0]}-*.json")
            if any(other != path for other in others):  # Ours may have been written meanwhile.
                _warn(
                    f"the plan cache in {path.parent} is stale: it was measured with other "
                    "library versions or settings. Measuring again."
                )
        except _Unusable as problem:
            _warn(f"the plan cache's entry {path} {problem}. Measuring again.")
    except Exception as error:
        _warn_of_folder("read", error)
    return None


def store(subject: dict[str, Any], versions: dict[str, Any], value: Any) -> None:
    """Keep `value`. Entries for other versions stay: environments may share the folder."""
    try:
        path = _folder() / _name(subject, versions)
        text = json.dumps(_entry(subject, versions, value))
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            path.rmdir()  # An empty directory in the entry's place.
        # No fsync: what a crash leaves of the file fails its checksum.
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            draft.write_text(text)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except Exception as error:
        _warn_of_folder("write", error)
