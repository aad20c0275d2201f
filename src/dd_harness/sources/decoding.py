"""Streams a file of any size as text, whatever its encoding and line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TextIO

from dd_harness.base.errors import ConfigError
from dd_harness.base.text import WINDOWS, decode

_REMEDY = "save it as UTF-8, or give --encoding"
_BLOCK = 2**12
_MAX_SAMPLE = 2**24
_ENDS_A_CHARACTER = re.compile(rb"[^\xd8-\xdb][\0-\x7f]")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_WHOLE_WORD = re.compile("[\udc80-\udcff]{4,}")
_WORD = re.compile(r"[\w\x80-\uffff]{1,30}")
_MAX_SAMPLES = 8
_DECLARED = re.compile(
    rb"(?is)\s*(?:<\?xml[^>]*\sencoding|(?=<).*?<meta\s[^>]*charset)\s*=\s*[\"']?([\w.-]+)"
)
_BEYOND_ASCII = re.compile("[\x80-\udc7f\udd00-\U0010ffff]")


@dataclass
class SavedFile:
    path: Path
    name: str
    """What messages call it. The path may be that of an unpacked copy."""
    encoding: str | None = None
    """Found on first reading, unless it is given."""
    notes: list[str] = field(default_factory=list)
    """What was inferred about the file, for its owner to check."""
    _open: BinaryIO | None = None

    def error(self, line: int | None, cause: str, remedy: str = "") -> ConfigError:
        return ConfigError(self.name, line, cause, remedy)

    @property
    def position(self) -> int:
        """How many bytes have been read."""
        return self._open.tell() if self._open and not self._open.closed else 0

    def binary(self) -> BinaryIO:
        try:
            self._open = self.path.open("rb")
        except OSError as error:
            raise self.error(None, f"cannot be read ({error.strerror})", "check the path") from None
        return self._open

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Every line ends in a line feed, and there is no byte-order mark."""
        self.encoding = self.encoding or self._find_encoding()
        try:
            with io.TextIOWrapper(self.binary(), self.encoding) as text:
                if text.read(1) != "\ufeff":
                    text.seek(0)
                yield text
        except UnicodeError:
            if self.encoding == "utf_8":
                self._refuse_other_text()
            cause = f"is not {codecs.lookup(self.encoding).name} text"
            raise self.error(None, cause, _REMEDY) from None

    def whole_text(self, cap: int) -> str:
        with self.text() as text:
            if self.path.stat().st_size > cap:
                cause = f"is over the limit of {cap} bytes for its format"
                raise self.error(None, cause, "split it, or convert it to JSONL")
            return text.read()

    def _find_encoding(self) -> str:
        """A sample decides: the beginning, and where the file first leaves ASCII."""
        with self.binary() as file:
            sample = head = whole_characters(file, _BLOCK)
            while sample.isascii() and b"\0" not in head and (block := file.read(_BLOCK)):
                if not block.isascii():
                    sample += (block + whole_characters(file, 16 * _BLOCK)).replace(b"\0", b"")
        decoded = decode(sample, _declared(head) or WINDOWS)
        if decoded is None and b"\0" in head:
            line = head.count(b"\n", 0, head.index(0)) + 1
            raise self.error(line, "holds a NUL byte, so it is not text", "save it as UTF-8 text")
        if decoded is None or decoded.encoding == WINDOWS:
            self._refuse_other_text()
        if decoded is None:
            raise self.error(None, "is not in a known encoding", _REMEDY)
        if decoded.encoding == WINDOWS:
            self.notes.append(
                f"{self.name} is not UTF-8, and was read as Windows-1252: {_samples(decoded.text)}"
                "; if that is garbled, import it with --encoding, such as cp1250 (Central Europe)"
            )
        return decoded.encoding

    def _refuse_other_text(self) -> None:
        """Nearly any bytes are valid Windows-1252. Raise for those that it would garble."""
        first: dict[re.Pattern[str], int] = {}
        words: set[str] = set()
        line = 1
        with io.TextIOWrapper(self.binary(), "utf-8", "surrogateescape") as text:
            while len(first) < 2 and (block := text.read(2**20)):
                for kind in () if block.isascii() else (_NOT_UTF8, _BEYOND_ASCII):
                    if kind not in first and (found := kind.search(block)):
                        first[kind] = line + block.count("\n", 0, found.start())
                if len(words) < 2:
                    words.update(_WHOLE_WORD.findall(block))
                line += block.count("\n")
        if len(first) == 2:
            cause = f"this line is not UTF-8, though line {first[_BEYOND_ASCII]} is"
            raise self.error(first[_NOT_UTF8], cause, _REMEDY)
        if len(words) > 1:  # no Western language has words of accented letters alone
            cause = "is neither UTF-8 nor in a Western alphabet"
            raise self.error(first[_NOT_UTF8], cause, "give --encoding, such as cp1251 or gbk")


def _samples(text: str) -> str:
    """A word for each accent, since only a reader can tell 'Genève' from a garbled 'Dvoøák'."""
    words: dict[str, str] = {}
    for word in _WORD.findall(text):
        for accent in _BEYOND_ASCII.findall(word):
            words.setdefault(accent, word)
    return ", ".join(map(repr, list(dict.fromkeys(words.values()))[:_MAX_SAMPLES]))


def whole_characters(file: BinaryIO, size: int) -> bytes:
    """Read `size` bytes, and on to where no encoding has a character cut in two."""
    read = bytearray(file.read(size + -size % 4))
    while not _ENDS_A_CHARACTER.match(read[-2:]) and len(read) < _MAX_SAMPLE:
        if not (more := file.read(4)):
            break
        read += more
    return bytes(read)


def _declared(head: bytes) -> str | None:
    """The encoding that XML or HTML states, unless it is one that Windows-1252 is often called."""
    found = _DECLARED.match(head)
    if not found:
        return None
    try:
        name = codecs.lookup(found[1].decode()).name
        b"<".decode(name)  # some codecs are not for text
    except (LookupError, UnicodeError):
        return None
    return None if name.startswith("utf") or name in ("ascii", "iso8859-1") else name
