"""Takes the inventory of a folder. Each file is read once, and none is changed."""

import codecs
import hashlib
import io
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from dd_harness.errors import HarnessError
from dd_harness.projects.inventory import Item, with_columns
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.tabular import HEADER_WITHIN, Layout, read_header
from dd_sdk.documents import Json

BLOCK = 2**20
"""Bytes read at a time. The header of a text table is looked for in the first block."""

_LINE_END = re.compile(rb"\r\n?|\n")


def scan(
    folder: Path, exclude: Sequence[str] = (), on_read: Callable[[int], None] = lambda _: None
) -> Iterator[Item]:
    """A folder's files by name, then its folders. `on_read` hears the size of each block."""
    root = os.path.realpath(folder)
    pending = [(root, "")]
    while pending:
        directory, above = pending.pop()
        try:
            with os.scandir(directory) as listed:
                entries = sorted(listed, key=lambda entry: entry.name)
        except OSError as error:
            if not above:
                raise HarnessError(f"{folder} cannot be read ({error.strerror})") from None
            yield Item(**_named(above), unread=f"cannot be listed ({error.strerror})")
            continue
        below = []
        for entry in entries:
            path = above + entry.name
            if any(fnmatchcase(text, each) for each in exclude for text in (path, entry.name)):
                continue
            try:
                if entry.is_dir(follow_symlinks=False):
                    below.append((entry.path, f"{path}/"))
                    continue
                found = _examine(entry, root, on_read)
            except OSError as error:
                found = {"unread": f"cannot be read ({error.strerror})"}
            yield Item(**_named(path), **found)
        pending += reversed(below)


def _named(path: str) -> Json:
    text = os.fsencode(path).decode(errors="backslashreplace")
    return {"path": text, "escaped": text.encode() != os.fsencode(path)}


def _examine(entry: os.DirEntry[str], root: str, on_read: Callable[[int], None]) -> Json:
    real = entry.path
    if entry.is_symlink():
        real = os.path.realpath(real)
        if not Path(real).is_relative_to(root):
            return {"unread": "is a link out of the folder"}
        if stat.S_ISDIR(Path(real).stat().st_mode):
            return {"unread": "is a link to a folder, whose files are listed under its own name"}
    # Opening a pipe or a device can wait for ever, or disturb it. The flags and the second look
    # are for a file that is swapped for one, or for a link, after the first.
    if stat.S_ISREG(os.lstat(real).st_mode):
        with os.fdopen(os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
            if stat.S_ISREG((before := os.fstat(file.fileno())).st_mode):
                digest, size, head = hashlib.sha256(), 0, b""
                while size <= before.st_size and (block := file.read(BLOCK)):
                    digest.update(block)
                    size, head = size + len(block), head or block
                    on_read(len(block))
                after = os.fstat(file.fileno())
                if (size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
                    return {"unread": "changed while it was read"}
                found = {"size": size, "sha256": digest.hexdigest()}
                return found | _columns(entry.name.lower(), real, head, whole=size == len(head))
    return {"unread": "is a pipe, a socket or a device"}


@dataclass
class _Beginning(SavedFile):
    """A table's first lines, so that finding its header does not read all of it again."""

    lines: bytes = b""

    def binary(self) -> BinaryIO:
        return io.BytesIO(self.lines)


def _columns(name: str, real: str, head: bytes, *, whole: bool) -> Json:
    try:
        if name.endswith(".xlsx"):
            from dd_harness.sources.workbook import sheets  # openpyxl is slow to import

            file = SavedFile(Path(real), "table")
            with sheets(file, None) as visible:
                layout = Layout(sheet=next(iter(visible)))
        elif name.endswith((".csv", ".tsv")):
            file = _Beginning(Path(real), "table", lines=_first_lines(head, whole))
            layout = Layout(delimiter="\t" if name.endswith(".tsv") else None)
        else:
            return {}
        return with_columns(read_header(file, layout))
    except HarnessError as error:
        cause = str(error).rpartition("; ")[0] or str(error)  # the remedies are an import's
    return {"note": f"no columns: {cause.removeprefix('table:').strip()}"[:500]}


def _first_lines(head: bytes, whole: bool) -> bytes:
    ends = [end.end() for end in islice(_LINE_END.finditer(head), HEADER_WITHIN)]
    if not ends or (whole and len(ends) < HEADER_WITHIN):
        return head
    wide = head.startswith(codecs.BOM_UTF16_LE) or head[1:2] == b"\0"
    return head[: ends[-1] + (wide and ends[-1] % 2)]
