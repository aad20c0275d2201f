"""One chain's lines on disk, in files named for the first entry that each holds."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dd_harness.base.files import PRIVATE, private_directory, replacing, sync_directory

SEGMENT_BYTES = 64 * 2**20
"""A file takes no new batch once it is this large."""

SEGMENT_NAME = re.compile(r"[0-9]{12}\.jsonl")

_sync = getattr(os, "fdatasync", os.fsync)


class Location(NamedTuple):
    segment: int
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


START = Location(1, 0, 0)


class Segments:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._open: tuple[int, int, Path] | None = None

    def path(self, segment: int) -> Path:
        return self.directory / f"{segment:012d}.jsonl"

    def numbers(self) -> list[int]:
        files = (path for path in self.directory.glob("*.jsonl") if path.is_file())
        return sorted(int(path.stem) for path in files if SEGMENT_NAME.fullmatch(path.name))

    def end(self) -> tuple[int, int]:
        """The last file and its size."""
        last = self.numbers()[-1]
        return last, self.path(last).stat().st_size

    def lines(self, after: Location = START) -> Iterator[tuple[Location, bytes]]:
        """Every line after a location. The last may be torn."""
        for segment in self.numbers():
            if segment < after.segment:
                continue
            offset = after.end if segment == after.segment else 0
            with self.path(segment).open("rb") as file:
                file.seek(offset)
                for line in file:
                    yield Location(segment, offset, len(line)), line
                    if not line.endswith(b"\n"):
                        break  # a writer may add the rest, which is no line of its own
                    offset += len(line)

    def read(self, location: Location) -> bytes:
        descriptor = os.open(self.path(location.segment), os.O_RDONLY)
        try:
            return os.pread(descriptor, location.length, location.offset)
        finally:
            os.close(descriptor)

    def write(self, segment: int, offset: int, data: bytes) -> None:
        """Make `data` the durable end of a file, or leave the file as it was."""
        _, descriptor, path = self._opened(segment)
        held = os.fstat(descriptor)
        if held.st_size < offset or not os.path.samestat(held, path.stat()):
            self.close()
            raise OSError(f"{path} was replaced or cut while it was being written")
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], offset + written)
            _sync(descriptor)
        except OSError:
            self.close()
            os.truncate(path, offset)
            raise

    def overwrite(self, location: Location, line: bytes) -> None:
        """Replace a line with one as long. It is durable after `sync`."""
        with self.path(location.segment).open("r+b") as file:
            file.seek(location.offset)
            file.write(line)

    def sync(self, segments: Iterable[int]) -> None:
        for segment in segments:
            with self.path(segment).open("r+b") as file:
                _sync(file.fileno())

    def set_aside(self, torn: Location, target: Path) -> None:
        """Move a torn last line out of the chain."""
        private_directory(target.parent)
        with replacing(target, mode=PRIVATE) as file:
            file.write(self.read(torn))
        os.truncate(self.path(torn.segment), torn.offset)
        self.sync([torn.segment])

    def close(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None

    def _opened(self, segment: int) -> tuple[int, int, Path]:
        if self._open is None or self._open[0] != segment:
            self.close()
            private_directory(self.directory)
            path = self.path(segment)
            self._open = segment, os.open(path, os.O_WRONLY | os.O_CREAT, PRIVATE), path
            for directory in (self.directory, *self.directory.parents[:2]):
                sync_directory(directory)
        return self._open
