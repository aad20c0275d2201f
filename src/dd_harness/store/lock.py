"""The lock that makes one process the only writer of a runs directory."""

import fcntl
import os
import time
from pathlib import Path
from typing import BinaryIO

from dd_harness.errors import HarnessError
from dd_harness.files import PRIVATE, private_opener, replacing

LOCK_FILE = "lock"
RETIRED_FILE = "retired"


class Locked(HarnessError):
    """Another process writes this ledger."""


def take_lock(directory: Path) -> BinaryIO:
    """Hold the lock until the file is closed or the process ends."""
    file = open(directory / LOCK_FILE, "a+b", opener=private_opener)  # noqa: SIM115
    for _ in range(10):  # `is_locked` holds it for an instant
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        else:
            file.truncate(0)
            file.write(str(os.getpid()).encode())
            file.flush()
            return file
    with file:
        file.seek(0)
        holder = file.read(32).decode(errors="replace").partition(" ")[0]
    cause = f"the ledger in {directory} is locked by process {holder}"
    raise Locked(cause, "stop that harness, act through it with --url, or use another directory")


def retire(directory: Path, why: str) -> None:
    """From now on only `verify` opens the directory: the ledger goes on elsewhere."""
    with replacing(directory / RETIRED_FILE, mode=PRIVATE) as file:
        file.write(f"{why}\n".encode())


def why_retired(directory: Path) -> str | None:
    path = directory / RETIRED_FILE
    return " ".join(path.read_text(errors="replace").split())[:200] if path.is_file() else None


def check_not_retired(directory: Path) -> None:
    if (why := why_retired(directory)) is not None:
        raise HarnessError(f"the ledger in {directory} {why}", "set DD_DATABASE_URL")


def note_address(directory: Path, url: str) -> None:
    """Tell commands where the server that holds the lock listens."""
    with open(directory / LOCK_FILE, "w", opener=private_opener) as file:
        file.write(f"{os.getpid()} {url}")


def server_address(directory: Path) -> str | None:
    """Where the server that writes this ledger listens, if one does."""
    if not is_locked(directory):
        return None
    return (directory / LOCK_FILE).read_text().partition(" ")[2] or None


def is_locked(directory: Path) -> bool:
    try:
        with (directory / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
