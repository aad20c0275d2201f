"""One pinned file as a SQLite table on disk, with look-up by id and BM25 search.

Records and queries are folded alike before FTS5 sees them and stems their English words. In scripts
that put no spaces between words each character is a token and a query asks for neighbouring pairs,
so that words of one and two characters are found, which a trigram index cannot do.
"""

import hashlib
import os
import re
import sqlite3
import threading
import time
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import date, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.files import PRIVATE, private_directory, sync_directory
from dd_harness.domain.identifiers import Scheme, identifiers_in, keys_in_value
from dd_harness.sources.pins import Pin
from dd_sdk.documents import DocumentError, Json, check_contract, parse
from dd_sdk.hashing import canonical, content_hash

SCHEMA = """CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize='porter ascii')"""

MAX_QUERY_CHARACTERS = 2000
MAX_TERMS = 32
COMMON = 20_000
"""A term in more records than this adds to scores, but does not choose the records to score."""

_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\uac00-\ud7a3"  # kana, Hangul
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_TERM = re.compile(f"([{_UNSPACED}]+)|([^{_UNSPACED}\\x00-/:-@\\[-`{{-\\x7f]+)")
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f\ufe00-\ufe0f\u00ad]")
_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"}
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")


def words_of(record: Any) -> str:
    """A record's values as the index takes them."""
    text = " ".join(_values(record))
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", _fold(text))


def best_rows(db: sqlite3.Connection, query: str, limit: int) -> list[int]:
    """The rows that hold any of the query's words, best first."""
    terms = list(dict.fromkeys(_terms(query[:MAX_QUERY_CHARACTERS])))[:MAX_TERMS]
    count = "SELECT count(*) FROM (SELECT 1 FROM words WHERE words MATCH ? LIMIT ?)"
    found = {term: db.execute(count, (term, COMMON + 1)).fetchone()[0] for term in terms}
    rare = " OR ".join(term for term in terms if 0 < found[term] <= COMMON)
    common = [term for term in terms if found[term] > COMMON]

    def scored(expression: str, among: int = -1) -> list[tuple[float, int]]:
        matches = "SELECT bm25(words), rowid FROM words WHERE words MATCH ? LIMIT ?"
        select = f"SELECT * FROM ({matches}) ORDER BY 1, 2 LIMIT ?"
        return db.execute(select, (expression, among, limit)).fetchall()

    either = " OR ".join(common)
    if rare and common:
        hits = scored(f"({rare}) AND ({either})") + scored(f"({rare}) NOT ({either})")
    elif common:
        hits = scored(" AND ".join(common), COMMON) or scored(either, COMMON)
    else:
        hits = scored(rare) if rare else []
    return [row for _, row in sorted(hits)[:limit]]


def _terms(query: str) -> Iterator[str]:
    """Quoted phrases of letters and digits alone, so that nothing in a query is FTS5 syntax."""
    for unspaced, word in _TERM.findall(_fold(query)):
        if len(unspaced) > 1:
            yield from (f'"{first} {second}"' for first, second in pairwise(unspaced))
        else:
            yield f'"{unspaced or word}"'


def _fold(text: str) -> str:
    bare = _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())
    return _BEYOND_ASCII.sub(_letter, unicodedata.normalize("NFC", bare))


def _letter(match: re.Match[str]) -> str:
    character = match[0]
    if unicodedata.category(character)[0] not in "LMN":
        return " "
    return _LETTERS.get(character, character)


def _values(value: Any) -> Iterator[str]:
    for item in value.values() if type(value) is dict else value:
        if type(item) is str:
            yield item
        elif type(item) in (dict, list):
            yield from _values(item)
        elif type(item) in (int, float):
            yield str(item)


MAX_RECORD_BYTES = 2**20
MAX_HITS = 1000
SEARCH_S = 10.0

_VERSION = 3
_CHECKSUM = slice(60, 64)
"""SQLite's `user_version`, the four bytes of its header that are the application's own."""


class SearchTooSlow(HarnessError):
    def __init__(self) -> None:
        super().__init__(f"the search took over {SEARCH_S:g} s", "use fewer or rarer words")


_BEFORE_A_DIGIT = re.compile(r"\D*(?=\d)")
_LETTER = re.compile("[A-Za-z]")
_RECENT, _RECENT_BYTES = 512, 4096
"""How many records, of at most what size, are kept at hand."""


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


class Name(NamedTuple):
    """An identifier in a text."""

    said: str
    key: str
    """The same for all its spellings. For a match of `id_pattern` it is empty."""
    any_case: bool = False


class Source:
    """The table is derived from the file, named for its pin, and can always be deleted."""

    def __init__(self, pin: Pin, cache: Path) -> None:
        self.pin = pin
        self.pattern = re.compile(pin.id_pattern) if pin.id_pattern else None
        self._any_case = re.compile(pin.id_pattern, re.I) if pin.id_pattern else None
        self._schemes = list(dict.fromkeys(scheme for scheme, _ in pin.schemes))
        path = _table(pin, cache)
        if not _is_whole(path):
            build_table(pin, cache, _records(pin, pin.file(cache)))
        uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        self._db = sqlite3.connect(uri, uri=True, check_same_thread=False)
        # Searches have a connection of their own, so that a slow one never holds up `get`.
        self._search_db = sqlite3.connect(uri, uri=True, check_same_thread=False)
        self._searching = threading.Lock()
        self._recent: dict[str, Pinned] = {}
        self.size: int = self._db.execute("SELECT max(rowid) FROM records").fetchone()[0] or 0

    def get(self, source_id: str) -> Pinned | None:
        if (found := self._recent.get(source_id)) is None:
            found = _get(self._db, source_id)
            if found and len(found.canonical) <= _RECENT_BYTES:
                if len(self._recent) >= _RECENT:
                    self._recent.clear()
                self._recent[source_id] = found
        return found

    def ids_in(self, text: str) -> Iterator[Name]:
        """The matches of `id_pattern`, and those in other capitals that look like these ids.

        These are the ones with a digit, before which they begin as some id does. So `[A-Z]+-\\d+`
        finds `doc-7` among ids such as `DOC-1`, but not `top-10`.
        """
        if not self.pattern or not self._any_case:
            return
        exact = {match.start(): match[0] for match in self.pattern.finditer(text)}
        yield from (Name(said, "", bool(self.pattern.flags & re.I)) for said in exact.values())
        for match in self._any_case.finditer(text):
            start, stem = match.start(), _BEFORE_A_DIGIT.match(match[0])
            if stem and start not in exact and not _LETTER.match(text[start - 1 : start]):
                first = _id_from(self._db, stem[0])
                if first and first.lower().startswith(stem[0].lower()):
                    yield Name(match[0], "", any_case=True)

    def identifiers_in(self, text: str) -> Iterator[Name]:
        """Those of the schemes that the pin lists."""
        return (Name(*found) for s in self._schemes for found in identifiers_in(text, s))

    def holds(self, name: Name) -> bool:
        if name.key:
            return bool(_holders(self._db, name.key))
        return bool(self.get(name.said) or (name.any_case and self.named(name.said)))

    def named(self, said: str) -> Pinned | None:
        """The one record that has this id or identifier, in any spelling."""
        return self._named(self._db, said)

    def _named(self, db: sqlite3.Connection, said: str) -> Pinned | None:
        if found := _get(db, said):
            return found
        if self.pattern and (first := _id_from(db, said)) and first.lower() == said.lower():
            return _get(db, first)
        for scheme in self._schemes if len(said) <= MAX_QUERY_CHARACTERS else ():
            for key in keys_in_value(said, scheme):
                holders = _holders(db, key)
                if len(holders) == 1 or (holders and holders[0][0] < holders[1][0]):
                    return _get(db, holders[0][1])
        return None

    def search(self, query: str, limit: int) -> list[Pinned]:
        """The best matches by BM25, after the record that the query names, if there is one.

        Any text is a query. It may be called from any thread, and ends within `SEARCH_S`, if need
        be with `SearchTooSlow`.
        """
        limit, db = max(0, min(limit, MAX_HITS)), self._search_db
        deadline = time.monotonic() + SEARCH_S
        if not self._searching.acquire(timeout=SEARCH_S):
            raise SearchTooSlow
        try:
            db.set_progress_handler(lambda: time.monotonic() > deadline, 20_000)
            named = self._named(db, query.strip())
            select = "SELECT id, content FROM records WHERE rowid = ?"
            rows = best_rows(db, query, limit)
            hits = [_pinned(*db.execute(select, (row,)).fetchone()) for row in rows]
        except sqlite3.OperationalError:
            if time.monotonic() > deadline:
                raise SearchTooSlow from None
            raise
        finally:
            self._searching.release()
        return list(dict.fromkeys([named, *hits] if named else hits))[:limit]

    def records(self) -> Iterator[Pinned]:
        """Every record, in the order of the ids' code points."""
        for row in self._db.execute("SELECT id, content FROM records ORDER BY id"):
            yield _pinned(*row)

    def staleness(self, now: datetime) -> str | None:
        """A sentence, once the source is older than its pin allows."""
        if self.pin.max_age_days is None or self.pin.date is None:
            return None
        age = (now.date() - date.fromisoformat(self.pin.date)).days
        if age <= self.pin.max_age_days:
            return None
        return (
            f"{self.pin.snapshot_refs[0]} is stale: dated {self.pin.date}, it is {age} days old, "
            f"and max_age_days is {self.pin.max_age_days}; "
            "pin a newer copy with `dd-harness source update`"
        )

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._db.close()
            self._search_db.close()


def id_of(record: object, id_field: str) -> str | None:
    """An id is text or a whole number."""
    found = record.get(id_field) if isinstance(record, dict) else None
    return str(found) if type(found) in (str, int) and str(found).strip() else None


def scratch_database(path: Path) -> sqlite3.Connection:
    """A database that is thrown away if anything goes wrong, and so needs no journal."""
    db = sqlite3.connect(path)
    db.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-32768")
    return db


def build_table(pin: Pin, cache: Path, records: Iterable[tuple[int, str, bytes]]) -> None:
    """`records` are the pinned file's, in its order: line, id and canonical form."""
    path = _table(pin, cache)
    private_directory(cache)
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        partial.touch(PRIVATE)
        with closing(scratch_database(partial)) as db, db:
            db.execute("CREATE TABLE records (id TEXT UNIQUE, line INTEGER, content BLOB)")
            db.execute(SCHEMA)
            db.execute(
                "CREATE TABLE names (key, rank, id, PRIMARY KEY (key, rank, id)) WITHOUT ROWID"
            )
            schemes, unseen = pin.schemes, set(pin.schemes)
            for row, (line, source_id, form) in enumerate(records, 1):
                try:
                    db.execute("INSERT INTO records VALUES (?, ?, ?)", (source_id, line, form))
                except sqlite3.IntegrityError:
                    select = "SELECT line FROM records WHERE id = ?"
                    first = db.execute(select, (source_id,)).fetchone()[0]
                    cause = f"the id {source_id!r} is also that of line {first}"
                    raise ConfigError(pin.file(cache), line, cause, "ids must differ") from None
                record = orjson.loads(form)
                db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (row, words_of(record)))
                for scheme, field in schemes:
                    names = [(*name, source_id) for name in _names(record, scheme, field)]
                    if names:
                        db.executemany("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", names)
                        unseen.discard((scheme, field))
            for scheme, field in sorted(unseen):
                if field:
                    cause = f"no record of {pin.snapshot_refs[0]} has a {scheme} in {field!r}"
                    raise HarnessError(cause, f"check the field's name, or give just {scheme}")
            if pin.id_pattern:
                db.execute("CREATE INDEX any_case ON records (id COLLATE NOCASE)")
        with partial.open("r+b") as file:
            checksum = _checksums(file)[1]
            file.seek(_CHECKSUM.start)
            file.write(checksum)
        partial.replace(path)
        sync_directory(cache)
    except sqlite3.OperationalError as error:
        raise ConfigError(cache, None, f"cannot be written ({error})") from None
    finally:
        partial.unlink(missing_ok=True)


def _names(record: Json, scheme: Scheme, field: str) -> Iterator[tuple[str, bool]]:
    """Each key, and whether it is only mentioned in a longer text."""
    for value in _values(_at(record, field) if field else record):
        keys = keys_in_value(value, scheme)
        yield from ((key, len(keys) > 1 or len(value) > len(key) + 24) for key in keys)


def _at(value: Any, field: str) -> list[Any]:
    """The values at a dotted path, through any lists on the way."""
    if isinstance(value, list):
        return [_at(item, field) for item in value]
    if not isinstance(value, dict):
        return []
    first, _, rest = field.partition(".")
    return [value[field]] if field in value else _at(value.get(first), rest)


def _holders(db: sqlite3.Connection, key: str) -> list[tuple[int, str]]:
    """The rank and id of the first two records that hold an identifier."""
    select = "SELECT rank, id FROM names WHERE key = ? ORDER BY rank, id LIMIT 2"
    return db.execute(select, (_storable(key),)).fetchall()


def _id_from(db: sqlite3.Connection, start: str) -> str | None:
    """The first id that does not sort before `start`, whatever its capitals."""
    select = "SELECT id FROM records WHERE id >= ? COLLATE NOCASE ORDER BY id COLLATE NOCASE"
    row = db.execute(f"{select} LIMIT 1", (_storable(start),)).fetchone()
    return row[0] if row else None


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _table(pin: Pin, cache: Path) -> Path:
    made_of = [_VERSION, pin.sha256, pin.id_field, bool(pin.id_pattern), list(pin.identifiers)]
    return cache / f"{content_hash(made_of)[:32]}.sqlite"


def _is_whole(path: Path) -> bool:
    """SQLite does not notice a changed byte within a row, and a wrong row is a wrong verdict."""
    try:
        with path.open("rb") as file:
            stored, found = _checksums(file)
    except OSError:
        return False
    return stored == found


def _checksums(file: BinaryIO) -> tuple[bytes, bytes]:
    """The CRC-32 that a table holds, and that of its other bytes."""
    head = file.read(_CHECKSUM.stop)
    crc = zlib.crc32(head[: _CHECKSUM.start])
    while block := file.read(2**20):
        crc = zlib.crc32(block, crc)
    return head[_CHECKSUM], crc.to_bytes(4)


def _get(db: sqlite3.Connection, source_id: str) -> Pinned | None:
    try:
        row = db.execute("SELECT id, content FROM records WHERE id = ?", (source_id,)).fetchone()
    except UnicodeEncodeError:  # a lone surrogate, which no id holds
        return None
    return _pinned(*row) if row else None


def _pinned(source_id: str, form: bytes) -> Pinned:
    return Pinned(source_id, hashlib.sha256(form).hexdigest(), form)


def _records(pin: Pin, path: Path) -> Iterator[tuple[int, str, bytes]]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 3), b""), 1):
            digest.update(line)
            if len(line.rstrip(b"\r\n")) > MAX_RECORD_BYTES:
                cause = f"the record is over the limit of {MAX_RECORD_BYTES} bytes"
                raise ConfigError(path, number, cause, "split it")
            if not line.strip(b" \t\r\n\xef\xbb\xbf"):
                continue
            try:
                record = parse(line)
                check_contract(record)
            except DocumentError as error:
                remedy = "give one object a line in UTF-8, or use `dd-harness source add`"
                raise ConfigError(path, number, str(error), remedy) from None
            if (source_id := id_of(record, pin.id_field)) is None:
                cause = f"the record has no {pin.id_field!r} that is text or a whole number"
                fields = f" against {list(record)[:10]!s:.200}" if isinstance(record, dict) else ""
                raise ConfigError(path, number, cause, f"check id_field{fields}")
            yield number, source_id, canonical(record)
    if digest.hexdigest() != pin.sha256:
        raise ConfigError(path, None, "changed while it was read", "try again")
