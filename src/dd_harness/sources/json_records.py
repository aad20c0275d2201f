"""The records of a JSON or JSONL file, read one at a time whatever its size and shape."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from dd_harness.errors import ConfigError
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.shapes import Found, Keys, locate
from dd_harness.sources.table import MAX_RECORD_BYTES, id_of
from dd_sdk.documents import MAX_DEPTH, DocumentError, parse

_WINDOW = 2 * MAX_RECORD_BYTES
"""Characters that are always in view: a record, with room for its indentation."""
_SPACE = re.compile("[ \t\n\x1a\ufeff]*")
_LENIENT = json.JSONDecoder(parse_int=lambda digits: int(digits[:20]))


def json_records(file: SavedFile, id_field: str, key: str | None, lines: bool) -> Iterator[Found]:
    """With `lines` the file is named as JSONL, so a lone object with an id is a record."""
    with file.text() as text:
        scanner = _Scanner(file, text)
        keys: Keys | None = () if scanner.peek() == "[" and key is None else None
        if scanner.peek() and keys is None:
            outline = scanner.outline()
            if key or not (scanner.peek() or (lines and id_of(outline, id_field))):
                keys = locate(file, outline, id_field, key)
    with file.text() as text:
        scanner = _Scanner(file, text)
        while scanner.peek():
            if keys is None:
                yield Found(scanner.line, scanner.record())
            else:
                yield from scanner.under(keys)


class _Scanner:
    """Walks the arrays and objects around records, and leaves each record to the JSON parser."""

    def __init__(self, file: SavedFile, text: TextIO) -> None:
        self._file = file
        self._text = text
        self._buffer = ""
        self._at = 0
        self._ended = False
        self._passed = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space; none at the end."""
        while True:
            if not self._ended and len(self._buffer) - self._at < _WINDOW:
                more = self._text.read(_WINDOW)
                self._buffer, self._at, self._ended = self._buffer[self._at :] + more, 0, not more
                continue
            space = _SPACE.match(self._buffer, self._at)
            if not space or space.end() == self._at:
                return self._buffer[self._at : self._at + 1]
            self._advance(space.end())

    def record(self) -> Any:
        if (small := self._small()) is None:
            cause = f"the record is over the limit of {MAX_RECORD_BYTES} bytes"
            raise self._file.error(self.line, cause, "split it, or give --key")
        try:
            value = parse(self._buffer[self._at : small[1]])
        except DocumentError as error:
            raise self._file.error(self.line, str(error)) from None
        self._advance(small[1])
        return value

    def outline(self, depth: int = 0) -> Any:
        """Pass over a value, and give it with its long arrays and objects cut short."""
        if small := self._small():
            self._advance(small[1])
            return small[0]
        if depth > MAX_DEPTH or self.peek() not in ("{", "["):
            return self.record()
        is_array, room = self.peek() == "[", _WINDOW // (depth + 1)
        kept: dict[Any, Any] = {}
        for position, name in enumerate(self._members()):
            before = self._passed
            value = self.outline(depth + 1)
            size = self._passed - before
            if room > 0 and not (is_array and position >= 20):
                kept[position if is_array else name] = value
                room -= min(size, _WINDOW // 8)
        return list(kept.values()) if is_array else kept

    def under(self, keys: Keys) -> Iterator[Found]:
        if self.peek() not in ("{", "["):
            raise self._expected("an array or an object")
        line, reached = self.line, not keys
        for name in self._members():
            if not keys:
                yield Found(self.line, self.record(), name)
            elif name == keys[0]:
                reached = True
                yield from self.under(keys[1:])
            else:
                self.outline()
        if not reached:
            cause = f"this value has no key {keys[0]!r}, as the first one has"
            raise self._file.error(line, cause, "remove it, or import it by itself")

    def _members(self) -> Iterator[str | None]:
        """Stop before each value of the array or object that begins here, with its key."""
        close = "]" if self.peek() == "[" else "}"
        self._advance(self._at + 1)
        while self.peek() != close:
            name = None
            if close == "}":
                if self.peek() != '"':
                    raise self._expected("a key in double quotes")
                name = self.record()
                self._take(":")
            self.peek()
            yield name
            if self.peek() != close:
                self._take(",")
        self._advance(self._at + 1)

    def _small(self) -> tuple[Any, int] | None:
        """The value that begins here and where it ends, unless it runs out of view."""
        try:
            return _LENIENT.raw_decode(self._buffer, self._at)
        except RecursionError:
            cause = f"the nesting is deeper than the limit of {MAX_DEPTH}"
            raise self._file.error(self.line, cause) from None
        except json.JSONDecodeError as error:
            cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
            if cut and not self._ended:
                return None
            line = self.line + self._buffer.count("\n", self._at, error.pos)
            cause = f"not JSON ({error.msg.lower().removesuffix(' at')})"
            if line > self.line:
                cause += f" in the value that begins on line {self.line}"
            raise self._file.error(line, cause, "check its quotes, commas and brackets") from None

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._expected(repr(mark))
        self._advance(self._at + 1)

    def _expected(self, what: str) -> ConfigError:
        found = repr(self.peek()) if self.peek() else "the end of the file"
        return self._file.error(self.line, f"not JSON (expecting {what}, not {found})")

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._passed += to - self._at
        self._at = to
