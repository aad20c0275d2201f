"""Where projects are kept. A shelf holds bytes; the log above it checks them."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.files import PRIVATE, make_private, private_directory, replacing
from dd_harness.ledger.segments import START, Segments

HASH = re.compile(r"[0-9a-f]{64}")
ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Unreadable(Exception):
    """What is kept cannot be read, and waiting will not help."""


class Shelf(Protocol):
    """Every method blocks, and what one writes is durable on return."""

    def firsts(self, before: str | None = None) -> Iterator[tuple[str, bytes]]:
        """Each project's id and first line, newest first."""

    def first(self, project: str) -> bytes | None:
        """The first line. It never changes."""

    def lines(self, project: str) -> list[bytes]: ...

    def append(self, project: str, following: Callable[[list[bytes]], bytes]) -> None:
        """Add the line that follows those kept. If another comes first, it is asked for again."""

    def digests(self, project: str) -> set[str]: ...

    def blob(self, project: str, digest: str) -> bytes: ...

    def put(self, project: str, digest: str, data: bytes) -> None: ...


@cache
def _close_to_others(directory: Path) -> None:
    """Make private what an earlier release, or a restored backup, left open."""
    if os.access(directory, os.W_OK):
        for project in directory.glob("*"):
            if ID.fullmatch(project.name):
                make_private(project)


@dataclass(frozen=True)
class DirectoryShelf:
    """A folder for each project. A write takes its lock, so processes can share it."""

    directory: Path

    def __post_init__(self) -> None:
        _close_to_others(self.directory)

    def ids(self, before: str | None = None) -> Iterator[str]:
        try:
            names = [path.name for path in self.directory.iterdir() if ID.fullmatch(path.name)]
        except FileNotFoundError:
            names = []
        except OSError as error:
            raise HarnessError(f"{self.directory} cannot be read ({error.strerror})") from None
        return iter(sorted((name for name in names if name < (before or "z")), reverse=True))

    def firsts(self, before: str | None = None) -> Iterator[tuple[str, bytes]]:
        for project in self.ids(before):
            with suppress(Unreadable):
                if line := self.first(project):
                    yield project, line

    def first(self, project: str) -> bytes | None:
        with _reading():
            return next((line for _, line in self._segments(project).lines()), None)

    def lines(self, project: str) -> list[bytes]:
        with _reading(), self._locked(project, fcntl.LOCK_SH):
            return [line for _, line in self._segments(project).lines()]

    def append(self, project: str, following: Callable[[list[bytes]], bytes]) -> None:
        with _writing(), closing(self._segments(project)) as segments:
            private_directory(segments.directory)
            with self._locked(project, fcntl.LOCK_EX):
                kept = list(segments.lines())
                line = following([line for _, line in kept])
                if kept and not kept[-1][1].endswith(b"\n"):
                    aside = self.directory / project / "torn" / os.urandom(8).hex()
                    segments.set_aside(kept.pop()[0], aside)
                last = kept[-1][0] if kept else START
                segments.write(last.segment, last.end, line)

    def digests(self, project: str) -> set[str]:
        files = (self.directory / project / "blobs").glob("*")
        return {file.name for file in files if HASH.fullmatch(file.name)}

    def blob(self, project: str, digest: str) -> bytes:
        with _reading():
            return (self.directory / project / "blobs" / digest).read_bytes()

    def put(self, project: str, digest: str, data: bytes) -> None:
        with _writing():
            (blobs := self.directory / project / "blobs").mkdir(0o700, exist_ok=True)
            with replacing(blobs / digest, mode=PRIVATE) as file:
                file.write(data)

    def _segments(self, project: str) -> Segments:
        return Segments(self.directory / project / "events")

    @contextmanager
    def _locked(self, project: str, how: int) -> Iterator[None]:
        """The folder itself is the lock, so a read-only copy can be read too."""
        descriptor = os.open(self.directory / project, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, how)
            yield
        finally:
            os.close(descriptor)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unreadable(error.strerror) from None


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        detail = f"the project cannot be written ({error.strerror}); check DD_PROJECTS_DIR"
        raise Refused("ledger-unavailable", detail) from None
