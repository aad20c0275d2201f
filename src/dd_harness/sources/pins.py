"""`sources.yaml`: reads which files are pinned by which hash, and adds a pin to it."""

import fcntl
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast, get_args

import yaml
from pydantic import AfterValidator, Field, model_validator

from dd_harness.base.config import ConfigFile, FilePath, Mistake, Section
from dd_harness.base.errors import ConfigError
from dd_harness.base.files import replacing
from dd_harness.base.text import Decoded, decode
from dd_harness.base.urls import SecureUrl
from dd_harness.domain.identifiers import Scheme
from dd_sdk.documents import Json

Format = Literal[
    "jsonl", "json", "csv", "tsv", "xlsx", "yaml", "xml", "markdown", "text", "pdf", "docx", "html"
]

POSITION = "#"
"""In `id_from`, the record's position in the file."""

_CONTENT = (yaml.ScalarToken, yaml.AliasToken, yaml.FlowSequenceEndToken, yaml.FlowMappingEndToken)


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


def _identifiers(given: str) -> str:
    scheme, equals, field = (part.strip() for part in given.partition("="))
    if scheme.lower() not in get_args(Scheme) or (equals and not field):
        raise ValueError(f"give one of {', '.join(get_args(Scheme))}, or such as doi=FIELD")
    return scheme.lower() + equals + field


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
    exclude: tuple[str, ...] = ()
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
    """The names of this version, such as `spdx:3.29`."""
    path: FilePath | None = None
    """A UTF-8 file with one JSON object a line."""
    url: SecureUrl | None = Field(None, repr=False)
    """An HTTPS address of such a file, in place of `path`. It is downloaded once."""
    id_field: str = Field(min_length=1)
    """The field with each record's id."""
    sha256: Annotated[str, AfterValidator(_sha256)]
    """Of the file's bytes. With any other hash the server does not start."""
    id_pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    """A regular expression that finds this source's ids in answers."""
    identifiers: tuple[Annotated[str, AfterValidator(_identifiers)], ...] = ()
    """The schemes to look for in answers: `doi`, `orcid`, `ror`, `isbn`, `url`. `doi=FIELD` takes
    them from one field."""
    origin: str | None = None
    """Where the copy is from."""
    licence: str | None = None
    """Its terms."""
    date: str | None = None
    """The day of the copy."""
    max_age_days: int | None = Field(None, ge=0)
    """This many days after `date`, `check` calls it stale. It is still served."""
    scope: str | None = Field(None, pattern=r"^\S+$")
    """The scope that a caller's token needs for a run to read or cite it."""
    tenants: tuple[str, ...] | None = Field(None, min_length=1)
    """The tenants to which it belongs. By default, all."""
    read_as: Reading = Reading()
    """The options of `source add`, which `source update` uses again."""

    @property
    def is_watched(self) -> bool:
        """Whether answers are searched for this source's identifiers."""
        return bool(self.id_pattern or self.identifiers)

    @property
    def schemes(self) -> list[tuple[Scheme, str]]:
        """Each scheme with its field, which is empty for any field."""
        entries = (entry.partition("=") for entry in self.identifiers)
        return [(cast(Scheme, scheme), field) for scheme, _, field in entries]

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
    """The pins. `source add` writes them."""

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


def pins_in(path: Path) -> tuple[Pin, ...]:
    """The pins, of which a file that does not exist yet has none."""
    return ConfigFile(path).read(SourcesFile).sources if path.exists() else ()


@contextmanager
def editing(path: Path) -> Iterator[None]:
    """Keep other commands from the file. The lock is on its folder, as the file is replaced."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def append_pin(path: Path, entry: Json, scratch: Path) -> None:
    """Add a pin, and keep the file's comments, layout and encoding. Call it while `editing`."""
    path = path.resolve()
    before = pins_in(path)
    saved = decode(path.read_bytes() if path.exists() else b"") or Decoded("", "utf_8")
    trial = scratch / "sources.yaml"
    try:
        trial.write_bytes(saved.encode(_with_entry(saved.text, entry)))
        pins = _read_beside(trial, path)
    except (ConfigError, yaml.YAMLError):
        pins = ()
    new = Pin.model_validate(entry, context={"folder": path.parent})
    if pins != (*before, new):
        remedy = "write the pins as a plain list under `sources:`, and try again"
        raise ConfigError(path, None, "a pin cannot be added to this layout", remedy)
    with replacing(path) as file:
        if path.exists():
            os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
        file.write(trial.read_bytes())


def _read_beside(trial: Path, path: Path) -> tuple[Pin, ...]:
    file = ConfigFile(trial)
    file.path = path  # paths are relative to the real file
    return file.read(SourcesFile).sources


def _with_entry(text: str, entry: Json) -> str:
    newline = found[0] if (found := re.search(r"\r\n|\r|\n", text)) else "\n"
    if text and not text.endswith(("\r", "\n")):
        text += newline
    tokens: list[Any] = list(yaml.scan(text.replace("\t", " "), Loader=yaml.BaseLoader))
    content = [token for token in tokens if isinstance(token, _CONTENT)]
    starts = (yaml.BlockEntryToken, yaml.FlowSequenceStartToken, yaml.FlowMappingStartToken)
    opening = next((token for token in tokens if isinstance(token, starts)), None)

    def block(after: int, indent: int, key: str = "") -> str:
        """The entry on lines of its own, after that of `after` and the comments indented below."""
        rest = rf"[^\r\n]*(\r\n|\r|\n)( {{{indent + 1},}}#[^\r\n]*(\r\n|\r|\n))*"
        end = re.compile(rest).match(text, after)
        at = end.end() if end else len(text)
        lines = [f"{name}: {_flow(value)}" for name, value in entry.items()]
        new = key + " " * indent + "- " + f"\n{' ' * indent}  ".join(lines) + "\n"
        return text[:at] + new.replace("\n", newline) + text[at:]

    if isinstance(opening, yaml.BlockEntryToken):
        return block(content[-1].end_mark.index - 1, opening.start_mark.column)
    if not content:
        return block(len(text), 2, "sources:\n")
    first, last = content[0], content[-1]
    if isinstance(first, yaml.FlowMappingEndToken) and opening:  # {}
        text = text[: opening.start_mark.index] + "sources:" + text[first.end_mark.index :]
        return block(opening.start_mark.index, 2)
    if opening is None or (len(content) == 2 and isinstance(last, yaml.FlowSequenceEndToken)):
        if last is not first:  # [] or null gives way, and a comment within it stays
            start, end = (opening or last).start_mark.index, last.end_mark.index
            within = text[start + 1 : end - 1] if opening else ""
            text = text[:start].rstrip(" ") + within + text[end:]
        return block(first.end_mark.index, first.start_mark.column + 2)
    closing = [i for i, t in enumerate(tokens) if isinstance(t, yaml.FlowSequenceEndToken)]
    before = tokens[closing[-1] - 1] if closing else last
    comma = "" if isinstance(before, yaml.FlowSequenceStartToken | yaml.FlowEntryToken) else ", "
    at = before.end_mark.index
    return text[:at] + comma + json.dumps(entry, ensure_ascii=False) + text[at:]


def _flow(value: object) -> str:
    """On one line, quoted where any YAML reader needs it."""
    if isinstance(value, str) and not value.isprintable():
        return json.dumps(value)
    dumped = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**20)
    return dumped.strip()[1:-1]
