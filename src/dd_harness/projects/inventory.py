"""A project's inventory of files: taken from a folder, or read from a list made elsewhere."""

import hashlib
import io
import mimetypes
import os
import re
import stat
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Self

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dd_harness.base.config import explain
from dd_harness.base.errors import ConfigError, HarnessError, Refused
from dd_harness.sources.decoding import SavedFile, whole_characters
from dd_harness.sources.structured import Found, json_records
from dd_harness.sources.tabular import HEADER_WITHIN, Layout, loosely, read_header, read_table
from dd_sdk.documents import MAX_INTEGER, Json

MAX_FILES = 1_000_000
MAX_COLUMNS = 500
MAX_COLUMN_NAME = 128
PART_BYTES = 2**19
"""A client's parts are about this large, well under the cap on a request's body."""
EXAMPLES = 10
EXAMPLE_COLUMNS = 50
MEDIA_TYPES = 20
BLOCK = 2**20
"""Bytes read at a time. The header of a text table is looked for in the first block."""

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

_LINE_END = re.compile(rb"\r\n?|\n")
_PART = b'{"inventory_part":1}\n'
_OFFICE = "application/vnd.openxmlformats-officedocument"
_TYPES = mimetypes.MimeTypes().types_map[True] | {  # Python's own table, not this machine's
    ".7z": "application/x-7z-compressed",
    ".bz2": "application/x-bzip2",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".fits": "application/fits",
    ".flac": "audio/flac",
    ".geojson": "application/geo+json",
    ".gz": "application/gzip",
    ".ipynb": "application/x-ipynb+json",
    ".jsonl": "application/jsonl",
    ".md": "text/markdown",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".parquet": "application/vnd.apache.parquet",
    ".rar": "application/vnd.rar",
    ".tgz": "application/gzip",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".xz": "application/x-xz",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}


class Item(BaseModel):
    """A file, or something that could not be read. The server never opens the path."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    path: str = Field(min_length=1, max_length=20_000)
    escaped: bool = Field(False, description="The name is not UTF-8; `\\xNN` stands for a byte.")
    size: int | None = Field(None, ge=0, le=MAX_INTEGER, strict=True)
    sha256: Sha256 | None = None
    media_type: str | None = Field(None, min_length=1, max_length=255)
    columns: list[Annotated[str, Field(max_length=MAX_COLUMN_NAME)]] | None = Field(
        None, max_length=MAX_COLUMNS
    )
    note: str | None = Field(None, max_length=500, description="Why columns are lacking or cut.")
    unread: str | None = Field(None, min_length=1, max_length=500, description="Why, if it is.")

    @model_validator(mode="after")
    def _read_or_not(self) -> Self:
        if (self.size is None) == (self.unread is None):
            raise ValueError("give either its size or, in unread, why it has none")
        return self

    def stored(self) -> Json:
        item = self.model_dump(exclude_defaults=True)
        return item if self.unread else item | {"media_type": self.media_type or type_of(self.path)}


def name_of(path: str) -> str:
    """The last step of a path from any system, in lower case."""
    return path.replace("\\", "/").rpartition("/")[2].lower()


def type_of(path: str) -> str:
    _, dot, ending = name_of(path).rpartition(".")
    return _TYPES.get(dot + ending, "application/octet-stream")


def with_columns(names: list[str]) -> Json:
    """The keys of an item for a table with these columns."""
    kept: Json = {"columns": [name[:MAX_COLUMN_NAME] for name in names[:MAX_COLUMNS]]}
    if len(names) > MAX_COLUMNS:
        kept["note"] = f"these are the first {MAX_COLUMNS} of {len(names)} columns"
    return kept


def in_parts(items: Iterable[Item]) -> Iterator[list[Item]]:
    part: list[Item] = []
    size = 0
    for count, item in enumerate(items, 1):
        _check_count(count)
        part.append(item)
        # Counted as JSON in ASCII may be sent: a character of two bytes then takes six.
        text = item.model_dump_json(exclude_defaults=True)
        size += len(text) if text.isascii() else 3 * len(text.encode())
        if size >= PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part


def packed(items: Iterable[Item]) -> bytes:
    options = orjson.OPT_SORT_KEYS | orjson.OPT_APPEND_NEWLINE
    return _PART + b"".join(orjson.dumps(item.stored(), option=options) for item in items)


def is_part(blob: bytes) -> bool:
    return blob.startswith(_PART)


def unpacked(part: bytes) -> list[Json]:
    return [orjson.loads(line) for line in part.splitlines()[1:]]


def summarise(items: Iterable[Json]) -> Json:
    """Totals and a few examples, of a size that does not grow with the inventory's."""
    counts = dict.fromkeys(("files", "bytes", "tables", "unread", "unhashed"), 0)
    types: Counter[str] = Counter()
    tables: list[Json] = []
    unread: list[Json] = []
    seen: set[tuple[str, bool]] = set()
    for item in items:
        if (key := (item["path"], "escaped" in item)) in seen:
            raise Refused("invalid-params", f"{item['path'][:200]!r} is listed twice")
        seen.add(key)
        _check_count(len(seen))
        if "unread" in item:
            counts["unread"] += 1
            if len(unread) < EXAMPLES:
                unread.append({"path": item["path"][-300:], "unread": item["unread"]})
            continue
        counts["files"] += 1
        counts["bytes"] += item["size"]
        counts["unhashed"] += "sha256" not in item
        types[item["media_type"]] += 1
        if columns := item.get("columns"):
            counts["tables"] += 1
            if len(tables) < EXAMPLES:
                tables.append({"path": item["path"][-300:], "columns": columns[:EXAMPLE_COLUMNS]})
    if not counts["files"]:
        why = f" ({unread[0]['path']!r} {unread[0]['unread']})" if unread else ""
        raise Refused("invalid-params", f"the inventory holds no file that could be read{why}")
    if counts["bytes"] > MAX_INTEGER:
        raise Refused("too-large", f"the sizes come to over the limit of {MAX_INTEGER} bytes")
    common = dict(types.most_common(MEDIA_TYPES))
    return {**counts, "media_types": common, "first_tables": tables, "first_unread": unread}


def in_units(size: int) -> str:
    """In powers of 1,000, as repositories state their limits."""
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if size >= 1000**power:
            return f"{size / 1000**power:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} B"


def _check_count(count: int) -> None:
    if count > MAX_FILES:
        raise Refused("too-large", f"the inventory is over the limit of {MAX_FILES} files")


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
    return whole_characters(io.BytesIO(head), ends[-1])


NAMES = {
    "path": ("path", "filepath", "relativepath", "file", "filename", "name"),
    "size": ("size", "bytes", "sizebytes", "size(bytes)", "filesize", "length"),
    "sha256": ("sha256", "checksum", "hash"),
    "media_type": ("mediatype", "mimetype", "contenttype"),
    "columns": ("columns",),
    "escaped": ("escaped",),
    "note": ("note",),
    "unread": ("unread",),
}
"""What each key of an item may be called, best first, without case, spaces, `-` and `_`."""

_WHOLE = re.compile(r"([0-9]{1,16}|[0-9]{1,3}(?:[,.'\u2019\s][0-9]{3}){1,5})(?:[.,]00?)?")


def read_list(file: SavedFile, layout: Layout, key: str | None = None) -> Iterator[Item]:
    ending = file.path.suffix.lower()
    if ending in (".json", ".jsonl", ".ndjson"):
        records = json_records(file, "path", key, lines=ending != ".json")
    else:
        records = _rows(file, layout)
    lines: dict[tuple[str, bool], int] = {}
    for found in records:
        try:
            item = Item.model_validate(_keys(found, file))
        except ValidationError as error:
            raise file.error(found.line, explain(error.errors()[0])[1]) from None
        if first := lines.get((item.path, item.escaped)):
            cause = f"{item.path[:200]!r} is also on line {first}"
            raise file.error(found.line, cause, "list each file once, with its folder")
        lines[item.path, item.escaped] = found.line
        yield item


def _rows(file: SavedFile, layout: Layout) -> Iterator[Found]:
    for name in NAMES["path"]:
        rows = read_table(file, replace(layout, columns=[name]))
        try:
            first = list(islice(rows, 1))
        except ConfigError as error:
            if "no column is named" in str(error):
                continue
            raise
        return (Found(line, row) for line, row in chain(first, rows))
    remedy = "an inventory has the columns path and size; for data files, give their folder"
    raise file.error(None, "has no column named path", remedy)


def _keys(found: Found, file: SavedFile) -> Json:
    if not isinstance(found.record, dict):
        raise file.error(found.line, "a file is not an object", "give its path and size as keys")
    given = {loosely(k): v for k, v in found.record.items() if v is not None and v != ""}
    if found.key:
        given.setdefault("path", found.key)
    keys: Json = {}
    for key, names in NAMES.items():
        if name := next((name for name in names if name in given), None):
            keys[key] = given[name]
    if "size" in keys:
        keys["size"] = _size(keys["size"], found, file)
    elif "unread" not in keys:
        raise file.error(found.line, "size is missing", "give each file's size in bytes")
    if isinstance(digest := keys.get("sha256"), str):
        keys["sha256"] = digest.strip().lower().removeprefix("sha256:")
        if not re.fullmatch("[0-9a-f]{64}", keys["sha256"]):
            remedy = "give its 64 hex digits, or leave it empty"
            raise file.error(found.line, f"{digest[:80]!r} is not a SHA-256", remedy)
    if isinstance(columns := keys.get("columns"), str):
        mark = next((mark for mark in ";|" if mark in columns), ",")
        columns = [name.strip() for name in columns.split(mark) if name.strip()]
    if isinstance(columns, list) and all(isinstance(name, str) for name in columns):
        keys |= with_columns(columns)
    return keys


def _size(given: Any, found: Found, file: SavedFile) -> int:
    if not (whole := _WHOLE.fullmatch(unicodedata.normalize("NFKC", str(given)).strip())):
        cause = f"the size is {str(given)[:40]!r}"
        raise file.error(found.line, cause, "give a whole number of bytes, with no unit")
    return int(re.sub(r"\D", "", whole[1]))
