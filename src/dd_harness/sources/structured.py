"""Reads the records of JSON, JSONL, YAML and XML files.

A bare scalar is a number, a boolean or null only if JSON writes it back the same, so `007`, `1.10`,
`no` and `2024-05-21` stay text.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TextIO
from xml.parsers import expat

from dd_harness.base.errors import ConfigError
from dd_harness.base.yaml_reader import NULLS, YamlReader
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.table import MAX_RECORD_BYTES, id_of
from dd_sdk.documents import MAX_DEPTH, DocumentError, Json, parse
from dd_sdk.hashing import canonical

WHOLE = "."
"""The `--key` that says that the document is one record."""

Keys = tuple[str, ...]

_DEPTH = 4
"""How many keys deep the records are looked for."""


class Found(NamedTuple):
    """What a reader yields."""

    line: int
    record: Any
    key: str | None = None
    """The record's key, in an object keyed by id."""


def locate(file: SavedFile, document: Any, id_field: str, key: str | None) -> Keys | None:
    """The keys that lead to an array of records, or to an object keyed by id.

    `None` if the document is itself one record.
    """
    if key is not None:
        return None if key == WHOLE else _follow(file, document, key)
    if not isinstance(document, dict):
        return () if isinstance(document, list) else None
    keys = _infer(file, document, id_field)
    if keys:
        beside = []
        for name in keys:
            beside += [repr(other) for other in document if other != name]
            document = document[name]
        left = f"; left out: {', '.join(beside[:20])}" if beside else ""
        file.notes.append(f"the records are those under the key {'.'.join(keys)!r}{left}")
    return keys


def _infer(file: SavedFile, document: dict[str, Any], id_field: str) -> Keys | None:
    arrays = dict(_arrays(document, ()))
    with_ids = [keys for keys, items in arrays.items() if any(id_of(i, id_field) for i in items)]
    if _is_keyed(document):
        first, *others = document.values()
        alike = any(first.keys() & other.keys() for other in others)
        if alike or not (with_ids or (not others and _is_keyed(first))):
            return ()
    whole = [None] if id_of(document, id_field) else []
    keyed = [(name,) for name, value in document.items() if _is_keyed(value)]
    choices: list[Keys | None] = [*with_ids, *whole] or [*arrays, *keyed]
    if len(choices) > 1:
        named = " or ".join(f"--key {'.'.join(k) if k else WHOLE}" for k in choices[:8])
        cause = "the records could be in more than one place"
        raise file.error(None, cause, f"give {named}" + " (the whole as one)" * len(whole))
    if choices:
        return choices[0]
    return () if not document or any(type(v) is dict for v in document.values()) else None


def _is_keyed(value: Any) -> bool:
    return type(value) is dict and {type(item) for item in value.values()} == {dict}


def _arrays(document: dict[str, Any], above: Keys) -> Iterator[tuple[Keys, list[Any]]]:
    for name, value in document.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            yield (*above, name), value
        elif isinstance(value, dict) and len(above) < _DEPTH:
            yield from _arrays(value, (*above, name))


def _follow(file: SavedFile, document: Any, key: str) -> Keys:
    """Dots part keys, but a key may hold dots too."""
    keys: Keys = ()
    rest = key
    while rest:
        names = list(document) if isinstance(document, dict) else []
        fitting = [name for name in names if f"{rest}.".startswith(f"{name}.")]
        if not fitting:
            there = f"the keys there are {', '.join(map(repr, names[:20]))}" if names else ""
            raise file.error(None, f"has no key {key!r}", there or "leave out --key")
        name = max(fitting, key=len)
        keys, document, rest = (*keys, name), document[name], rest[len(name) + 1 :]
    if not isinstance(document, dict | list):
        raise file.error(None, f"the key {key!r} holds neither an array nor an object")
    return keys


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


MAX_YAML_BYTES = 2**24

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(NULLS),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,17})?")


def yaml_records(file: SavedFile, id_field: str, key: str | None) -> Iterator[Found]:
    text = file.whole_text(MAX_YAML_BYTES).rstrip("\x1a")
    read = partial(YamlReader, file.name, max_depth=MAX_DEPTH + _DEPTH, scalar=_bare)
    try:
        reader = read(text)
    except ConfigError:  # YAML allows no tab on an empty line, which editors leave
        if (trimmed := re.sub(r"(?m)^[ \t]+$", "", text)) == text:
            raise
        reader = read(trimmed)
    file.notes += (f"the tag {tag[:40]} was left out, and its value kept" for tag in reader.tags)
    for line, document in reader.documents:
        one_each = len(reader.documents) > 1 and isinstance(document, dict) and id_field in document
        keys = None if one_each and not key else locate(file, document, id_field, key)
        if keys is None:
            yield Found(line, document)
            continue
        for name in keys:
            document = document[name]
        for step in document if isinstance(document, dict) else range(len(document)):
            item_key = step if isinstance(step, str) else None
            yield Found(reader.line_of(document, [step]) or line, document[step], item_key)


def _bare(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        number = float(text) if "." in text else int(text)
        return number if canonical(number) == text.encode() else text
    return _WORDS.get(text, text)


_RE3DATA_IDS = ("id", "re3data.orgIdentifier")
"""What the registry's list and its full records call the same id."""
_MARKUP = frozenset({"b", "i", "u", "em", "strong", "sub", "sup", "br"})
_LINE_BREAKS = ("br", "lb")
_SCHEMA_INSTANCE = "http://www.w3.org/2001/XMLSchema-instance "


def xml_records(file: SavedFile, id_field: str, element: str | None) -> Iterator[Found]:
    builder = _Builder(file, element or "repository")
    count = 0
    # expat takes text as it is, so UTF-8 that is declared as something else is read rightly.
    with file.text() as text:
        while True:
            block = text.read(2**16)
            for found in builder.feed(block):
                known = [found.record[name] for name in _RE3DATA_IDS if name in found.record]
                if known and id_field in _RE3DATA_IDS:
                    found.record.setdefault(id_field, known[0])
                count += 1
                yield found
            if not block:
                break
    if not count:
        remedy = "name the element of a record with --key"
        raise file.error(None, f"has no <{builder.element}> element", remedy)
    if builder.left_out:
        names = ", ".join(f"<{name}>" for name in builder.left_out)
        file.notes.append(f"text outside any <{builder.element}> was left out: {names}")


@dataclass
class _Element:
    line: int
    fields: Json
    start: int
    """Where its text begins, among the pieces of the record's text."""
    has_text: bool = False
    """Of its own, beside that of its children."""

    def add(self, name: str, value: Any) -> None:
        if name not in self.fields:
            self.fields[name] = value
        elif isinstance(self.fields[name], list):
            self.fields[name].append(value)
        else:
            self.fields[name] = [self.fields[name], value]


class _Builder:
    def __init__(self, file: SavedFile, element: str) -> None:
        self.element = element
        self._file = file
        self._open: list[_Element] = []
        self._done: list[Found] = []
        self._text: list[str] = []
        self._around: list[str] = []
        self.left_out: dict[str, None] = {}
        """Elements that have text and stand in no record."""
        self._depth = 0
        self._unfinished = 0
        self._parser = expat.ParserCreate(namespace_separator=" ")
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._characters
        self._parser.StartDoctypeDeclHandler = self._doctype

    def feed(self, block: str) -> list[Found]:
        """The records that this block finishes. An empty block ends the document."""
        try:
            self._parser.Parse(block, not block)
        except expat.ExpatError as error:
            raise self._file.error(
                error.lineno, f"not XML ({expat.ErrorString(error.code)})"
            ) from None
        done, self._done = self._done, []
        self._unfinished = 0 if done else self._unfinished + len(block)
        if self._unfinished > 4 * MAX_RECORD_BYTES:
            cause = f"no <{self.element}> ends within {4 * MAX_RECORD_BYTES} characters"
            raise self._file.error(self._parser.CurrentLineNumber, cause, "check --key")
        return done

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        line = self._parser.CurrentLineNumber
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._file.error(line, f"the nesting is deeper than the limit of {MAX_DEPTH}")
        if self._open or _local(name) == self.element:
            self._open.append(_Element(line, {}, len(self._text)))
            for key, value in attributes.items():
                if not key.startswith(_SCHEMA_INSTANCE):
                    self._open[-1].add(_local(key), value)
        else:
            self._around.append(_local(name))

    def _characters(self, text: str) -> None:
        if self._open:
            self._text.append(text)
            self._open[-1].has_text |= not text.isspace()
        elif not text.isspace() and len(self.left_out) < 20:
            self.left_out[self._around[-1]] = None

    def _end(self, name: str) -> None:
        self._depth -= 1
        if not self._open:
            self._around.pop()
            return
        element = self._open.pop()
        # A sentence keeps the words that are marked up within it.
        only_markup = self._open and len(element.fields) > 1 and element.fields.keys() <= _MARKUP
        is_sentence = element.has_text or only_markup
        text = "".join(self._text[element.start :]).strip() if is_sentence else ""
        if _local(name) in _LINE_BREAKS and not text and self._open:
            self._text.append("\n")
        if text and (element.fields or not self._open):
            element.add("text", text)
        if self._open:
            self._open[-1].add(_local(name), element.fields or text)
        else:
            self._done.append(Found(element.line, element.fields))
            self._text.clear()

    def _doctype(self, name: str, system: str | None, public: str | None, internal: int) -> None:
        if system or internal:
            cause = "a DTD is not read, as its entities could stand for anything"
            raise self._file.error(self._parser.CurrentLineNumber, cause, "remove the DOCTYPE")


def _local(name: str) -> str:
    return name.rpartition(" ")[2]
