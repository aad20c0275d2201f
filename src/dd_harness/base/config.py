"""Reads a YAML file into a model, and names the line of any mistake.

Every scalar is read as text and the model gives it its type, so `no`, `1.10` and `2024-05-21` stay
what they look like wherever an id is wanted.
"""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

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
from dd_harness.base.text import read_text
from dd_harness.base.yaml_reader import YamlReader

MAX_FILE_BYTES = 2**20
MAX_VALUES = 100_000
"""Values in one file once its aliases are expanded."""
MAX_DEPTH = 32

Place = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)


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


def beside_the_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


FilePath = Annotated[Path, AfterValidator(beside_the_file)]
"""A path, relative to the file that names it."""


def _split(given: Any) -> Any:
    return given.replace(",", " ").split() if isinstance(given, str) else given


Words = Annotated[tuple[str, ...], BeforeValidator(_split)]
"""A list, which a variable gives with commas or spaces between."""


class ConfigFile:
    """A parsed file that remembers where each value stood."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Editors leave tabs at the ends of lines, where YAML does not always allow them.
        lines = re.split(r"\r\n|\r|\n", read_text(path, MAX_FILE_BYTES))
        text = "\n".join(line.rstrip(" \t") for line in lines).rstrip("\x1a")
        self._reader = YamlReader(path, text, max_depth=MAX_DEPTH, max_values=MAX_VALUES)
        self.document: Any
        (self._first_line, self.document), *others = self._reader.documents or [(1, {})]
        if others:
            raise ConfigError(path, others[0][0], "a second document begins", "keep one in a file")

    def read(self, model: type[M]) -> M:
        """The file as a model, or a `ConfigError` for its first mistake."""
        context = {"folder": self.path.absolute().parent}
        try:
            return model.model_validate(self.document, context=context)
        except ValidationError as error:
            raise self.error(*explain(error.errors()[0])) from None

    def error(self, place: Place, cause: str, remedy: str = "") -> ConfigError:
        """An error at the line of `place`, or of the nearest value around it."""
        line = self._reader.line_of(self.document, place) or self._first_line
        return ConfigError(self.path, line, cause, remedy)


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
    if raised and isinstance(error["input"], dict):  # a whole mapping says nothing when quoted
        return place, f"{name}: {wanted}" if name else wanted
    if error["type"] == "string_too_short" and not error["input"]:
        return place, f"{name} is empty; fill it in"
    found = "empty" if error["input"] is None else repr(error["input"])[:60]
    return place, f"{name or 'the file'} is {found}; {wanted}"
