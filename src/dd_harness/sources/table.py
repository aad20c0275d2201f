"""One pinned file as a table on disk, so that look-ups cost neither memory nor time."""

import hashlib
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from dd_harness.errors import ConfigError
from dd_harness.sources.pins import Pin
from dd_sdk.documents import DocumentError, Json, check_contract, parse
from dd_sdk.hashing import canonical, content_hash

MAX_RECORD_BYTES = 2**20
_VERSION = 1


@dataclass(frozen=True)
class Pinned:
    """A record as the pinned copy holds it."""

    source_id: str
    content_hash: str
    canonical: bytes

    @property
    def content(self) -> Json:
        record: Json = orjson.loads(self.canonical)
        return record


class Source:
    """The table is derived from the file, named for its pin, and can always be deleted."""

    def __init__(self, pin: Pin, cache: Path) -> None:
        self.pin = pin
        self.pattern = re.compile(pin.id_pattern) if pin.id_pattern else None
        path = cache / f"{content_hash([_VERSION, pin.sha256, pin.id_field])[:32]}.sqlite"
        try:
            self._open(path)
        except sqlite3.Error:
            _build(pin, path)
            self._open(path)

    def get(self, source_id: str) -> Pinned | None:
        select = "SELECT id, hash, content FROM records WHERE id = ?"
        row = self._db.execute(select, (source_id,)).fetchone()
        return Pinned(*row) if row else None

    def _open(self, path: Path) -> None:
        uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        self._db = sqlite3.connect(uri, uri=True, check_same_thread=False)
        self.size: int = self._db.execute("SELECT coalesce(max(rowid), 0) FROM records").fetchone()[
            0
        ]

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._db.close()


def _build(pin: Pin, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        with closing(sqlite3.connect(partial)) as db, db:
            db.execute("CREATE TABLE records (id TEXT UNIQUE, hash TEXT, content BLOB)")
            for line, source_id, record in _records(pin):
                form = canonical(record)
                row = source_id, hashlib.sha256(form).hexdigest(), form
                try:
                    db.execute("INSERT INTO records VALUES (?, ?, ?)", row)
                except sqlite3.IntegrityError:
                    cause = f"a second record has the id {source_id!r}"
                    raise ConfigError(pin.path, line, cause, "ids must differ") from None
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _records(pin: Pin) -> Iterator[tuple[int, str, Json]]:
    digest = hashlib.sha256()
    with pin.path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), b""), 1):
            digest.update(line)
            if len(line) > MAX_RECORD_BYTES:
                cause = f"the record is over the limit of {MAX_RECORD_BYTES} bytes"
                raise ConfigError(pin.path, number, cause, "split it")
            if not line.strip(b" \t\r\n\xef\xbb\xbf"):
                continue
            try:
                record = parse(line)
                check_contract(record)
            except DocumentError as error:
                raise ConfigError(pin.path, number, str(error), "give one object a line") from None
            source_id = record.get(pin.id_field) if isinstance(record, dict) else None
            if type(source_id) not in (str, int) or source_id == "":
                cause = f"the record has no {pin.id_field!r} that is text or a whole number"
                raise ConfigError(pin.path, number, cause, "check id_field")
            yield number, str(source_id), record
    if digest.hexdigest() != pin.sha256:
        raise ConfigError(pin.path, None, "changed while it was read", "try again")
