"""Turns bytes that a person saved into text. No other module chooses an encoding."""

import codecs
import math
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from dd_harness.base.errors import ConfigError

WINDOWS = "cp1252"

_UNMARKED = ("utf_16_le", "utf_16_be")
_UNICODE = ("utf_8", "utf_16", "utf_32", *_UNMARKED)
_MARKS = {
    codecs.BOM_UTF8: "utf_8",
    codecs.BOM_UTF32_LE: "utf_32_le",
    codecs.BOM_UTF32_BE: "utf_32_be",
    codecs.BOM_UTF16_LE: "utf_16_le",
    codecs.BOM_UTF16_BE: "utf_16_be",
}
"""The library's names leave out the byte order, which writing the text back needs."""


class Decoded(NamedTuple):
    text: str
    """Without its byte-order mark."""
    encoding: str
    mark: bytes = b""

    def encode(self, text: str) -> bytes:
        """Other text, saved as this was. A character that the encoding lacks is escaped."""
        return self.mark + text.encode(self.encoding, "backslashreplace")


def decode(raw: bytes, legacy: str = WINDOWS) -> Decoded | None:
    """Read UTF-8, UTF-16, UTF-32 or else the `legacy` encoding. None if the bytes are not text.

    Text holds no NUL, and UTF-16 without a mark begins with an ASCII character, as in YAML.
    """
    # The library's scores take short UTF-8 such as "id;n\n1;ÅÄÖ\n" for UTF-16, so they are not
    # used: it gives every encoding in which the bytes are valid, and Unicode comes first.
    valid = from_bytes(
        raw,
        steps=1,
        threshold=math.inf,
        cp_isolation=[*_UNICODE, legacy],
        preemptive_behaviour=False,
    )
    for match in sorted(valid, key=lambda match: match.encoding not in _UNICODE):
        text = str(match)
        if "\0" not in text and (match.encoding not in _UNMARKED or text[0].isascii()):
            mark = next(filter(raw.startswith, _MARKS)) if match.bom else b""
            return Decoded(text, _MARKS.get(mark, match.encoding), mark)
    return None


def text_of(raw: bytes, name: Path | str) -> str:
    """The text, or a `ConfigError` that calls the bytes by this name."""
    if decoded := decode(raw):
        return decoded.text
    raise ConfigError(name, None, "is not text", "save it as UTF-8")


def read_text(path: Path, max_bytes: int) -> str:
    """A whole file, or a `ConfigError` if it cannot be read, is too large or is not text."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
        raise ConfigError(str(path)[:200], None, cause, "check the path") from None
    if len(raw) > max_bytes:
        raise ConfigError(path, None, f"is over the limit of {max_bytes} bytes")
    return text_of(raw, path)
