"""What an inventory says of each file, how it is cut into parts, and what it comes to in all."""

import mimetypes
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Self

import orjson
from pydantic import BaseModel, ConfigDict, Field, model_validator

from dd_harness.errors import Refused
from dd_sdk.documents import MAX_INTEGER, Json

MAX_FILES = 1_000_000
MAX_COLUMNS = 500
MAX_COLUMN_NAME = 128
PART_BYTES = 2**19
"""A client's parts are about this large, well under the cap on a request's body."""
EXAMPLES = 10
EXAMPLE_COLUMNS = 50
MEDIA_TYPES = 20

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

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
