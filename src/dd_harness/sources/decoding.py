"""A file that somebody saved, as text: whatever its encoding and line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TextIO

from dd_harness.base.errors import ConfigError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_WHOLE_WORD = re.compile("[\udc80-\udcff]{4,}")
_DECLARED = re.compile(rb"\s*<\?xml[^>]*\sencoding\s*=\s*[\"']([\w.-]+)")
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
            cause = f"is not {self.encoding.removesuffix('-sig')} text"
            raise self.error(None, cause, "save it as UTF-8, or give --encoding") from None

    def whole_text(self, cap: int) -> str:
        with self.text() as text:
            if self.path.stat().st_size > cap:
                cause = f"is over the limit of {cap} bytes for its format"
                raise self.error(None, cause, "split it, or convert it to JSONL")
            return text.read()

    def _find_encoding(self) -> str:
        with self.binary() as file:
            head = file.read(4096)
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(1, len(head) // 16, 4 * min(even, odd)):
            return "utf-16-be" if even > odd else "utf-16-le"
        if even or odd:
            line = head.count(b"\n", 0, head.index(0)) + 1
            raise self.error(line, "holds a NUL byte, so it is not text", "save it as UTF-8 text")
        return self._utf8_or_another(_declared(head))

    def _utf8_or_another(self, declared: str | None) -> str:
        """The whole file decides: its only accent may be on the last line."""
        first: dict[re.Pattern[str], int] = {}
        words: set[str] = set()
        line = 1
        with io.TextIOWrapper(self.binary(), "utf-8", "surrogateescape") as text:
            while len(first) < 2 and (block := text.read(2**20)):
                for kind in () if block.isascii() else (_NOT_UTF8, _BEYOND_ASCII):
                    if kind not in first and (found := kind.search(block)):
                        first[kind] = line + block.count("\n", 0, found.start())
                if _NOT_UTF8 in first and len(words) < 2:
                    words.update(_WHOLE_WORD.findall(block))
                line += block.count("\n")
        if _NOT_UTF8 not in first:
            return "utf-8"
        if declared:
            return declared
        if _BEYOND_ASCII in first:
            cause = f"this line is not UTF-8, though line {first[_BEYOND_ASCII]} is"
            raise self.error(first[_NOT_UTF8], cause, "save it as UTF-8, or give --encoding")
        if len(words) > 1:  # no Western language has words of accented letters alone
            cause = "is neither UTF-8 nor in a Western alphabet"
            raise self.error(first[_NOT_UTF8], cause, "give --encoding, such as cp1251 or gbk")
        self.notes.append(f"{self.name} is not UTF-8, and was read as Windows-1252")
        return "cp1252"


def _declared(head: bytes) -> str | None:
    """The encoding that XML states, unless it is one that Windows-1252 is often called."""
    found = _DECLARED.match(head)
    if not found:
        return None
    try:
        name = codecs.lookup(found[1].decode()).name
        b"<".decode(name)  # some codecs are not for text
    except (LookupError, UnicodeError):
        return None
    return None if name.startswith("utf") or name in ("ascii", "iso8859-1") else name
