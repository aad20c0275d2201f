"""Reads a YAML file into a model, and names the line of any mistake.

Every scalar is read as text and the model gives it its type, so `no`, `1.10` and `2024-05-21` stay
what they look like wherever an id is wanted.
"""

import codecs
import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from dd_harness.base.errors import ConfigError

MAX_FILE_BYTES = 2**20
MAX_VALUES = 100_000
"""Values in one file once its aliases are expanded."""
MAX_DEPTH = 32

Place = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})


class Mistake(ValueError):
    """Raised by a validator to point at a place below the value that it validates."""

    def __init__(self, cause: str, *below: str | int) -> None:
        super().__init__(cause)
        self.below = below


class Section(BaseModel):
    """A mapping in a configuration file. An unknown key is an error; an empty one is left out."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,  # a process reads few of the kinds of file, and building takes time
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key).lower(), cls.model_fields, 1)
                known = ", ".join(cls.model_fields)
                remedy = f"did you mean {close[0]!r}?" if close else f"the keys are {known}"
                raise Mistake(f"unknown key {key!r}; {remedy}", key)
        return {key: value for key, value in given.items() if value is not None}


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


FilePath = Annotated[Path, AfterValidator(_beside_the_file)]
"""A path, relative to the file that names it."""


def _split(given: Any) -> Any:
    return given.replace(",", " ").split() if isinstance(given, str) else given


Words = Annotated[tuple[str, ...], BeforeValidator(_split)]
"""A list, which a variable gives with commas or spaces between."""


class ConfigFile:
    """A parsed file that remembers where each value stood."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Place, int] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0
        self.document = self._parse(self._text())

    def read(self, model: type[M]) -> M:
        """The file as a model, or a `ConfigError` for its first mistake."""
        context = {"folder": self.path.absolute().parent}
        try:
            return model.model_validate(self.document, context=context)
        except ValidationError as error:
            raise self.error(*explain(error.errors()[0])) from None

    def error(self, place: Place, cause: str, remedy: str = "") -> ConfigError:
        """An error at the line of `place`, or of the nearest value around it."""
        while place and place not in self._lines:
            place = place[:-1]
        return ConfigError(self.path, self._lines.get(place, 1), cause, remedy)

    def _text(self) -> str:
        try:
            with self.path.open("rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            cause = f"cannot be read ({error.strerror})"
            raise ConfigError(self.path, None, cause, "check the path") from None
        if len(raw) > MAX_FILE_BYTES:
            raise ConfigError(self.path, None, f"is over the limit of {MAX_FILE_BYTES} bytes")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
            try:
                text = raw.decode(encoding)
            except UnicodeDecodeError:
                continue
            return "\n".join(line.rstrip(" \t") for line in re.split(r"\r\n|\r|\n", text))
        raise ConfigError(self.path, None, "is not text", "save it as UTF-8")

    def _parse(self, text: str) -> Any:
        events = yaml.parse(text, Loader=_LOADER)
        documents = []
        try:
            for event in events:
                if isinstance(event, yaml.NodeEvent):
                    document = self._value(event, events, ())
                    if document is not None:
                        documents.append(document)
                    if len(documents) > 1:
                        raise self._at(event, "a second document begins", "keep one in a file")
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            tabbed = re.match(r" *\t", [*text.split("\n"), ""][line - 1])
            remedy = "indent with spaces, not tabs" if tabbed else "check indentation and quotes"
            raise ConfigError(self.path, line, f"not YAML ({error.problem})", remedy) from None
        except yaml.YAMLError:
            cause = "holds a control character"
            raise ConfigError(self.path, None, cause, "save it as UTF-8 text") from None
        return documents[0] if documents else {}

    def _value(self, event: Any, events: Iterator[Any], place: Place) -> Any:
        self._lines.setdefault(place, event.start_mark.line + 1)
        before = self._values
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._at(event, f"the alias *{event.anchor} has no finished anchor")
            value, size = self._anchors[event.anchor]
            self._count(event, size)
            return value
        self._count(event, 1)
        if len(place) > MAX_DEPTH:
            raise self._at(event, f"the nesting is deeper than the limit of {MAX_DEPTH}")
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(events), yaml.SequenceEndEvent):
                value.append(self._value(item, events, (*place, len(value))))
        else:
            value = self._mapping(events, place)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, events: Iterator[Any], place: Place) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(key := next(events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._at(key, "a key is not plain text")
            inner = (*place, key.value)
            if key.value in mapping:
                first = f"it first stands on line {self._lines[inner]}"
                raise self._at(key, f"duplicate key {key.value!r}", first)
            self._lines[inner] = _line(key)
            mapping[key.value] = self._value(next(events), events, inner)
        merged = mapping.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise self.error((*place, "<<"), "<< merges only mappings")
            mapping = base | mapping
        return mapping

    def _count(self, event: Any, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            cause = f"with its aliases expanded the file has over {MAX_VALUES} values"
            raise self._at(event, cause, "use fewer aliases")

    def _at(self, event: Any, cause: str, remedy: str = "") -> ConfigError:
        return ConfigError(self.path, _line(event), cause, remedy)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def explain(error: ErrorDetails) -> tuple[Place, str]:
    """A pydantic error as its place and a plain cause."""
    place = tuple(part for part in error["loc"] if part != "[key]")
    name = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place).lstrip(".")
    raised = error.get("ctx", {}).get("error")
    if isinstance(raised, Mistake):
        return (*place, *raised.below), str(raised)
    if error["type"] == "missing":
        return place, f"{name} is missing"
    wanted = str(raised) if raised else re.sub(r"^\w+ should", "it should", error["msg"])
    if error["type"] in ("model_type", "dict_type"):
        wanted = "it should be a mapping of keys to values"
    if error["type"] in ("tuple_type", "list_type", "frozen_set_type"):
        wanted = "it should be a list"
    found = "empty" if error["input"] is None else repr(error["input"])[:60]
    return place, f"{name or 'the file'} is {found}; {wanted}"
