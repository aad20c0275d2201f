"""The records of re3data XML, or of any XML that has one element for each record."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from xml.parsers import expat

from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.shapes import Found
from dd_harness.sources.table import MAX_RECORD_BYTES
from dd_sdk.documents import MAX_DEPTH, Json

_RE3DATA_IDS = ("id", "re3data.orgIdentifier")
"""What the registry's list and its full records call the same id."""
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
        text = "".join(self._text[element.start :]).strip() if element.has_text else ""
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
