"""All the sources of a deployment, each checked against its pin."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from dd_harness.config import ConfigFile
from dd_harness.errors import HarnessError
from dd_harness.sources.download import download
from dd_harness.sources.pins import Pin, SourcesFile
from dd_harness.sources.table import Source
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


class Sources:
    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self._sources = tuple(sources)
        self._by_ref = {ref: s for s in self._sources for ref in s.pin.snapshot_refs}

    @classmethod
    def load(cls, path: Path, cache: Path, refs: Sequence[str] | None = None) -> "Sources":
        """The sources of a `sources.yaml`; with `refs`, only those that have one of them."""
        file = ConfigFile(path)
        pins = [
            _checked(file, position, pin, cache)
            for position, pin in enumerate(file.read(SourcesFile).sources)
            if refs is None or not set(refs).isdisjoint(pin.snapshot_refs)
        ]
        return cls(Source(pin, cache) for pin in pins)

    def __iter__(self) -> Iterator[Source]:
        return iter(self._sources)

    def get(self, snapshot_ref: str | None) -> Source | None:
        return self._by_ref.get(snapshot_ref or "")

    def only(self, snapshot_refs: Sequence[str] | None) -> "Sources":
        """The sources that have one of these refs; with `None`, all of them."""
        if snapshot_refs is None:
            return self
        return Sources(s for s in self if not set(snapshot_refs).isdisjoint(s.pin.snapshot_refs))

    def of_tenant(self, tenant: str) -> "Sources":
        """Without other tenants' sources, so that no check or error can tell that they exist."""
        own = [s for s in self if s.pin.tenants is None or tenant in s.pin.tenants]
        return self if len(own) == len(self._sources) else Sources(own)

    @cached_property
    def document(self) -> Json:
        """The pins, without where their files are kept."""
        places = {"path", "url"}
        pins = (s.pin.model_dump(mode="json", exclude=places, exclude_defaults=True) for s in self)
        return {"sources": list(pins)}

    @cached_property
    def digest(self) -> str:
        return content_hash(self.document)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checked(file: ConfigFile, position: int, pin: Pin, cache: Path) -> Pin:
    """The pin, once its file is on this machine and has its hash."""
    path = pin.file(cache)
    if pin.url:
        if not path.is_file() or file_hash(path) != pin.sha256:
            try:
                download(pin.url, path, pin.sha256)
            except HarnessError as error:
                raise file.error(("sources", position, "url"), str(error)) from None
        return pin
    try:
        found = file_hash(path)
    except OSError as error:
        cause = f"{path} cannot be read ({error.strerror})"
        raise file.error(("sources", position, "path"), cause, "check the path") from None
    if found != pin.sha256:
        cause = f"{path} has the sha256 {found}, not its pin {pin.sha256}"
        remedy = "restore the file, or pin the new one under a new snapshot ref"
        raise file.error(("sources", position, "sha256"), cause, remedy)
    return pin
