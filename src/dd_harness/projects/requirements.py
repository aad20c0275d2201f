"""What a repository asks of a deposit, and what a project still lacks."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import translate
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from dd_harness.base.config import ConfigFile, Mistake, Section, Words
from dd_harness.base.errors import ConfigError
from dd_harness.base.urls import HttpUrl
from dd_harness.projects.inventory import in_units, name_of
from dd_sdk.documents import MAX_INTEGER, Json

FALLBACK = "datacite"

Level = Literal["required", "recommended", "optional"]
Most = Annotated[int, Field(ge=1, le=MAX_INTEGER)]
EXAMPLES = 3

_OTHER_NAMES = {
    "abstract": "description",
    "author": "creator",
    "authors": "creator",
    "contributors": "contributor",
    "creators": "creator",
    "geolocation": "geo_location",
    "keyword": "subject",
    "keywords": "subject",
    "license": "licence",
    "rights": "licence",
    "subjects": "subject",
    "year": "publication_year",
}


def field_name(given: str) -> str:
    """`PublicationYear`, `publication-year` and `year` are one field."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]+", "_", given.strip()).lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name):
        raise ValueError("a field's name is up to 64 letters, digits and underscores")
    return _OTHER_NAMES.get(name, name)


FieldName = Annotated[str, AfterValidator(field_name)]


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


def in_description(wanted: Requirements, fields: Mapping[str, Sequence[str]]) -> Iterator[Json]:
    for name, rule in wanted.fields.items():
        if name not in fields:
            yield _gap("field", name, rule, "is not given")
        elif len(fields[name]) < rule.least:
            yield _gap("field", name, rule, f"has {len(fields[name])} of {rule.least} values")
    if licence := wanted.licence:
        allowed = " or ".join(licence.allowed)
        if "licence" not in fields:
            cause = "is not given" + (f"; it must be {allowed}" if allowed else "")
            yield _gap("licence", "licence", licence, cause)
        accepted = {each.lower() for each in licence.allowed}
        for given in fields.get("licence", ()):
            if accepted and given.lower() not in accepted:
                yield _gap("licence", "licence", licence, f"is {given}, not {allowed}")


def in_files(wanted: Requirements, items: Iterable[Json]) -> Iterator[Json]:
    """One pass over the files, in constant memory."""
    lacking = {name: _matcher(rule.names) for name, rule in wanted.documents.items()}
    formats = {name: _matcher(rule.avoid or rule.only) for name, rule in wanted.formats.items()}
    each = wanted.sizes.get("file_bytes")
    totals: Counter[str] = Counter()
    against: dict[tuple[str, str], _Paths] = defaultdict(_Paths)
    for item in items:
        if "unread" in item:
            continue
        totals["files"] += 1
        totals["total_bytes"] += item["size"]
        file = name_of(item["path"])
        if item["size"]:
            lacking = {name: matches for name, matches in lacking.items() if not matches(file)}
        for name, matches in formats.items():
            if bool(matches(file)) == bool(wanted.formats[name].avoid):
                against["format", name].add(item["path"])
        if each and item["size"] > each.most:
            against["size", "file_bytes"].add(item["path"])
    for name in lacking:
        rule = wanted.documents[name]
        yield _gap(
            "document", name, rule, f"no file with content is named {' or '.join(rule.names)}"
        )
    for (kind, name), paths in against.items():
        if kind == "format":
            yield _gap(kind, name, wanted.formats[name], str(paths))
        elif each:
            yield _gap(kind, name, each, f"over {in_units(each.most)} each: {paths}")
    for name, limit in wanted.sizes.items():
        if totals[name] > limit.most:
            yield _gap("size", name, limit, f"{totals[name]:,} is over {limit.most:,}")


def step(name: str, cause: str, level: str = "required") -> Json:
    """A gap that no repository's rule is behind."""
    return {"kind": "step", "name": name, "level": level, "cause": cause, "note": "", "page": None}


class _Paths:
    def __init__(self) -> None:
        self._first: list[str] = []
        self._count = 0

    def add(self, path: str) -> None:
        self._count += 1
        if self._count <= EXAMPLES:
            self._first.append(path[-200:])

    def __str__(self) -> str:
        more = self._count - len(self._first)
        return ", ".join(self._first) + (f" and {more:,} more" if more else "")


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(translate(pattern.lower()) for pattern in patterns)).match


def _gap(kind: str, name: str, rule: Rule, cause: str) -> Json:
    about = {"kind": kind, "name": name, "level": rule.level}
    return about | {"cause": cause, "note": rule.note, "page": rule.page}
