"""Gathers the records of an import on disk, checks their ids and gives them back in id order."""

import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dd_harness.sources.chunks import chunks
from dd_harness.sources.json_records import json_records
from dd_harness.sources.pins import POSITION, Reading
from dd_harness.sources.shapes import Found
from dd_harness.sources.table import MAX_RECORD_BYTES, id_of, scratch_database
from dd_harness.sources.tabular import Layout, loosely, read_table
from dd_harness.sources.unpacking import Part
from dd_harness.sources.xml_records import xml_records
from dd_harness.sources.yaml_records import yaml_records
from dd_sdk.documents import DocumentError, Json, check_contract
from dd_sdk.hashing import canonical

MAX_ID_CHARACTERS = 512

Progress = Callable[[str, int, int], None]
"""Told the step, how much of it is done, and how much there is."""

_REPORT_EVERY = 2000


class _Unfit(Exception):
    """A record's cause and remedy, still without its place."""


class Staging:
    def __init__(self, scratch: Path, id_field: str, reading: Reading, progress: Progress) -> None:
        self._id_field = id_field
        self._reading = reading
        self._progress = progress
        self._db = scratch_database(scratch / "staging.sqlite")
        self._db.execute("CREATE TABLE records (id TEXT UNIQUE, part, line, content)")
        self.size = 0

    def read(self, parts: list[Part]) -> None:
        sizes = [part.file.path.stat().st_size for part in parts]
        done, total = 0, sum(sizes)
        for index, part in enumerate(parts):
            self._progress("Reading", done, total)
            for position, found in enumerate(self._found(part), 1):
                if position == 1 and found.key is not None and self._reading.id_from:
                    part.file.notes.append(
                        f"the records' keys, such as {found.key!r:.60}, were left out"
                    )
                try:
                    self._keep(parts, index, found)
                except _Unfit as unfit:
                    cause, remedy = unfit.args
                    raise part.file.error(
                        found.line, f"record {position} {cause}", remedy
                    ) from None
                if self.size % _REPORT_EVERY == 0:
                    self._progress("Reading", done + part.file.position, total)
            done += sizes[index]
        self._progress("Reading", total, total)

    def in_order(self, step: str) -> Iterator[tuple[int, str, bytes]]:
        """Each record's line in the canonical file, its id and its canonical form."""
        rows = self._db.execute("SELECT id, content FROM records ORDER BY id")
        for line, (source_id, form) in enumerate(rows, 1):
            if line % _REPORT_EVERY == 0 or line == self.size:
                self._progress(step, line, self.size)
            yield line, source_id, form

    def close(self) -> None:
        self._db.close()

    def _found(self, part: Part) -> Iterator[Found]:
        file, id_field, how = part.file, self._id_field, self._reading
        match part.format:
            case "json" | "jsonl":
                return json_records(file, id_field, how.key, lines=part.format == "jsonl")
            case "yaml":
                return yaml_records(file, id_field, how.key)
            case "xml":
                return xml_records(file, id_field, how.key)
            case "markdown" | "text":
                return chunks(file, part.name, id_field, markdown=part.format == "markdown")
        columns = [name for name in how.id_from or [id_field] if name != POSITION]
        layout = Layout(
            columns,
            how.delimiter,
            how.sheet,
            how.header_row,
            how.last_row,
            how.keep_case,
            how.quotes,
        )
        return (Found(*row) for row in read_table(file, layout))

    def _keep(self, parts: list[Part], index: int, found: Found) -> None:
        record = self._with_id(found)
        source_id = _id(record, self._id_field)
        try:
            check_contract(record)
        except DocumentError as error:
            raise _Unfit(f"cannot be hashed ({error})", "") from None
        if len(form := canonical(record)) > MAX_RECORD_BYTES:
            raise _Unfit(f"is over the limit of {MAX_RECORD_BYTES} bytes", "split it")
        try:
            row = source_id, index, found.line, form
            self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            select = "SELECT part, line FROM records WHERE id = ?"
            other, line = self._db.execute(select, (source_id,)).fetchone()
            first = "row" if parts[other].format in ("csv", "xlsx") else "line"
            first += f" {line}" + ("" if other == index else f" of {parts[other].file.name}")
            remedy = "remove one, or make ids of several fields with --id-from"
            raise _Unfit(f"has the duplicate id {source_id!r}, first on {first}", remedy) from None
        self.size += 1

    def _with_id(self, found: Found) -> Json:
        record, key, id_field = found.record, found.key, self._id_field
        if not isinstance(record, dict):
            if key is None:
                raise _Unfit(f"is {record!r:.40}, not an object", "check the file, or give --key")
            record = {"value": record}
        if made_of := self._reading.id_from:
            if id_field in record and made_of != (id_field,):
                raise _Unfit(f"already has the field {id_field!r}", "give a new --id-field")
            pieces = (str(self.size + 1) if f == POSITION else _id(record, f) for f in made_of)
            return record | {id_field: "/".join(pieces)}
        if key is None:
            return record
        if id_field in record and id_of(record, id_field) != key:
            cause = f"has the key {key!r:.60} but the {id_field} {record[id_field]!r:.60}"
            remedy = f"give a new --id-field for the keys, or --id-from {id_field} to drop them"
            raise _Unfit(cause, remedy)
        return {id_field: key} | record


def _id(record: dict[str, Any], field: str) -> str:
    found = id_of(record, field)
    if found is not None and len(found) > MAX_ID_CHARACTERS:
        raise _Unfit(f"has an id over the limit of {MAX_ID_CHARACTERS} characters", "shorten it")
    if found is not None:
        return found
    if field not in record:
        names = [name for name in record if loosely(name) == loosely(field)] or list(record)
        fields = ", ".join(f"{name!r:.40}" for name in names[:20])
        raise _Unfit(f"is missing its id: it has no {field!r}", f"it has {fields or 'no fields'}")
    if record[field] is None or isinstance(record[field], str):
        raise _Unfit(f"is missing its id: {field!r} is empty", "fill it in, or remove the record")
    raise _Unfit(f"has the {field} {record[field]!r:.40}", "an id is text or a whole number")
