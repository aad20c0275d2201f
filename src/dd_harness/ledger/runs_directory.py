"""The runs directory around a JSONL ledger: the lock of its one writer, and who may read it."""

import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote

from dd_harness.base.errors import HarnessError
from dd_harness.base.files import PRIVATE, make_private, private_opener, replacing, sync_directory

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


TORN_DIR = "torn"

_OURS = re.compile(
    r"ledger|keys|torn|crates|cache|released|projects|lock|retired"
    r"|\.?checkpoint\.jws.*|index\.sqlite.*"
)
_UUID7 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7")


def close_to_others(runs_dir: Path) -> None:
    """Make private what an earlier release, or a restored backup, left open.

    The setting may name a folder that has other uses. Their files, and that folder, are left alone.
    """
    held = [path for path in runs_dir.glob("*") if path.name != "lost+found"]
    ours = [path for path in held if _OURS.fullmatch(path.name)]
    for path in ours:
        make_private(path)
    if ours == held:
        make_private(runs_dir.resolve(), contents=False)


def crate_path(runs_dir: Path, invocation_id: str) -> Path:
    """Filed under the day and minute (UTC) in the run's id, so that no folder grows large."""
    timed = _UUID7.match(invocation_id)
    began = time.gmtime(int(timed[1] + timed[2], 16) // 1000 if timed else 0)
    folder = time.strftime("crates/%Y-%m-%d/%H%M", began)
    return runs_dir / f"{folder}/{quote(invocation_id, safe='')}.zip"


def remove_crates(runs_dir: Path, runs: Iterable[str]) -> None:
    folders: dict[Path, set[str]] = {}
    for crate in (crate_path(runs_dir, run) for run in runs):
        folders.setdefault(crate.parent, set()).add(crate.name)
    for folder, names in folders.items():
        halves = (p for p in folder.glob(".*.partial") if p.name[1:].rsplit(".", 2)[0] in names)
        remove([*filter(Path.exists, (folder / name for name in names)), *halves])


def remove(paths: list[Path]) -> None:
    """Durably, so that a crash brings none back."""
    for path in paths:
        path.unlink(missing_ok=True)
    for folder in {path.parent for path in paths}:
        sync_directory(folder)


class TornLine(NamedTuple):
    """A line that a crash cut short. Its header comes first, and says whose text it holds."""

    path: Path
    text: bytes

    def field(self, name: str) -> str | None:
        """The first string of that name: the header's, if the header has one."""
        found = re.search(rb'"%b":"([^"]*)"' % name.encode(), self.text)
        return found[1].decode(errors="replace") if found else None

    def names(self, mark: str) -> bool:
        return mark.encode() in self.text

    @property
    def could_be_anyones(self) -> bool:
        """Its header is lost or names no owner: a sealed request, or anything of an evaluation."""
        header = self.text.partition(b',"salt":"')[0]
        ownerless = b'"evaluation' in header or b'"kind":"sealed"' in header
        return ownerless or not self.text.startswith(b'{"hash":"') or b"\0" in self.text


def torn_lines(runs_dir: Path) -> Iterator[TornLine]:
    return (TornLine(path, path.read_bytes()) for path in (runs_dir / TORN_DIR).glob("*"))
