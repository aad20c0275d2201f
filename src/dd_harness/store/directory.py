"""The runs directory around the ledger: who may read it, and the copies of runs that it holds."""

import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from dd_harness.files import make_private, sync_directory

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
