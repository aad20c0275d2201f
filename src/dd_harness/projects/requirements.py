"""What a repository asks of a deposit: a standard, with the repository's overrides laid on it."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from dd_harness.config import ConfigFile, Mistake, Section, Words
from dd_harness.errors import ConfigError
from dd_harness.projects.fields import FieldName
from dd_harness.urls import HttpUrl
from dd_sdk.documents import MAX_INTEGER

FALLBACK = "datacite"

Level = Literal["required", "recommended", "optional"]
Most = Annotated[int, Field(ge=1, le=MAX_INTEGER)]


class Rule(Section):
    level: Level
    page: HttpUrl
    """Where the fact comes from."""
    note: str = Field("", max_length=500)


class Described(Rule):
    least: int = Field(1, ge=1)
    """How many values the field must have."""


class Document(Rule):
    names: Words = Field(min_length=1)
    """Patterns such as `readme*`, of which one file's name must match one."""


class Format(Rule):
    avoid: Words = ()
    only: Words = ()

    @model_validator(mode="after")
    def _one_list(self) -> Self:
        if bool(self.avoid) == bool(self.only):
            raise Mistake("give either avoid or only, with patterns such as '*.rar'")
        return self


class Limit(Rule):
    most: Most


class Licence(Rule):
    allowed: Words = ()
    """SPDX ids. With none, any licence will do."""


class Requirements(Section):
    name: str = Field(min_length=1, max_length=200)
    standard: str | None = Field(None, pattern=r"^[A-Za-z0-9][\w.-]{0,99}$")
    fields: dict[FieldName, Described] = Field(default_factory=dict)
    documents: dict[str, Document] = Field(default_factory=dict)
    formats: dict[str, Format] = Field(default_factory=dict)
    sizes: dict[Literal["files", "total_bytes", "file_bytes"], Limit] = Field(default_factory=dict)
    licence: Licence | None = None


class Merged(NamedTuple):
    requirements: Requirements
    files: dict[str, bytes]
    """The sets that went into it, by their paths in the folder, the standard first."""


def requirements_for(folder: Path, re3data: str) -> Merged:
    """An override's rule replaces the standard's rule of the same name, whole."""
    own = folder / "overrides" / f"{re3data}.yaml"
    if not own.exists() and own.with_suffix(".yml").exists():
        own = own.with_suffix(".yml")
    override = ConfigFile(own).read(Requirements) if own.exists() else None
    base = folder / "standards" / f"{(override and override.standard) or FALLBACK}.yaml"
    merged = ConfigFile(base).read(Requirements)
    if merged.standard:
        raise ConfigError(base, None, "a standard names another", "only an override may")
    if override:
        kinds = ("fields", "documents", "formats", "sizes")
        laid = {kind: getattr(merged, kind) | getattr(override, kind) for kind in kinds}
        laid["name"] = f"{override.name}, on {merged.name}"
        laid["licence"] = override.licence or merged.licence
        merged = merged.model_copy(update=laid)
    paths = [base, own] if override else [base]
    return Merged(merged, {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths})
