"""A release's manifest: its form, its place in the ledger, and the files that it keeps."""

import asyncio
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from dd_harness.base.config import ConfigFile
from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.domain.card import Card
from dd_harness.ledger.entries import Damaged
from dd_harness.ledger.feature_kinds import (
    PUBLICATION,
    RELEASE_PROPOSAL,
    Proposed,
    Publication,
    publication_key,
    release_key,
)
from dd_harness.ledger.keys import PUBLISHED
from dd_harness.ledger.store import Reader
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical, content_hash

KEPT_DIR = "released"
"""Under the runs directory: the source data and model code that releases name, by SHA-256."""
PUBLICATIONS = "publications"
"""Counts publications and rollbacks. Each holds the key `publication:<its number>`."""
SWITCHES = "switches"
"""Counts whatever every replica must load: those, and reloads."""
QUERY = "?<query>"
"""Stands for a URL's query, where some hosts take their key."""
LISTS = {"agents": "agents", "models": "targets", "tools": "servers"}
"""The files whose entries say where a call goes, and the key of each one's list."""

_URLS = ("url", "endpoint", "token_url")
_PATHS = ("file", "ca", "cert", "key", "cwd")


class FrozenCard(BaseModel):
    digest: str
    version: str | None
    tool: str | None = Field(
        None,
        description="A tool's definition, as JSON text, since its numbers may be of any size.",
        exclude_if=lambda tool: tool is None,
    )

    @classmethod
    def of(cls, card: Card) -> "FrozenCard":
        tool = canonical(card.document["tool"]).decode() if "tool" in card.document else None
        return cls(digest=card.digest, version=card.version, tool=tool)


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    profile: Json
    agents: Json = Field(description="`agents.yaml`, with every value as text.")
    sources: Json = Field(description="The pins, without where their files are.")
    models: Json = Field(description="`models.yaml`, prompts included, with every value as text.")
    tools: Json = Field(
        {},
        description="`tools.yaml`, with every value as text. Absent, and unhashed, with no server.",
        exclude_if=lambda tools: not tools.get("servers"),
    )
    code: dict[str, str] = Field(description="By target, the SHA-256 of its Python file.")
    workflows: dict[str, Json]
    cards: dict[str, FrozenCard] = {}

    @cached_property
    def hash(self) -> str:
        return content_hash(self.model_dump(mode="json"))

    @property
    def id(self) -> str:
        return self.hash[:16]

    @property
    def kept(self) -> list[str]:
        """The names of its files in `KEPT_DIR`."""
        data = [pin["sha256"] for pin in self.sources["sources"]]
        return [*data, *(f"{digest}.py" for digest in self.code.values())]

    def entries(self, file: str) -> list[Json]:
        listed: list[Json] = getattr(self, file).get(LISTS[file]) or []
        return listed

    def write(self, folder: Path, kept: Path, real: Mapping[str, Path | None]) -> dict[str, Path]:
        """Writes it as files, so that it loads as plain files do. Returns their paths by setting.

        `real` gives the deployment's own file for each of `LISTS`. Secrets lie beside them.
        """
        pins = [pin | {"path": str(kept / pin["sha256"])} for pin in self.sources["sources"]]
        documents = {"profile": self.profile, "sources": {"sources": pins}}
        for file, key in LISTS.items():
            entries = [_placed(entry, file, real[file]) for entry in self.entries(file)]
            documents[file] = getattr(self, file) | {key: entries}
        for target in documents["models"]["targets"]:
            if digest := self.code.get(target["name"]):
                function = target["callable"].rpartition(":")[2]
                target["callable"] = f"{kept / digest}.py:{function}"
        return {name: write_document(folder, name, one) for name, one in documents.items()}


@dataclass
class InForce:
    """What a reload loads. `conductor.reload.Snapshots` keeps it up to date."""

    manifest: Manifest | None = None
    """`None`: the files."""
    switches: int = 0
    """The counter `SWITCHES`, as it was before the snapshot in use was loaded."""
    publication: int = 0
    """The number of the publication or rollback that the snapshot in use follows."""
    shared: bool = False
    """Other processes write the ledger too, so it may change at any time."""


@dataclass(frozen=True)
class ReleaseFiles:
    """A directory or, with a database, the database, of which the directory is a cache."""

    runs: Path
    database_url: SecretStr | None = None

    @property
    def directory(self) -> Path:
        return self.runs.absolute() / KEPT_DIR

    def fetch(self, names: Iterable[str]) -> list[str]:
        """Have the directory hold what the database does. Gives those that neither holds whole."""
        if self.database_url is None:
            return []
        from dd_harness.ledger.postgres import database, release_files

        return release_files.fetch(database.Database(self.database_url), self.directory, names)

    def require(self, names: Iterable[str]) -> None:
        if lost := self.fetch(names):
            remedy = "restore a backup, or propose a release that has that file"
            raise HarnessError(f"the database has no whole copy of {KEPT_DIR}/{lost[0]}", remedy)

    def share(self, names: Iterable[str]) -> None:
        """Give files of the directory to the other replicas."""
        if self.database_url is not None:
            from dd_harness.ledger.postgres import database, release_files

            files = (self.directory / name for name in names)
            release_files.send(database.Database(self.database_url), files)


def write_document(folder: Path, name: str, document: Json) -> Path:
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(document, sort_keys=False, allow_unicode=False))
    return path


def unplaced(error: ConfigError, folder: Path) -> HarnessError:
    """The error without the path and line of a temporary file, which its reader never saw."""
    return HarnessError(re.sub(rf"^{re.escape(str(folder))}/(\w+)\.yaml(:\d+)?", r"\1", str(error)))


async def last_publication(store: Reader) -> Publication | None:
    """The newest publication. Raises `Damaged` if the ledger has lost one that was seen here."""
    seen, digest = await asyncio.to_thread(store.keys.newest_publication)  # before the counter
    number = await store.counter(PUBLICATIONS)
    last = await PUBLICATION.holder(store, publication_key(number))
    if number and last is None:
        raise Damaged(f"publication {number} is not in the ledger", "run `dd-harness verify`")
    if number < seen or (last and number == seen and last.hash != digest):
        marks = store.keys.directory / f"{PUBLISHED}.*"
        remedy = f"run `dd-harness verify` or, if you restored a backup, delete {marks}"
        raise Damaged(f"the ledger no longer leads to publication {seen}", remedy)
    return last


def number_of(publication: Publication | None) -> int:
    return publication.facts["number"] if publication else 0


async def remember(store: Reader, publication: Publication | None) -> None:
    """Note it outside a shared ledger, whose database could otherwise bring an older one back."""
    if publication:
        noting = store.keys.note_publication
        await asyncio.to_thread(noting, number_of(publication), publication.hash)


async def published(store: Reader) -> Manifest | None:
    return await manifest_of(store, await last_publication(store))


async def manifest_of(store: Reader, publication: Publication | None) -> Manifest | None:
    if publication is None or publication.facts["release"] is None:
        return None
    return manifest_in(
        await RELEASE_PROPOSAL.holder(store, release_key(publication.facts["release"]))
    )


async def in_force(store: Reader) -> InForce:
    switches = await store.counter(SWITCHES)  # first, so that a switch meanwhile is not missed
    last = await last_publication(store)
    return InForce(await manifest_of(store, last), switches, number_of(last))


def manifest_in(entry: Proposed | None) -> Manifest:
    manifest = Manifest.model_validate(entry.body["manifest"]) if entry and entry.body else None
    if entry is None or manifest is None or manifest.hash != entry.facts["hash"]:
        raise HarnessError("a release is not whole in the ledger", "run `dd-harness verify`")
    return manifest


def written(files: Mapping[str, Path | None]) -> Json:
    """A manifest's parts that come from the files of `LISTS`."""
    read = {file: ConfigFile(path).document if path else None for file, path in files.items()}
    parts = {file: bare(file, document or {}) for file, document in read.items()}
    code = {
        name: hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in code_files(parts["models"], files["models"])
    }
    return parts | {"code": code}


def code_files(models: Json, file: Path | None) -> Iterator[tuple[str, Path]]:
    """The Python file of each model target that has one."""
    for target in models["targets"]:
        place = (target.get("callable") or "").rpartition(":")[0]
        if place.endswith(".py") and file:
            yield target["name"], file.parent / place


def bare(file: str, document: Json) -> Json:
    entries = document.get(LISTS[file]) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise HarnessError(f"{file}: {LISTS[file]} should be a list of mappings")
    return without_queries(document | {LISTS[file]: entries})


def without_queries(document: Json) -> Json:
    left: Json = _mapped(document, _URLS, lambda url: re.sub(r"\?.*", QUERY, url))
    return left


def _placed(entry: Json, file: str, real: Path | None) -> Json:
    def with_query(url: str) -> str:
        if not url.endswith(QUERY):
            return url
        now = ConfigFile(real).document if real else {}
        for other in (now.get(LISTS[file]) or ()) if isinstance(now, dict) else ():
            if isinstance(other, dict) and other.get("name") == entry["name"]:
                for whole in _urls(other):
                    if whole.startswith(url.removesuffix(QUERY) + "?"):
                        return whole
        cause = f"a release keeps no URL's query, and the {file} file no longer has {url}"
        raise HarnessError(cause, f"put that URL back in the entry {entry['name']!r}")

    beside = real.absolute().parent if real else Path.cwd()
    if entry.get("command"):  # it runs beside its file, unless it says otherwise
        entry = entry | {"cwd": entry.get("cwd") or "."}
    found = _mapped(entry, _PATHS, lambda path: str(beside / Path(path).expanduser()))
    placed: Json = _mapped(found, _URLS, with_query)
    return placed


def _mapped(value: Any, keys: tuple[str, ...], change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_mapped(item, keys, change) for item in value]
    if not isinstance(value, dict):
        return value

    def below(key: str, item: Any) -> Any:
        if key == "env" and isinstance(item, dict):  # its keys are a command's variables
            return {name: _mapped(one, keys, change) for name, one in item.items()}
        return _mapped(item, keys, change)

    return {
        key: change(item) if key in keys and isinstance(item, str) else below(key, item)
        for key, item in value.items()
    }


def _urls(entry: Json) -> Iterator[str]:
    for key, item in entry.items():
        if isinstance(item, dict):
            yield from _urls(item)
        elif key in _URLS and isinstance(item, str):
            yield item
