"""Writes a file whole or not at all, and keeps files from other users."""

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PRIVATE = 0o600

log = logging.getLogger(__name__)


@contextmanager
def replacing(path: Path, *, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
    """Give a file that takes the place of `path` when the block ends well."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Make the names in a directory durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def private_directory(path: Path) -> None:
    """Make a directory, and those missing above it, for their owner alone."""
    if not path.parent.exists():
        private_directory(path.parent)
    path.mkdir(0o700, exist_ok=True)


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open`: a file that it makes is for its owner alone."""
    return os.open(path, flags, PRIVATE)


def make_private(path: Path, *, contents: bool = True) -> None:
    """Take every right from group and others, in a whole tree. Links are not followed.

    A directory is closed after its contents, so one that is closed need not be entered again.
    """
    try:
        mode = path.lstat().st_mode
        if mode & 0o077 and not stat.S_ISLNK(mode):
            for inner in path.iterdir() if contents and stat.S_ISDIR(mode) else ():
                make_private(inner)
            path.chmod(stat.S_IMODE(mode) & ~0o077)
    except FileNotFoundError:
        pass
    except OSError as error:  # such as a volume that another user owns
        log.warning("%s cannot be closed to other users (%s)", path, error.strerror)
