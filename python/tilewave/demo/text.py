"""The training text. Its bytes are the tokens, so there is no tokenizer to download."""

import codecs
import re
from pathlib import Path
from pydoc_data.topics import topics

from tilewave._commands.terminal import CommandError

MIN_BYTES = 1000
MAX_BYTES = 16 * 2**20  # Ten times what the demo trains on; the rest of a file is left unread.

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_MAX_CONTROL_SHARE = 0.02  # Compressed data has 10%.


def bundled_text() -> bytes:
    """The language reference that ships with Python, for `help()`."""
    return "\n".join(topics[name] for name in sorted(topics)).encode()


def read_text(path: Path) -> bytes:
    """A text file's bytes, with Unix line ends and no byte-order mark.

    UTF-16 and UTF-32 become UTF-8. Any other encoding trains as it is.
    """
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from error

    for encoding, marks in _WIDE_ENCODINGS.items():
        if data.startswith(marks):
            data = data.decode(encoding, errors="replace").encode()
            break
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    if not data.strip():
        raise CommandError(f"{name} is empty; the demo needs at least {MIN_BYTES:,} bytes of text")
    if len(_CONTROL_BYTE.findall(data)) > _MAX_CONTROL_SHARE * len(data):
        raise CommandError(
            f"{name} is binary, or UTF-16 without a byte-order mark; save it as UTF-8 text"
        )
    if len(data) < MIN_BYTES:
        raise CommandError(
            f"{name} is too short: the demo needs {MIN_BYTES:,} bytes of text, and it has "
            f"{len(data):,}"
        )
    return data
