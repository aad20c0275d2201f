"""`sources.yaml`: which files are pinned, and by which hash."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dd_harness.config import ConfigFile, FilePath, Mistake, Section
from dd_harness.errors import ConfigError
from dd_harness.urls import SecureUrl

Format = Literal["jsonl", "json", "csv", "tsv", "xlsx", "yaml", "xml", "markdown", "text"]

POSITION = "#"
"""In `id_from`, the record's position in the file."""


def is_url(given: object) -> bool:
    return isinstance(given, str) and given.lower().startswith(("https://", "http://"))


def _sha256(given: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", given):
        raise ValueError("give the 64 hex digits that `sha256sum` prints for the file")
    return given.lower()


def _pattern(given: str) -> str:
    try:
        if re.compile(given).match(""):
            raise ValueError("it matches the empty string")
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return given


def _encoding(given: str) -> str:
    try:
        "a".encode(given)
    except (LookupError, ValueError):
        raise ValueError("give an encoding such as utf-8, cp1250 or shift_jis") from None
    return given


def _delimiter(given: str) -> str:
    given = "\t" if given in ("tab", r"\t") else given
    if len(given) != 1 or given in '"\r\n':
        raise ValueError("give one character, or the word tab")
    return given


class Reading(Section):
    """What an import was told about its file. `source update` reads the next version alike."""

    format: Format | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    member: str | None = None
    key: str | None = None
    sheet: str | None = None
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    header_row: int | None = Field(None, ge=1)
    last_row: int | None = Field(None, ge=1)
    keep_case: bool = False
    quotes: Literal["syntax", "text"] | None = None
    id_from: tuple[str, ...] = ()


class Pin(Section):
    snapshot_refs: tuple[Annotated[str, Field(min_length=1, max_length=256)], ...] = Field(
        min_length=1
    )
    path: FilePath | None = None
    url: SecureUrl | None = Field(None, repr=False)
    id_field: str = Field(min_length=1)
    sha256: Annotated[str, AfterValidator(_sha256)]
    id_pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    origin: str | None = None
    licence: str | None = None
    date: str | None = None
    max_age_days: int | None = Field(None, ge=0)
    scope: str | None = Field(None, pattern=r"^\S+$")
    """The scope that a caller must have for a run to use this source."""
    tenants: tuple[str, ...] | None = Field(None, min_length=1)
    """The tenants to which it belongs. For any other it is not pinned. Unset: all share it."""
    read_as: Reading = Reading()

    def file(self, cache: Path) -> Path:
        """Where the pinned bytes are on this machine."""
        return self.path or cache / f"{self.sha256}.download"

    @model_validator(mode="before")
    @classmethod
    def _a_path_may_be_a_url(cls, given: Any) -> Any:
        if isinstance(given, dict) and is_url(given.get("path")) and not given.get("url"):
            return given | {"path": None, "url": given["path"]}
        return given

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.path and self.url:
            raise Mistake("the pin has both path and url; keep one", "url")
        if not self.path and not self.url:
            raise Mistake("path is missing; give the file's path, or its url")
        if self.max_age_days is not None:
            try:
                date.fromisoformat(self.date or "")
            except ValueError:
                cause = "max_age_days needs the copy's date, written like 2024-05-21"
                raise Mistake(cause, "date" if self.date else "max_age_days") from None
        return self


class SourcesFile(Section):
    sources: tuple[Pin, ...] = ()

    @model_validator(mode="after")
    def _refs_differ(self) -> Self:
        seen: set[str] = set()
        for position, pin in enumerate(self.sources):
            for ref in pin.snapshot_refs:
                if ref in seen:
                    cause = f"{ref!r} is pinned twice; a snapshot ref names one file"
                    raise Mistake(cause, "sources", position, "snapshot_refs")
                seen.add(ref)
        return self


def pin_named(path: Path, ref: str) -> Pin:
    pins = {r: pin for pin in ConfigFile(path).read(SourcesFile).sources for r in pin.snapshot_refs}
    if ref not in pins:
        raise ConfigError(
            path, None, f"{ref!r} is not pinned", f"it has {', '.join(pins) or 'none'}"
        )
    return pins[ref]
