"""All the sources of a deployment, each checked against its pin."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from dd_harness.config import ConfigFile
from dd_harness.sources.pins import SourcesFile
from dd_harness.sources.table import Source
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


class Sources:
    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self._sources = tuple(sources)
        self._by_ref = {ref: s for s in self._sources for ref in s.pin.snapshot_refs}

    @classmethod
    def load(cls, path: Path, cache: Path) -> "Sources":
        file = ConfigFile(path)
        pins = file.read(SourcesFile).sources
        for position, pin in enumerate(pins):
            try:
                with pin.path.open("rb") as pinned:
                    found = hashlib.file_digest(pinned, "sha256").hexdigest()
            except OSError as error:
                cause = f"{pin.path} cannot be read ({error.strerror})"
                raise file.error(("sources", position, "path"), cause, "check the path") from None
            if found != pin.sha256:
                cause = f"{pin.path} has the sha256 {found}, not its pin {pin.sha256}"
                remedy = "restore the file, or pin the new one under a new snapshot ref"
                raise file.error(("sources", position, "sha256"), cause, remedy)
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

    @cached_property
    def document(self) -> Json:
        """The pins, without where this machine keeps the files."""
        pins = (
            s.pin.model_dump(mode="json", exclude={"path"}, exclude_defaults=True) for s in self
        )
        return {"sources": list(pins)}

    @cached_property
    def digest(self) -> str:
        return content_hash(self.document)
