"""Reads an inventory that somebody made elsewhere: a table, JSON or JSONL."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from pydantic import ValidationError

from dd_harness.config import explain
from dd_harness.errors import ConfigError
from dd_harness.projects.inventory import Item, with_columns
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.json_records import json_records
from dd_harness.sources.shapes import Found
from dd_harness.sources.tabular import Layout, loosely, read_table
from dd_sdk.documents import Json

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
