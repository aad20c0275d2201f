"""One project on disk: a chain of events, and the blobs that they name.

The lines are the ledger's. Unlike the ledger, a project has no standing writer: each write takes
the project's lock, so a command and a server can work on it at once.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from dd_harness.clock import stamp
from dd_harness.errors import HarnessError, Refused
from dd_harness.files import replacing
from dd_harness.identity.principal import Principal
from dd_harness.store.entries import Damaged, Draft, Entry, Head, check_link, seal, unseal
from dd_harness.store.segments import START, Location, Segments
from dd_sdk.documents import Json

FORMAT = 1
MAX_EVENTS = 1000
MAX_BLOBS = 4096


class Broken(Refused):
    """A project's files are not what its chain says. `finding` names the place."""

    def __init__(self, finding: str) -> None:
        super().__init__("internal-error", f"the project is damaged: {finding}; restore a backup")
        self.finding = finding


@dataclass
class Chain:
    """The events that hold, up to the first that does not."""

    events: list[Entry] = field(default_factory=list)
    damage: str | None = None
    end: Location = START
    torn: Location | None = None
    """A last line that a crash left unfinished."""

    @property
    def head(self) -> Head:
        return self.events[-1].head if self.events else Head()


@dataclass(frozen=True)
class Log:
    folder: Path

    def first(self) -> Chain:
        """The first event alone, which says whose the project is. It needs no lock."""
        return self._read(most=1)

    def read(self) -> Chain:
        with self._locked(fcntl.LOCK_SH):
            return self._read()

    def append(self, kind: str, by: Principal, body: Json, blobs: Sequence[str] = ()) -> Entry:
        """Durable on return. `blobs` are the hashes of those that the event rests on."""
        segments = Segments(self.folder / "events")
        with _writing(), closing(segments):
            segments.directory.mkdir(0o750, parents=True, exist_ok=True)
            with self._locked(fcntl.LOCK_EX):
                chain = self._read()
                if chain.damage:
                    raise Broken(chain.damage)
                if len(chain.events) >= MAX_EVENTS:
                    raise Refused("too-large", f"the project has its limit of {MAX_EVENTS} events")
                if chain.torn:
                    segments.set_aside(chain.torn, self.folder / "torn" / os.urandom(8).hex())
                facts = {"format": FORMAT, "blobs": list(blobs)}
                draft = Draft(kind, None, facts, {"by": by.acting_for(), **body})
                entry, line = seal(draft, self.folder.name, chain.head, stamp())
                segments.write(chain.end.segment, chain.end.end, line)
        return entry

    def put(self, data: bytes) -> str:
        """Keep a blob, durably, and give its hash. Putting it again mends a damaged copy."""
        digest, blobs = hashlib.sha256(data).hexdigest(), self.folder / "blobs"
        with _writing():
            blobs.mkdir(0o750, exist_ok=True)
            if not self.has(digest) and len(list(blobs.iterdir())) >= MAX_BLOBS:
                raise Refused("too-large", f"the project has its limit of {MAX_BLOBS} blobs")
            with replacing(blobs / digest, mode=0o640) as file:
                file.write(data)
        return digest

    def has(self, digest: str) -> bool:
        return (self.folder / "blobs" / digest).is_file()

    def blob(self, digest: str) -> bytes:
        try:
            data = (self.folder / "blobs" / digest).read_bytes()
        except OSError as error:
            raise Broken(f"blobs/{digest} cannot be read ({error.strerror})") from None
        if hashlib.sha256(data).hexdigest() != digest:
            raise Broken(f"blobs/{digest} does not match its hash")
        return data

    def findings(self, chain: Chain) -> Iterator[str]:
        """Everything that is wrong with the chain, and with the blobs that it names."""
        if chain.damage:
            yield chain.damage
        if chain.torn:
            yield f"event {chain.head.seq + 1} was cut short; the next write sets it aside"
        for digest in dict.fromkeys(d for event in chain.events for d in event.facts["blobs"]):
            try:
                self.blob(digest)
            except Broken as broken:
                yield broken.finding

    def _read(self, most: int | None = None) -> Chain:
        chain = Chain()
        try:
            for location, line in Segments(self.folder / "events").lines():
                if chain.torn:
                    raise Damaged("the line is not a whole entry")
                if _is_torn(line):
                    chain.torn = location
                    continue
                check_link(entry := _event(line), self.folder.name, chain.head)
                chain.events.append(entry)
                chain.end = location
                if len(chain.events) == most:
                    break
        except Damaged as error:
            chain.damage = f"event {chain.head.seq + 1}: {error}"
        except OSError as error:
            chain.damage = f"the events cannot be read ({error.strerror})"
        return chain

    @contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        """The folder itself is the lock, so a read-only copy can be read too."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, how)
            yield
        finally:
            os.close(descriptor)


def _event(line: bytes) -> Entry:
    entry = unseal(line)
    if entry.body is None:
        raise Damaged("its body has been blanked")
    if (found := entry.facts.get("format")) != FORMAT:
        cause = f"a project has events in format {found}, and this release reads {FORMAT}"
        raise HarnessError(cause, "upgrade dd-harness")
    return entry


def _is_torn(line: bytes) -> bool:
    """A whole event with another byte for its line feed is damage, which no crash explains."""
    if line.endswith(b"\n"):
        return False
    with suppress(Damaged):
        unseal(line[:-1] + b"\n")
        return False
    return True


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f"the project cannot be written ({error.strerror}); check DD_PROJECTS_DIR"
        raise Refused("ledger-unavailable", detail) from None
