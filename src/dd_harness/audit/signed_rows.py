"""Writes and checks the `proof` of an export's rows. docs/ledger.md gives the format.

The proof is a field of each row, so that a reader of CSV or JSONL meets nothing but runs. A CSV
with no rows has it in its header.
"""

import codecs
import csv
import hashlib
import io
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson

from dd_harness.base.errors import ConfigError
from dd_harness.ledger import receipts
from dd_sdk.documents import Json

PROOF = "proof"
_DIGITS = 16
"""Of the running hash, in every row but the last. They only say where a difference begins."""
_LAST_FIELD = f',"{PROOF}":"'.encode()
MAX_CELL = 32_000
"""Characters. Excel takes 32,767, and Python's `csv` 131,072."""
_FORMULA_SIGNS = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\uff0b\uff0d\uff20")

Stated = tuple[bytes | None, str]
"""What is hashed of a row, and the proof that it came with. `None`: the proof of having no rows."""


class Altered(Exception):
    """The file is not the export that was signed."""


def as_cell(value: object) -> str:
    """Text, with an apostrophe before whatever a spreadsheet might take for a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else orjson.dumps(value).decode()
    if len(text) > MAX_CELL:
        text = f"{text[:MAX_CELL]}… (cut from {len(text):,} characters; JSONL has it whole)"
    risky = text.lstrip().startswith(_FORMULA_SIGNS) or not text[:1].isprintable()
    return f"'{text}" if risky else text


def csv_line(cells: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue().encode()


@dataclass(frozen=True)
class Csv:
    """Cells are hashed with their columns' names, so quoting and line ends may change."""

    columns: Sequence[str]

    def head(self, proof: str) -> bytes:
        """Without the byte-order mark, Excel misreads UTF-8."""
        return codecs.BOM_UTF8 + csv_line([*self.columns, f"{PROOF} {proof}".strip()])

    def hashed(self, row: Json) -> bytes:
        return orjson.dumps([list(row), list(row.values())])

    def line(self, row: Json, hashed: bytes, proof: str) -> bytes:
        return csv_line([*row.values(), proof])

    @staticmethod
    def read(file: io.BufferedReader) -> Iterator[Stated]:
        with io.TextIOWrapper(file, "utf-8", newline="") as text:
            rows = filter(None, csv.reader(text, strict=True))
            *columns, last = next(rows, [PROOF])
            name, _, of_none = last.partition(" ")
            if name != PROOF:
                raise Altered(f"its last column is not {PROOF!r}, so nothing vouches for it")
            if of_none:
                yield None, of_none
            yield from ((orjson.dumps([columns, cells]), proof) for *cells, proof in rows)


class JsonLines:
    """A line is hashed as it stands, up to its last field."""

    def head(self, proof: str) -> bytes:
        return b""

    def hashed(self, row: Json) -> bytes:
        return orjson.dumps(row)[:-1]

    def line(self, row: Json, hashed: bytes, proof: str) -> bytes:
        return hashed + _LAST_FIELD + proof.encode() + b'"}\n'

    @staticmethod
    def read(file: io.BufferedReader) -> Iterator[Stated]:
        for line in filter(None, map(bytes.strip, file)):
            hashed, _, proof = line.rpartition(_LAST_FIELD)
            yield hashed, proof[:-2].decode() if proof.endswith(b'"}') else ""


async def signed(
    form: Csv | JsonLines, rows: AsyncIterator[Json], sign: Callable[[Json], str]
) -> AsyncIterator[bytes]:
    """The file, a row at a time. `sign` makes the last row's proof from the count and the hash."""
    running, count, row = hashlib.sha256(), 0, await anext(rows, None)
    yield form.head("" if row else sign({"rows": 0, "rows_hash": running.hexdigest()}))
    while row is not None:
        running.update((hashed := form.hashed(row)) + b"\n")
        count, digest, following = count + 1, running.hexdigest(), await anext(rows, None)
        proof = digest[:_DIGITS] if following else sign({"rows": count, "rows_hash": digest})
        yield form.line(row, hashed, proof)
        row = following


def check(path: Path, public_keys: Sequence[Json]) -> Json:
    """The claims of an export that is whole and unchanged. Raises `Altered`."""
    try:
        with path.open("rb") as file:
            if file.peek().startswith(codecs.BOM_UTF8):
                file.read(len(codecs.BOM_UTF8))
            form = JsonLines if file.peek().lstrip().startswith(b"{") else Csv
            return _claims(form.read(file), public_keys)
    except OSError as error:
        raise ConfigError(path, None, f"cannot be read ({error.strerror})") from None
    except (csv.Error, UnicodeDecodeError) as error:
        raise Altered(f"it is not CSV or JSONL in UTF-8, as an export is ({error})") from None


def _claims(rows: Iterable[Stated], public_keys: Sequence[Json]) -> Json:
    running, count, token = hashlib.sha256(), 0, ""
    for hashed, proof in rows:
        if hashed is None:
            token = proof
            continue
        count += 1
        if token:
            raise Altered(f"row {count} comes after the last row that was signed")
        running.update(hashed + b"\n")
        if proof.startswith("eyJ"):
            token = proof
        elif not proof:
            raise Altered(f"row {count} has no proof")
        elif proof != running.hexdigest()[:_DIGITS]:
            raise Altered(f"row {count} was changed or added, or the row before it was removed")
    if not (count or token):
        raise Altered("it has no rows and no proof; only a CSV export can prove that it has none")
    if not token:
        raise Altered(f"it ends at row {count}, without the last row, which has the signature")
    try:
        claims = receipts.claims_of(token, receipts.EXPORT, public_keys)
    except receipts.BadSignature as error:
        raise Altered(str(error)) from None
    if claims["rows"] != count:
        raise Altered(f"it has {count} rows, and {claims['rows']} were signed")
    if claims["rows_hash"] != running.hexdigest():
        raise Altered(f"row {count} or one before it is not as it was signed")
    return claims
