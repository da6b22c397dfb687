"""The training text. Its bytes are the tokens, so there is no tokenizer to download."""

from pathlib import Path
from pydoc_data.topics import topics

from tilewave._commands.terminal import CommandError, import_optional

MIN_BYTES = 1000
MAX_BYTES = 16 * 2**20  # Ten times what the demo trains on; the rest of a file is left unread.


def bundled_text() -> bytes:
    """The language reference that ships with Python, for `help()`."""
    return "\n".join(topics[name] for name in sorted(topics)).encode()


def read_text(path: Path) -> bytes:
    """A text file in any encoding, as UTF-8 with Unix line ends."""
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from error

    encoding = import_optional("chardet", "--text").detect(data, max_bytes=MAX_BYTES)["encoding"]
    if encoding is None:
        raise CommandError(f"{name} is binary; the demo needs a text file")
    text = data.decode(encoding, errors="replace")  # The cut may fall inside a character.
    data = text.replace("\r\n", "\n").replace("\r", "\n").encode()

    if not data.strip():
        raise CommandError(f"{name} is empty; the demo needs at least {MIN_BYTES:,} bytes of text")
    if len(data) < MIN_BYTES:
        raise CommandError(
            f"{name} is too short: the demo needs {MIN_BYTES:,} bytes of text, and it has "
            f"{len(data):,}"
        )
    return data
